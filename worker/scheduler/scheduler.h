// Continuous batching as a pure state machine: no device, thread or clock, so a seed can replay it.
//
// Requests are served strictly by age. Every running sequence is older than every waiting one, and
// only the youngest of them can be partway through its prompt, so all the others decode in every
// step. When pages run out, sequences wait if the cache is about to grow. Otherwise the youngest
// gives up its own, to be swapped back in or recomputed later. So the oldest always advances, or
// else has the whole cache and is told that it is too small; at its ceiling, it never is.
//
// With speculation, a step that has no prompt to compute may also check guesses, on rows and pages
// that nobody else wants. How far its sequences get depends on its results, so it runs alone.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "worker/plan/kv_layout.h"
#include "worker/plan/kv_pool.h"
#include "worker/plan/step_plan.h"
#include "worker/scheduler/guess_costs.h"
#include "worker/scheduler/id_pool.h"
#include "worker/scheduler/kv_cache.h"
#include "worker/scheduler/load.h"
#include "worker/scheduler/request.h"
#include "worker/scheduler/sequence.h"

namespace lockstep {

class Scheduler {
 public:
  using Queue = std::map<RequestId, Sequence>;  // Oldest first.

  // The cache starts at the pool's floor, and stays there unless SetCapacity is called.
  Scheduler(const StepLimits& limits, const KvLayout& layout, const KvPool& pool,
            bool caches_prefixes, const Speculation& speculation = {}, GuessCosts costs = {});

  // `request` is valid, and `id` is greater than any before it.
  void Add(RequestId id, Request request);

  // Forgets a request at once; results for it that are still in flight will be dropped. Returns
  // false if it has ended already.
  bool Remove(RequestId id);

  // Fills in the next step, or returns false if nothing can run before a Commit, an Add or more
  // capacity. It needs only the count of tokens in flight, not their values, so it may run ahead of
  // Commit, except around guesses. It appends the last update of any request that the cache has
  // become too small for.
  bool Plan(StepPlan& plan, std::vector<RequestUpdate>& updates);

  // Whether nothing can be planned until a step is committed: a guess starts from the latest
  // token's value, and only its outcome tells where the next step starts.
  bool AwaitsTokens() const;

  // Takes the results of the oldest step in flight, and appends what clients should hear. The
  // `time` since the last Commit, if given, teaches it what guesses cost.
  void Commit(std::span<const ReadoutResult> results, std::vector<RequestUpdate>& updates,
              std::optional<absl::Duration> time = std::nullopt);

  int num_steps_in_flight() const { return static_cast<int>(in_flight_.size()); }
  const Queue& running() const { return running_; }
  const Queue& waiting() const { return waiting_; }
  EngineLoad load() const;

  // The pages that live requests hold, and those that they will take in the next steps. Cached
  // prefixes do not count.
  int64_t NumPagesWanted();

  // Lets steps use the first `num_pages`, which are enough for the live requests' blocks. With
  // `can_grow`, the caller undertakes to provide the pages that are wanted, or to withdraw that.
  // No sequence is admitted in the hope of more than `reach_pages`.
  void SetCapacity(int num_pages, int reach_pages, bool can_grow);

  // Whether no block lies beyond the capacity, and no step in flight touches a page there.
  bool is_within_capacity() const;

 private:
  // A step in flight.
  struct Step {
    struct Part {
      RequestId id;
      Sequence* sequence;  // Null once it has been removed.
      Promise promise;
      int num_filled;
    };
    std::vector<Part> parts;
    std::vector<FilledBlock> filled;  // Those of each part in turn.
    int num_guesses = 0;
    bool has_prompts = false;
  };

  // A step that is being planned.
  struct StepDraft {
    StepPlan& plan;
    std::vector<RequestUpdate>& updates;
    Step step;
    int num_pages_promised = 0;  // To the next tokens of the sequences that it has so far.
    int num_guesses_left = 0;
  };

  bool AdvanceRunning(StepDraft& draft);
  bool AdmitOldest(StepDraft& draft);
  bool Advance(Queue::value_type& entry, StepDraft& draft);
  bool WouldGuess() const;
  float GuessPrice() const { return meter_.costs().Price(static_cast<int>(running_.size())); }
  int CoverGuesses(const Sequence& sequence, const Chunk& chunk, StepDraft& draft);
  void SettleGuesses(Sequence& sequence, int num_guessed, int num_accepted);
  void StartOver(Sequence& sequence);
  void UpdateLookup(Sequence& sequence) const;
  void PreemptYoungest(StepPlan& plan);
  void EndForLackOfMemory(const Queue::value_type& entry, StepDraft& draft);
  void ReleaseSlot(Sequence& sequence);
  Range PositionsLeft(Sequence& sequence) const;
  int NumPagesAhead(const Sequence& sequence) const;
  int RowsLeft(const StepDraft& draft) const {
    return limits_.max_num_tokens - draft.plan.num_rows();
  }

  const StepLimits limits_;
  const int ceiling_pages_;
  const bool caches_prefixes_;
  const Speculation speculation_;
  GuessMeter meter_;
  KvCache cache_;
  int reach_pages_;
  bool can_grow_ = false;
  int64_t num_steps_beyond_capacity_ = 0;  // No later step touches a page beyond it.
  IdPool slots_;
  Queue running_;
  Queue waiting_;
  std::deque<Step> in_flight_;
  EngineLoad totals_;
};

}  // namespace lockstep
