#pragma once

#include <optional>
#include <string>

#include <absl/time/time.h>

#include "worker/scheduler/load.h"

namespace lockstep {

// A line for the log every ten seconds, unless nothing has happened in them.
class LoadLog {
 public:
  static constexpr absl::Duration kPeriod = absl::Seconds(10);

  // Call it between steps, and before the first after a rest.
  std::optional<std::string> Tick(const EngineLoad& load, absl::Time now);

 private:
  EngineLoad before_;
  absl::Time since_;
};

}  // namespace lockstep
