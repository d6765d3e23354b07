// What to say of a plan that does not fit.
#pragma once

#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "worker/plan/draft.h"
#include "worker/plan/machine.h"

namespace lockstep {

// A change that has been planned, and fits.
struct Suggestion {
  std::vector<std::string> flags;  // Words to put after the command line.

  // What they lead to.
  int num_ranks;
  int max_model_len;
  int num_gpus_lacking;

  std::string text;  // The flags, and what else a user should know.
};

// The least change of each flag that is enough alone; where none is, of several together.
// `draft` is what `options` gave for `config` on `machine`.
std::vector<Suggestion> Suggest(const ModelConfig& config, const Draft& draft,
                                const EngineOptions& options, const Machine& machine);

// "the model does not fit, by 1.5 GiB: rank 0 has ... and needs ..."
std::string DescribeShortfall(const Draft& draft);

// That and the suggestions, as one line of kOutOfRange.
absl::Status Refusal(const Draft& draft, std::span<const Suggestion> suggestions);

}  // namespace lockstep
