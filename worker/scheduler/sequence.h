// One request's progress: what each step should compute and read out for it, and what its client
// then hears.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "worker/plan/step_plan.h"
#include "worker/scheduler/kv_cache.h"
#include "worker/scheduler/request.h"

namespace lockstep {

// What a step in flight owes one sequence.
struct Promise {
  int num_scores = 0;
  bool samples = false;
  bool is_last = false;

  int num_results() const { return num_scores + (samples ? 1 : 0); }
};

struct Sequence {
  Sequence(Request accepted, int max_model_len);

  // The most tokens that may come from the prefix cache. The rest need their logits.
  int MaxCachedTokens() const;

  // What is left to compute, cut to `max_rows`.
  Range NextPositions(int max_rows) const;

  // Appends the next positions to a step.
  Promise Plan(Range positions, StepPlan& plan);

  // Takes that step's results. The update has no id.
  RequestUpdate Fulfil(const Promise& promise, std::span<const ReadoutResult> results);

  Request request;              // Its prompt has moved to `tokens`.
  std::vector<TokenId> tokens;  // The prompt, then the committed output.
  int prompt_length;
  int final_length;
  std::optional<int> num_cached_tokens;  // Set when it first runs.

  // These count what has been planned, committed or not.
  int length;            // Tokens, with the samples in flight.
  int num_computed = 0;  // Positions in the KV cache.
  int num_scored = 0;    // Positions whose successor in the prompt has been scored.
  bool fully_planned = false;

  int num_steps_in_flight = 0;
  int slot = -1;
  KvTrail trail;
};

}  // namespace lockstep
