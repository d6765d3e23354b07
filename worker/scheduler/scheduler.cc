#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <glog/logging.h>

namespace lockstep {
namespace {

ScoredToken ToScoredToken(const ReadoutResult& result, int num_top) {
  return {result.chosen.token,
          result.chosen.logprob,
          {result.top.begin(), result.top.begin() + num_top}};
}

}  // namespace

Scheduler::Scheduler(const StepLimits& limits, const KvLayout& layout, int num_pages)
    : limits_(limits), pages_(layout, num_pages, limits.max_num_seqs), slots_(limits.max_num_seqs) {
  CHECK(pages_.CanHold(limits.max_model_len)) << "a valid request could wait for ever";
}

void Scheduler::Add(RequestId id, Request request) {
  std::ranges::sort(request.stop_token_ids);
  std::vector<TokenId> tokens = std::move(request.prompt);
  const int length = static_cast<int>(tokens.size());
  const int final_length =
      request.max_tokens ? length + *request.max_tokens : limits_.max_model_len;
  waiting_.emplace_hint(waiting_.end(), id,
                        Sequence{.request = std::move(request),
                                 .tokens = std::move(tokens),
                                 .prompt_length = length,
                                 .final_length = final_length,
                                 .length = length});
}

bool Scheduler::Remove(RequestId id) {
  if (auto node = running_.extract(id)) {
    ReleaseSlot(node.mapped());
    return true;
  }
  return waiting_.erase(id) > 0;
}

bool Scheduler::Plan(StepPlan& plan) {
  plan.Clear();
  std::vector<Promise> promises;
  const auto has_room = [&] { return plan.num_rows() < limits_.max_num_tokens; };

  const int64_t preemptions_before = num_preemptions_;
  for (auto next = running_.begin(); next != running_.end() && has_room();) {
    if (next->second.fully_planned || Advance(*next, plan, promises)) {
      ++next;
      continue;
    }
    const bool is_youngest = std::next(next) == running_.end();
    PreemptYoungest();
    if (is_youngest) break;
  }
  while (num_preemptions_ == preemptions_before && has_room() && AdmitOldest()) {
    CHECK(Advance(*running_.rbegin(), plan, promises));
  }

  if (plan.chunks.empty()) return false;
  plan.number = num_steps_++;
  in_flight_.push_back(std::move(promises));
  return true;
}

// Adds as much of a sequence as the step has room for. Returns false if that needs more pages.
bool Scheduler::Advance(Queue::value_type& entry, StepPlan& plan, std::vector<Promise>& promises) {
  auto& [id, sequence] = entry;
  const int room = limits_.max_num_tokens - plan.num_rows();
  const Chunk chunk = {
      sequence.slot,
      {sequence.num_computed, std::min(sequence.length, sequence.num_computed + room)}};
  if (!pages_.Cover(chunk, plan)) return false;

  promises.push_back(PlanReadouts(id, sequence, chunk.positions, plan));
  plan.chunks.push_back(chunk);
  for (int position = chunk.positions.begin; position < chunk.positions.end; ++position) {
    const bool known = position < std::ssize(sequence.tokens);
    plan.tokens.push_back(known ? sequence.tokens[position] : kSampled);
  }
  sequence.num_computed = chunk.positions.end;
  ++sequence.num_steps_in_flight;
  return true;
}

Scheduler::Promise Scheduler::PlanReadouts(RequestId id, Sequence& sequence, Range positions,
                                           StepPlan& plan) {
  const Request& request = sequence.request;
  const auto row_of = [&](int position) { return plan.num_rows() + position - positions.begin; };
  Promise promise = {.id = id};

  if (request.num_prompt_top_logprobs) {
    const int end = std::min(positions.end, sequence.prompt_length - 1);
    for (int& position = sequence.num_scored; position < end; ++position, ++promise.num_scores) {
      plan.readouts.push_back({.row = row_of(position),
                               .target = sequence.tokens[position + 1],
                               .num_top = *request.num_prompt_top_logprobs});
    }
  }
  if (positions.end < sequence.length) return promise;

  if (sequence.length < sequence.final_length) {
    const int first_bias = static_cast<int>(plan.biases.size());
    plan.biases.insert(plan.biases.end(), request.logit_bias.begin(), request.logit_bias.end());
    plan.readouts.push_back({.row = row_of(positions.end - 1),
                             .target = kSampled,
                             .num_top = request.num_top_logprobs,
                             .prompt_length = sequence.prompt_length,
                             .biases = {first_bias, static_cast<int>(plan.biases.size())},
                             .sampling = request.sampling});
    promise.samples = true;
    ++sequence.length;
  }
  promise.is_last = sequence.fully_planned = sequence.length == sequence.final_length;
  return promise;
}

// Admits a sequence only if all that it must compute fits now: a prefill that is preempted halfway
// is wasted. One that was preempted first waits for its samples in flight, which it must recompute.
bool Scheduler::AdmitOldest() {
  if (waiting_.empty() || slots_.num_free() == 0) return false;
  Sequence& sequence = waiting_.begin()->second;
  if (sequence.num_steps_in_flight > 0 || !pages_.CanHold(sequence.length)) return false;
  sequence.slot = slots_.Take();
  running_.insert(running_.end(), waiting_.extract(waiting_.begin()));
  return true;
}

void Scheduler::PreemptYoungest() {
  auto node = running_.extract(std::prev(running_.end()));
  ReleaseSlot(node.mapped());
  node.mapped().num_computed = 0;
  waiting_.insert(waiting_.begin(), std::move(node));
  ++num_preemptions_;
}

void Scheduler::ReleaseSlot(Sequence& sequence) {
  pages_.Release(sequence.slot);
  slots_.Return(std::exchange(sequence.slot, -1));
}

Scheduler::Sequence* Scheduler::Find(RequestId id) {
  for (Queue* queue : {&running_, &waiting_}) {
    if (const auto found = queue->find(id); found != queue->end()) return &found->second;
  }
  return nullptr;
}

void Scheduler::Commit(std::span<const ReadoutResult> results,
                       std::vector<RequestUpdate>& updates) {
  CHECK(!in_flight_.empty());
  for (const Promise& promise : in_flight_.front()) {
    const size_t num_results = promise.num_scores + (promise.samples ? 1 : 0);
    CHECK_LE(num_results, results.size());
    const std::span<const ReadoutResult> own = results.first(num_results);
    results = results.subspan(num_results);

    Sequence* sequence = Find(promise.id);
    if (sequence == nullptr) continue;
    --sequence->num_steps_in_flight;
    if (own.empty() && !promise.is_last) continue;
    if (updates.emplace_back(Fulfil(promise, own, *sequence)).finish) Remove(promise.id);
  }
  in_flight_.pop_front();
}

RequestUpdate Scheduler::Fulfil(const Promise& promise, std::span<const ReadoutResult> results,
                                Sequence& sequence) {
  RequestUpdate update = {.id = promise.id};
  if (!std::ranges::all_of(results, &ReadoutResult::finite)) {
    update.finish = FinishReason::kError;
    update.error = absl::InternalError(
        absl::StrCat("the model's logits are not finite after ", sequence.tokens.size(),
                     " tokens; check the checkpoint for NaN or infinite weights"));
    return update;
  }
  const Request& request = sequence.request;
  for (const ReadoutResult& score : results.first(promise.num_scores)) {
    update.prompt.push_back(ToScoredToken(score, *request.num_prompt_top_logprobs));
  }
  if (promise.is_last) update.finish = FinishReason::kLength;
  if (promise.samples) {
    update.output.push_back(ToScoredToken(results.back(), request.num_top_logprobs));
    sequence.tokens.push_back(results.back().chosen.token);
    if (std::ranges::binary_search(request.stop_token_ids, sequence.tokens.back())) {
      update.finish = FinishReason::kStopToken;
    }
  }
  return update;
}

}  // namespace lockstep
