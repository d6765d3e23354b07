// Continuous batching as a pure state machine: no device, thread or clock, so a seed can replay it.
//
// Requests are served strictly by age. Every running sequence is older than every waiting one, and
// only the youngest of them can be partway through its prompt, so all the others decode in every
// step. When pages run out the youngest gives up its own and is recomputed later. The pool holds
// one sequence of any valid length, so the oldest always advances.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/status.h>

#include "worker/plan/kv_layout.h"
#include "worker/plan/step_plan.h"
#include "worker/scheduler/id_pool.h"
#include "worker/scheduler/kv_pages.h"
#include "worker/scheduler/request.h"

namespace lockstep {

class Scheduler {
 public:
  Scheduler(const StepLimits& limits, const KvLayout& layout, int num_pages);

  // `request` is valid, and `id` is greater than any before it.
  void Add(RequestId id, Request request);

  // Forgets a request at once; results for it that are still in flight will be dropped. Returns
  // false if it has ended already.
  bool Remove(RequestId id);

  // Fills in the next step, or returns false if nothing can run before a Commit or an Add. It needs
  // only the count of tokens in flight, not their values, so it may run ahead of Commit.
  bool Plan(StepPlan& plan);

  // Takes the results of the oldest step in flight, and appends what clients should hear.
  void Commit(std::span<const ReadoutResult> results, std::vector<RequestUpdate>& updates);

  int num_running() const { return static_cast<int>(running_.size()); }
  int num_waiting() const { return static_cast<int>(waiting_.size()); }
  int num_steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  int64_t num_steps() const { return num_steps_; }
  int64_t num_preemptions() const { return num_preemptions_; }
  const IdPool& pages() const { return pages_.pool(); }

 private:
  struct Sequence {
    Request request;              // Its prompt has moved to `tokens`.
    std::vector<TokenId> tokens;  // The prompt, then the committed output.
    int prompt_length;
    int final_length;

    // These count what has been planned, committed or not.
    int length;            // Tokens, with the samples in flight.
    int num_computed = 0;  // Positions in the KV cache.
    int num_scored = 0;    // Positions whose successor in the prompt has been scored.
    bool fully_planned = false;

    int num_steps_in_flight = 0;
    int slot = -1;
  };
  using Queue = std::map<RequestId, Sequence>;  // Oldest first.

  // What a step in flight owes one request.
  struct Promise {
    RequestId id;
    int num_scores;
    bool samples;
    bool is_last;
  };

  bool Advance(Queue::value_type& entry, StepPlan& plan, std::vector<Promise>& promises);
  static Promise PlanReadouts(RequestId id, Sequence& sequence, Range positions, StepPlan& plan);
  bool AdmitOldest();
  void PreemptYoungest();
  void ReleaseSlot(Sequence& sequence);
  Sequence* Find(RequestId id);
  static RequestUpdate Fulfil(const Promise& promise, std::span<const ReadoutResult> results,
                              Sequence& sequence);

  const StepLimits limits_;
  KvPages pages_;
  IdPool slots_;
  Queue running_;
  Queue waiting_;
  std::deque<std::vector<Promise>> in_flight_;
  int64_t num_steps_ = 0;
  int64_t num_preemptions_ = 0;
};

}  // namespace lockstep
