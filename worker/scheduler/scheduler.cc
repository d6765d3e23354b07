#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <glog/logging.h>

namespace lockstep {

Scheduler::Scheduler(const StepLimits& limits, const KvLayout& layout, const KvPool& pool,
                     bool caches_prefixes, const Speculation& speculation, GuessCosts costs)
    : limits_(limits),
      ceiling_pages_(pool.ceiling_pages),
      caches_prefixes_(caches_prefixes),
      speculation_(speculation),
      meter_(costs),
      cache_(layout, limits.max_num_seqs, pool),
      reach_pages_(pool.floor_pages),
      slots_(limits.max_num_seqs) {
  CHECK_LE(layout.PagesFor(limits.max_model_len), ceiling_pages_)
      << "a valid request could wait for ever";
}

void Scheduler::Add(RequestId id, Request request) {
  waiting_.emplace_hint(waiting_.end(), id, Sequence(std::move(request), limits_.max_model_len));
}

bool Scheduler::Remove(RequestId id) {
  const auto node = (running_.contains(id) ? running_ : waiting_).extract(id);
  if (!node) return false;
  Sequence& sequence = node.mapped();
  if (sequence.slot >= 0) ReleaseSlot(sequence);
  cache_.DropSwap(sequence.trail);
  if (sequence.num_steps_in_flight == 0) return true;
  for (Step& step : in_flight_) {
    for (Step::Part& part : step.parts) {
      if (part.id == id) part.sequence = nullptr;
    }
  }
  return true;
}

bool Scheduler::Plan(StepPlan& plan, std::vector<RequestUpdate>& updates) {
  plan.Clear();
  StepDraft draft = {plan, updates};
  if (AwaitsTokens()) return false;
  if (in_flight_.empty() && WouldGuess()) {
    draft.num_guesses_left = limits_.max_num_tokens - static_cast<int>(running_.size());
  }
  if (!cache_.blocks().is_compact()) {
    cache_.Compact(plan);
    num_steps_beyond_capacity_ = totals_.num_steps + 1;
  } else if (AdvanceRunning(draft)) {
    while (RowsLeft(draft) > 0 && AdmitOldest(draft)) continue;
  }
  if (plan.chunks.empty() && plan.copies.empty()) return false;
  plan.number = totals_.num_steps++;
  in_flight_.push_back(std::move(draft.step));
  return true;
}

bool Scheduler::AwaitsTokens() const {
  return !in_flight_.empty() && (in_flight_.back().num_guesses > 0 || WouldGuess());
}

// Returns false if any of them was short of pages, since then there are none for a newcomer.
bool Scheduler::AdvanceRunning(StepDraft& draft) {
  // Steps run in order, so one whose last step is in flight has no more need of its pages.
  for (const auto& [id, sequence] : running_) {
    if (sequence.fully_planned) cache_.Release(sequence.slot);
  }
  draft.step.parts.reserve(running_.size() + 1);
  bool had_enough = true;
  for (auto next = running_.begin(); next != running_.end() && RowsLeft(draft) > 0;) {
    if (next->second.fully_planned || Advance(*next, draft)) {
      ++next;
      continue;
    }
    had_enough = false;
    if (can_grow_) {
      ++next;
    } else if (running_.size() == 1) {
      // A sample that is still in flight may be its last.
      if (next->second.num_steps_in_flight == 0) EndForLackOfMemory(*next, draft);
      break;
    } else {
      const bool is_youngest = std::next(next) == running_.end();
      PreemptYoungest(draft.plan);
      if (is_youngest) break;
    }
  }
  return had_enough;
}

// Admits a sequence only if the cache can take all that it must compute: a prefill that is
// preempted halfway is wasted. Returns false if the queue has not moved.
bool Scheduler::AdmitOldest(StepDraft& draft) {
  if (waiting_.empty() || slots_.num_free() == 0) return false;
  Sequence& sequence = waiting_.begin()->second;
  if (sequence.num_steps_in_flight > 0) return false;  // It needs the values of its last samples.

  const Range rest = PositionsLeft(sequence);
  const int num_kept = rest.begin;
  const int num_pages_taken = cache_.blocks().num_live() + draft.num_pages_promised;
  if (num_pages_taken + cache_.NumPagesToStart(sequence.trail, rest) > reach_pages_) {
    if (!running_.empty() || can_grow_) return false;
    EndForLackOfMemory(*waiting_.begin(), draft);
    return true;
  }
  // Its first chunk's pages must be there already.
  StepPlan& plan = draft.plan;
  const Range first_chunk = {num_kept, std::min(rest.end, num_kept + RowsLeft(draft))};
  if (num_pages_taken + cache_.NumPagesToStart(sequence.trail, first_chunk) >
      cache_.blocks().capacity()) {
    return false;
  }
  if (std::ssize(plan.restored_tokens) + num_kept > limits_.max_restored_tokens()) return false;

  sequence.slot = slots_.Take();
  sequence.num_computed = num_kept;
  if (num_kept > 0) {
    cache_.Restore(sequence.slot, num_kept, sequence.trail, plan);
    plan.restored.push_back({sequence.slot, {0, num_kept}});
    plan.restored_tokens.insert(plan.restored_tokens.end(), sequence.tokens.begin(),
                                sequence.tokens.begin() + num_kept);
  }
  if (!sequence.num_cached_tokens) {
    sequence.num_cached_tokens = num_kept;
    totals_.num_cached_tokens += num_kept;
    totals_.num_prompt_tokens += sequence.prompt_length;
  }
  CHECK(Advance(*running_.insert(running_.end(), waiting_.extract(waiting_.begin())), draft));
  return true;
}

// Adds as much of a sequence as the step has room for. Returns false if that needs more pages.
bool Scheduler::Advance(Queue::value_type& entry, StepDraft& draft) {
  auto& [id, sequence] = entry;
  const Chunk chunk = {sequence.slot, sequence.NextPositions(RowsLeft(draft))};
  const bool decodes = sequence.decodes();
  // While memory is on its way it is the prompt that waits for it, not the streams before it.
  const int num_spare_pages = can_grow_ && !decodes ? draft.num_pages_promised : 0;
  if (!cache_.Cover(chunk, num_spare_pages, draft.plan)) return false;

  std::vector<FilledBlock>& filled = draft.step.filled;
  const size_t num_filled_before = filled.size();
  if (caches_prefixes_) cache_.MarkFilled(chunk, filled);
  const int num_guesses = CoverGuesses(sequence, chunk, draft);
  draft.step.parts.push_back({id, &sequence,
                              sequence.Plan(chunk.positions, num_guesses, draft.plan),
                              static_cast<int>(filled.size() - num_filled_before)});
  draft.num_pages_promised += NumPagesAhead(sequence);
  draft.step.has_prompts |= !decodes;
  if (!decodes) totals_.num_prefilled_tokens += chunk.positions.size();
  return true;
}

// Whether the next step should have guesses, going by the tokens that have been committed.
bool Scheduler::WouldGuess() const {
  if (speculation_.max_tokens == 0 || running_.empty()) return false;
  if (std::ssize(running_) >= limits_.max_num_tokens) return false;
  if (!waiting_.empty() && slots_.num_free() > 0) return false;
  const float price = GuessPrice();
  float gain = 0;
  for (const auto& [id, sequence] : running_) {
    if (!sequence.fully_planned && !sequence.decodes()) return false;
    gain += sequence.Guess(price, speculation_.max_tokens).gain;
  }
  // A step is saved once every sequence has gained a token.
  return gain > meter_.costs().step * static_cast<float>(running_.size());
}

// Returns how many guesses follow `chunk`, which is covered already. They take a new block only if
// that leaves one for every running sequence.
int Scheduler::CoverGuesses(const Sequence& sequence, const Chunk& chunk, StepDraft& draft) {
  static_assert(Speculation::kMaxTokens <= kBlockTokens, "NumPagesAhead looks one block ahead");
  if (draft.num_guesses_left == 0) return 0;
  const int most = std::min(speculation_.max_tokens, draft.num_guesses_left);
  int count = sequence.Guess(GuessPrice(), most).num_tokens;
  const auto [begin, end] = chunk.positions;
  const auto num_spare_pages = static_cast<int>(running_.size() * cache_.layout().groups().size());
  if (!cache_.Cover({chunk.slot, {begin, end + count}}, num_spare_pages, draft.plan)) {
    count = RoundUp(end, kBlockTokens) - end;
  }
  draft.num_guesses_left -= count;
  draft.step.num_guesses += count;
  return count;
}

// What wrong guesses left in the last block lies beyond every query until it is overwritten.
void Scheduler::SettleGuesses(Sequence& sequence, int num_guessed, int num_accepted) {
  ++totals_.num_guesses;
  totals_.num_guessed_tokens += num_guessed;
  totals_.num_accepted_tokens += num_accepted;
  const int end = sequence.num_computed;
  cache_.Truncate(sequence.slot, end);
  if (!caches_prefixes_) return;
  std::vector<FilledBlock> filled;
  cache_.MarkFilled({sequence.slot, {end - num_accepted, end}}, filled);
  ExtendDigests(sequence.tokens, sequence.trail.digests);
  cache_.Publish(filled, &sequence.trail);
}

// After an overflow in a step with guesses. A wrong one may be to blame, and a weight of zero does
// not cancel its NaNs, so the sequence drops that step and all its KV, and goes on without guesses.
void Scheduler::StartOver(Sequence& sequence) {
  cache_.Release(sequence.slot);
  sequence.length = static_cast<int>(sequence.tokens.size());
  sequence.num_computed = 0;
  sequence.may_guess = false;
  sequence.lookup.reset();
}

void Scheduler::UpdateLookup(Sequence& sequence) const {
  if (sequence.lookup) {
    sequence.lookup->Follow(sequence.tokens);
  } else if (speculation_.max_tokens > 0 && sequence.may_guess && sequence.slot >= 0) {
    sequence.lookup.emplace(speculation_, sequence.tokens, sequence.final_length);
  }
}

void Scheduler::PreemptYoungest(StepPlan& plan) {
  auto node = running_.extract(std::prev(running_.end()));
  Sequence& sequence = node.mapped();
  if (!sequence.fully_planned) {  // Or else it only waits for its last results, and loses nothing.
    ++totals_.num_preemptions;
    if (cache_.SwapOut(sequence.slot, sequence.num_computed, sequence.trail, plan)) {
      ++totals_.num_swaps;
    }
  }
  ReleaseSlot(sequence);
  waiting_.insert(waiting_.begin(), std::move(node));
}

void Scheduler::EndForLackOfMemory(const Queue::value_type& entry, StepDraft& draft) {
  const auto& [id, sequence] = entry;
  // `lockstep batch` retries on the word "later".
  draft.updates.push_back(
      {.id = id,
       .num_cached_tokens = sequence.num_cached_tokens.value_or(0),
       .finish = FinishReason::kError,
       .error = absl::ResourceExhaustedError(absl::StrCat(
           "the request's ", sequence.length, " tokens need ",
           cache_.layout().PagesFor(sequence.length),
           " pages of KV, but the cache cannot grow past ", cache_.blocks().capacity(),
           " while other programs hold the memory; try again later, or with fewer tokens"))});
  Remove(id);
}

void Scheduler::ReleaseSlot(Sequence& sequence) {
  cache_.Release(sequence.slot);
  sequence.lookup.reset();
  slots_.Return(std::exchange(sequence.slot, -1));
}

// For the rest of its prompt and a block of samples, which is time enough for the cache to grow.
int Scheduler::NumPagesAhead(const Sequence& sequence) const {
  if (sequence.fully_planned) return 0;
  return cache_.NumPagesMissing(sequence.slot,
                                std::min(sequence.length + kBlockTokens, sequence.final_length));
}

// What a waiting sequence would have to compute, if it started now.
Range Scheduler::PositionsLeft(Sequence& sequence) const {
  if (caches_prefixes_) ExtendDigests(sequence.tokens, sequence.trail.digests);
  return {cache_.NumTokensKept(sequence.trail, sequence.MaxCachedTokens()), sequence.length};
}

void Scheduler::Commit(std::span<const ReadoutResult> results, std::vector<RequestUpdate>& updates,
                       std::optional<absl::Duration> time) {
  CHECK(!in_flight_.empty());
  const Step& step = in_flight_.front();
  if (time && !step.has_prompts) {
    meter_.Observe(static_cast<int>(step.parts.size()), step.num_guesses, *time);
  }
  std::span<const FilledBlock> filled = step.filled;
  const auto take = [](auto& rest, size_t count) {
    CHECK_LE(count, rest.size());
    return std::exchange(rest, rest.subspan(count)).first(count);
  };
  for (const auto& [id, sequence, promise, num_filled] : step.parts) {
    const std::span<const ReadoutResult> own_results = take(results, promise.num_results());
    if (sequence && num_filled > 0) ExtendDigests(sequence->tokens, sequence->trail.digests);
    const bool is_spoilt =
        promise.num_guesses > 0 && !std::ranges::all_of(own_results, &ReadoutResult::finite);
    cache_.Publish(take(filled, num_filled), sequence && !is_spoilt ? &sequence->trail : nullptr);
    if (sequence == nullptr) continue;

    --sequence->num_steps_in_flight;
    if (is_spoilt) {
      StartOver(*sequence);
      continue;
    }
    if (own_results.empty() && !promise.is_last) continue;
    RequestUpdate& update = updates.emplace_back(sequence->Fulfil(promise, own_results));
    update.id = id;
    const int num_tokens = static_cast<int>(update.output.size());
    totals_.num_generated_tokens += num_tokens;
    if (promise.num_guesses > 0) SettleGuesses(*sequence, promise.num_guesses, num_tokens - 1);
    if (update.finish) {
      Remove(id);
    } else if (promise.samples) {
      UpdateLookup(*sequence);
    }
  }
  in_flight_.pop_front();
}

EngineLoad Scheduler::load() const {
  EngineLoad load = totals_;
  load.num_running = static_cast<int>(running_.size());
  load.num_waiting = static_cast<int>(waiting_.size());
  load.num_kv_pages = ceiling_pages_;
  // The simulation audits this. The engine reports the ranks' own count in its place.
  load.num_kv_pages_committed = cache_.blocks().capacity();
  load.num_kv_pages_used = cache_.blocks().num_live();
  load.num_kv_pages_cached = cache_.blocks().num_cached();
  load.num_swap_pages_used = cache_.num_swap_pages_used();
  return load;
}

// Of the queue, this counts as much as would fill two steps, as if none of it were cached: requests
// that hit leave their rows to others behind them. Only a longer prompt is worth looking up.
int64_t Scheduler::NumPagesWanted() {
  int64_t num_pages = cache_.blocks().num_live();
  int num_rows = 2 * limits_.max_num_tokens;
  for (const auto& [id, sequence] : running_) {
    num_pages += NumPagesAhead(sequence);
    num_rows -= sequence.length - sequence.num_computed;
  }
  int num_slots = slots_.num_free();
  for (auto& [id, sequence] : waiting_) {
    if (num_slots-- == 0 || num_rows <= 0) break;
    int num_own = cache_.layout().PagesFor(std::min(sequence.length, num_rows));
    if (sequence.length > num_rows && num_pages + num_own < ceiling_pages_) {
      num_own = std::max(num_own, cache_.NumPagesToStart(sequence.trail, PositionsLeft(sequence)));
    }
    num_pages += num_own;
    num_rows -= sequence.length;
  }
  return num_pages;
}

void Scheduler::SetCapacity(int num_pages, int reach_pages, bool can_grow) {
  if (num_pages < cache_.blocks().capacity()) num_steps_beyond_capacity_ = totals_.num_steps;
  cache_.SetCapacity(num_pages);
  reach_pages_ = reach_pages;
  can_grow_ = can_grow;
}

bool Scheduler::is_within_capacity() const {
  return cache_.blocks().is_compact() &&
         totals_.num_steps - num_steps_in_flight() >= num_steps_beyond_capacity_;
}

}  // namespace lockstep
