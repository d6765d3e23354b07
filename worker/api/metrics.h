// Prometheus metrics, under the names that vLLM's dashboards and Kubernetes gateways read.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include <absl/time/time.h>

#include "worker/api/transcriber.h"
#include "worker/engine/engine.h"

namespace lockstep {

// When things happened to one choice of a request.
struct Timeline {
  absl::Time arrival;
  absl::Time began;
  std::optional<absl::Time> first_token;
  absl::Time latest;
};

// For one thread.
class Metrics {
 public:
  explicit Metrics(std::string model_name);
  ~Metrics();

  void Observe(const RequestUpdate& update, Timeline& timeline);
  void Count(const Ending& ending, const Timeline& timeline);
  void CountUnfinished(bool failed);  // Or else its client left.

  // In Prometheus's text format.
  std::string Scrape(const Engine& engine, const EngineLoad& load) const;

 private:
  struct Totals;

  const std::string model_name_;
  const std::unique_ptr<Totals> totals_;
};

}  // namespace lockstep
