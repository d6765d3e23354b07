#include "worker/api/grpc/upload_gate.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

namespace lockstep {

UploadGate::UploadGate(const std::shared_ptr<QueueBudget>& budget, int64_t max_request_bytes,
                       Patience patience)
    : budget_(*budget),
      max_request_bytes_(max_request_bytes),
      patience_(patience),
      charge_(budget, /*base_bytes=*/0) {}

void UploadGate::Enter(const std::string& connection, Upload& upload) {
  connections_[connection].waiting.push_back(&upload);
}

void UploadGate::Leave(const std::string& connection, Upload& upload) {
  const auto found = connections_.find(connection);
  if (found == connections_.end()) return;
  auto& [waiting, reads] = found->second;
  if (std::erase_if(reads, [&](const Read& read) { return read.upload == &upload; }) > 0) {
    CountReads(-1);
  } else {
    std::erase(waiting, &upload);
  }
  if (waiting.empty() && reads.empty()) connections_.erase(found);
}

void UploadGate::Admit() {
  while (HasRoom()) {
    const auto next = NextToRead();
    if (next == connections_.end()) return;
    last_admitted_ = next->first;
    auto& [waiting, reads] = next->second;
    reads.push_back({waiting.front()});
    waiting.pop_front();
    CountReads(1);
    reads.back().upload->BeginReading();
  }
}

// Most requests are small, so these guesses keep to half the budget, and cause no refusals.
bool UploadGate::HasRoom() const {
  return num_reads_ == 0 || budget_.used_bytes() + max_request_bytes_ <= budget_.cap_bytes() / 2;
}

UploadGate::Connections::iterator UploadGate::NextToRead() {
  auto next = connections_.upper_bound(last_admitted_);
  for (size_t i = 0; i < connections_.size(); ++i, ++next) {
    if (next == connections_.end()) next = connections_.begin();
    if (next->second.wants_to_read()) return next;
  }
  return connections_.end();
}

void UploadGate::CountReads(int64_t change) {
  num_reads_ += change;
  charge_.ForceResize(std::max<int64_t>(num_reads_ - 1, 0) * max_request_bytes_);
}

void UploadGate::Sweep(absl::Time now) {
  const auto num_kept_out = std::ranges::count_if(
      connections_, [](const auto& entry) { return entry.second.wants_to_read(); });
  for (auto& [name, connection] : connections_) {
    for (Read& read : connection.reads) read.first_swept = read.first_swept.value_or(now);
  }
  for (auto entry = connections_.begin(); entry != connections_.end(); ++entry) {
    const Connection& connection = entry->second;
    const bool in_the_way = num_kept_out > (connection.wants_to_read() ? 1 : 0);
    const absl::Duration patience = in_the_way ? patience_.in_the_way : patience_.otherwise;
    if (connection.reads.empty() || now - *connection.reads[0].first_swept < patience) continue;

    // All of them, since each would stall in its turn.
    const Connection stalled = std::move(connections_.extract(entry).mapped());
    CountReads(-std::ssize(stalled.reads));
    const absl::Status reason = absl::ResourceExhaustedError(
        absl::StrCat("a request on this connection took over ", absl::FormatDuration(patience),
                     " to arrive", in_the_way ? " while others waited" : "", "; send it again"));
    for (const Read& read : stalled.reads) read.upload->Refuse(reason);
    for (Upload* upload : stalled.waiting) upload->Refuse(reason);
    return;
  }
}

}  // namespace lockstep
