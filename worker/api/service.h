// The request path behind both protocols. A call visits three threads:
//
//   a pool thread        parses, renders the chat template and tokenizes;
//   the engine's thread  posts each update to the event loop, and nothing more;
//   the event loop's     submits, cancels, detokenizes and writes. It owns all state here.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include <absl/container/flat_hash_set.h>
#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include "worker/api/call.h"
#include "worker/api/event_loop.h"
#include "worker/api/generation.h"
#include "worker/api/metrics.h"
#include "worker/api/reply.h"
#include "worker/api/work_pool.h"
#include "worker/engine/engine.h"

namespace lockstep {

// Its methods are for the event loop's thread.
class Service {
 public:
  // More than one, so that short prompts get past a long one.
  static constexpr int kNumPoolThreads = 4;

  // A whole answer, or what to generate.
  using Outcome = std::variant<absl::Cord, Query>;

  // A front end's part on the pool. It keeps `charge` up with the memory that it takes.
  using Work = std::function<absl::StatusOr<Outcome>(const Intake& intake, std::string request,
                                                     Charge& charge)>;

  explicit Service(const RequestPolicy& policy) : policy_(policy) {}

  // Before the loop starts, on any thread. Destroy this after the loop is closed, but before it
  // goes.
  void Attach(EventLoop& loop) { loop_ = &loop; }

  // `model` and `engine` must outlive this.
  void Serve(const ServedModel& model, Engine& engine);
  void Drain();
  void Abort(const absl::Status& reason);  // Also ends the calls that are under way.

  // `callback` runs whenever Availability may have changed.
  void OnChange(std::function<void()> callback) { on_change_ = std::move(callback); }

  void Handle(const Work& work, const std::shared_ptr<Call>& call, std::string request);

  // OK, or why new calls are refused.
  absl::Status Availability() const;

  // The rest is there from Serve on, even while draining.
  bool is_loaded() const { return engine_ != nullptr; }
  const Intake& intake() const { return *intake_; }
  const Engine& engine() const { return *engine_; }
  const Metrics& metrics() const { return *metrics_; }
  EngineLoad load() const;  // With the calls that wait outside the engine.

 private:
  class OpenQuery;

  void Conclude(Outcome outcome, const std::shared_ptr<Call>& call, absl::Time arrival);

  const RequestPolicy policy_;
  EventLoop* loop_ = nullptr;
  std::function<void()> on_change_;
  absl::Status refusal_;  // From Drain or Abort on.
  absl::flat_hash_set<OpenQuery*> open_queries_;

  // Set once, before the pool gets any work.
  Engine* engine_ = nullptr;
  std::optional<Intake> intake_;
  std::optional<Metrics> metrics_;

  WorkPool pool_{kNumPoolThreads};  // Last, since its jobs use the others.
};

}  // namespace lockstep
