#include "worker/api/outbox.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

namespace lockstep {
namespace {

// With a cord's nodes, and the descriptors that a write makes for its chunks.
int64_t Footprint(int64_t message_bytes) { return message_bytes + message_bytes / 16; }

}  // namespace

void OutputBudget::Settle() {
  while (!line_.empty()) {
    Outbox& next = *line_.front();
    if (num_turns_ > 0 && held_bytes_ + next.wanted_bytes_ > cap_bytes_ - slack_bytes()) break;
    ++num_turns_;
    next.turn_bytes_ = next.wanted_bytes_;
    next.Recount();
    next.LeaveLine(absl::OkStatus());
  }
  while (used_bytes() > cap_bytes_ && backlog_bytes_ > slack_bytes()) {
    Outbox& largest = **std::ranges::max_element(outboxes_, {}, &Outbox::backlog_bytes_);
    const absl::Status reason = absl::ResourceExhaustedError(absl::StrCat(
        largest.backlog_.size(), " bytes of the stream went unread, and the server has only ",
        cap_bytes_, " for all unsent answers; read it as it comes"));
    largest.Discard();
    largest.owner_.EndAfterWrite(reason);
  }
}

void OutputBudget::Sweep(absl::Time now, bool queue_is_short) {
  const bool is_short = queue_is_short || used_bytes() > cap_bytes_;
  for (Outbox* outbox : outboxes_) {
    if (!outbox->writing_bytes_) continue;
    outbox->write_first_swept_ = outbox->write_first_swept_.value_or(now);
    const absl::Duration age = now - *outbox->write_first_swept_;
    const absl::Duration allowance = TransferAllowance(*outbox->writing_bytes_);
    if (outbox->writes_ == Outbox::Writes::kWholeBacklog && age >= patience_.in_the_way) {
      outbox->write_is_overdue_ = true;
      outbox->Recount();
      if (!outbox->closed_ && outbox->backlog_.size() > kMaxBacklogBytes &&
          age >= patience_.in_the_way + allowance) {
        outbox->EndForBacklog();
      }
    }

    const bool holds_up_line = outbox->turn_bytes_ > 0 && !line_.empty();
    if (!holds_up_line && !outbox->closed_) continue;  // Its backlog is what ends it.

    const absl::Duration patience =
        (holds_up_line || is_short ? patience_.in_the_way : patience_.otherwise) + allowance;
    if (age < patience) continue;
    outbox->Discard();
    outbox->EndTurn();
    outbox->owner_.CutOff(absl::ResourceExhaustedError(
        absl::StrCat("the answer went unread for ", absl::ToInt64Seconds(patience),
                     " s, and its memory was taken back; read it as it comes")));
  }
}

void OutputBudget::DismissLine(const absl::Status& reason) {
  while (!line_.empty()) line_.front()->LeaveLine(reason);
}

Outbox::Outbox(OutputBudget& budget, Owner& owner, Writes writes)
    : budget_(budget),
      owner_(owner),
      writes_(writes),
      place_(budget.outboxes_.insert(budget.outboxes_.end(), this)) {}

Outbox::~Outbox() {
  Discard();
  EndWrite();
  budget_.outboxes_.erase(place_);
}

void Outbox::AwaitTurn(int64_t logprobs_bytes, TurnCallback start) {
  if (closed_) return;
  if (logprobs_bytes == 0) return start(absl::OkStatus());
  wanted_bytes_ = Footprint(logprobs_bytes);
  if (const int64_t most = budget_.cap_bytes_ - budget_.slack_bytes(); wanted_bytes_ > most) {
    // `lockstep batch` gives up on the word "--memory-limit".
    return start(absl::ResourceExhaustedError(absl::StrCat(
        "the answer's logprobs can take ", wanted_bytes_, " bytes, but the server can hold ", most,
        "; lower max_tokens, logprobs or prompt_logprobs, stream the answer, or raise the "
        "server's --memory-limit")));
  }
  start_ = std::move(start);
  place_in_line_ = budget_.line_.insert(budget_.line_.end(), this);
}

void Outbox::LeaveLine(const absl::Status& status) {
  budget_.line_.erase(*std::exchange(place_in_line_, std::nullopt));
  if (const TurnCallback start = std::exchange(start_, nullptr); !closed_) start(status);
}

void Outbox::EndTurn() {
  if (std::exchange(turn_bytes_, 0) > 0) --budget_.num_turns_;
  Recount();
}

void Outbox::SetDraftBytes(int64_t bytes) {
  if (closed_) return;
  draft_bytes_ = bytes;
  Recount();
}

void Outbox::EndForBacklog() {
  Discard();
  owner_.EndAfterWrite(absl::ResourceExhaustedError(absl::StrCat(
      "more than ", kMaxBacklogBytes, " bytes of the stream went unread; read it as it comes")));
}

void Outbox::Push(absl::Cord message) {
  if (writes_ == Writes::kOneMessage && backlog_.size() > kMaxBacklogBytes) return EndForBacklog();
  draft_bytes_ = 0;
  sizes_.push_back(message.size());
  backlog_.Append(std::move(message));
  ++budget_.num_backlog_messages_;
  Recount();
}

void Outbox::Close() {
  closed_ = true;
  if (place_in_line_) LeaveLine(absl::CancelledError());
  draft_bytes_ = 0;
  if (!writing_bytes_ && !has_backlog()) EndTurn();
  Recount();
}

void Outbox::Discard() {
  budget_.num_backlog_messages_ -= std::ssize(sizes_);
  backlog_.Clear();
  sizes_.clear();
  Close();
}

absl::Cord Outbox::BeginWrite() {
  const int64_t count = writes_ == Writes::kOneMessage ? 1 : std::ssize(sizes_);
  const size_t size = count == 1 ? sizes_.front() : backlog_.size();
  sizes_.erase(sizes_.begin(), sizes_.begin() + count);
  absl::Cord message = sizes_.empty() ? std::exchange(backlog_, {}) : backlog_.Subcord(0, size);
  if (!sizes_.empty()) backlog_.RemovePrefix(size);
  budget_.num_backlog_messages_ -= count;
  ++budget_.num_writing_;
  writing_bytes_ = size;
  // An answer that ended early needs less than it might have.
  if (size > 0) turn_bytes_ = std::min(turn_bytes_, Footprint(size) + 1);
  Recount();
  return message;
}

void Outbox::EndWrite() {
  const std::optional<int64_t> written = std::exchange(writing_bytes_, std::nullopt);
  if (!written) return;
  --budget_.num_writing_;
  write_first_swept_.reset();
  write_is_overdue_ = false;
  if (*written > 0 || (closed_ && !has_backlog())) EndTurn();
  Recount();
}

void Outbox::Recount() {
  const int64_t waiting = Footprint(backlog_.size() + sizes_.size() * sizeof(uint32_t));
  const int64_t backlog = is_behind() ? waiting : 0;
  const int64_t held = std::max(
      turn_bytes_, Footprint(draft_bytes_ + writing_bytes_.value_or(0)) + waiting - backlog);
  budget_.held_bytes_ += held - std::exchange(held_bytes_, held);
  budget_.backlog_bytes_ += backlog - std::exchange(backlog_bytes_, backlog);
}

}  // namespace lockstep
