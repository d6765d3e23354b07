#include "worker/cluster/jury.h"

#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_cat.h>

namespace lockstep {
namespace {

const char* During(Phase phase) {
  switch (phase) {
    case Phase::kStarting:
      return "while starting";
    case Phase::kFetching:
      return "while fetching the model";
    case Phase::kOpeningDevice:
      return "while opening its device";
    case Phase::kLoading:
      return "while loading weights";
    case Phase::kWarmingUp:
    case Phase::kConnectingGpus:
      return "while warming up";
    case Phase::kStepping:
    case Phase::kIdle:
      return "while serving";
    case Phase::kStopping:
      break;
  }
  return "while stopping";
}

std::string Rounded(absl::Duration time) {
  return absl::FormatDuration(absl::Trunc(time, absl::Milliseconds(100)));
}

}  // namespace

Jury::Jury(std::vector<std::string> hosts, int own_rank, Deadlines deadlines)
    : hosts_(std::move(hosts)),
      own_rank_(own_rank),
      deadlines_(deadlines),
      witnesses_(own_rank == 0 ? hosts_.size() : 1) {}

void Jury::Pass(absl::Duration time) {
  time = std::min(time, 2 * deadlines_.heartbeat());
  for (Witness& witness : witnesses_) witness.silent_for += time;
  still_for_ += time;
}

void Jury::Hear(int rank, const Vitals& vitals) {
  witnesses_[rank] = {vitals, absl::ZeroDuration()};
  if (vitals.moved) still_for_ = absl::ZeroDuration();
}

std::optional<Verdict> Jury::Judge() const {
  const auto quietest = std::ranges::max_element(witnesses_, {}, &Witness::silent_for);
  if (quietest->silent_for >= deadlines_.silence()) return Silence(quietest - witnesses_.begin());
  return own_rank_ == 0 ? JudgeHang() : std::nullopt;
}

std::string Jury::Name(int rank) const { return absl::StrCat("rank ", rank, " on ", hosts_[rank]); }

std::string Jury::Names(const std::vector<int>& ranks) const {
  constexpr int kMostNamed = 4;
  std::string names = Name(ranks[0]);
  const int count = static_cast<int>(ranks.size());
  for (int i = 1; i < std::min(count, kMostNamed); ++i) {
    absl::StrAppend(&names, i + 1 == count ? " and " : ", ", Name(ranks[i]));
  }
  if (count > kMostNamed) absl::StrAppend(&names, " and ", count - kMostNamed, " more");
  return names;
}

Verdict Jury::Departure(int rank, const std::string& how) const {
  // Whoever noticed the silence first has killed it.
  if (witnesses_[rank].silent_for > deadlines_.silence() * 3 / 4) return Silence(rank);
  return {absl::StrCat(Name(rank), " ", how, " ", During(witnesses_[rank].vitals.phase))};
}

// The ranks behind one broken link fall silent within a heartbeat of each other.
Verdict Jury::Silence(int rank) const {
  const absl::Duration time = witnesses_[rank].silent_for;
  std::vector<int> silent;
  for (int other = 0; other < std::ssize(witnesses_); ++other) {
    if (witnesses_[other].silent_for >= time / 2) silent.push_back(other);
  }
  const bool is_one = silent.size() == 1;
  const bool is_near = hosts_[rank] == hosts_[own_rank_];
  return {absl::StrCat(Names(silent), is_one ? " has" : " have", " been silent for ", Rounded(time),
                       " ", During(witnesses_[rank].vitals.phase), ": stopped",
                       is_near ? " or frozen" : ", frozen or cut off", " (--step-timeout-seconds)"),
          rank};
}

std::optional<Verdict> Jury::JudgeHang() const {
  const auto ranks_where = [&](absl::FunctionRef<bool(const Vitals&)> holds) {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(witnesses_); ++rank) {
      if (holds(witnesses_[rank].vitals)) ranks.push_back(rank);
    }
    return ranks;
  };
  bool in_step = true;
  for (const auto& [vitals, silent_for] : witnesses_) {
    if (vitals.phase == Phase::kIdle || vitals.phase == Phase::kConnectingGpus) return std::nullopt;
    in_step &= vitals.phase == Phase::kStepping;
  }
  if (still_for_ < (in_step ? deadlines_.step : deadlines_.start_up)) return std::nullopt;

  const auto blame = [&](const char* part, const std::vector<int>& ranks, const char* advice) {
    const char* flag = in_step || deadlines_.start_up == deadlines_.step
                           ? "--step-timeout-seconds"
                           : "--distributed-timeout-seconds";
    return Verdict{absl::StrCat(part, Names(ranks), " made no progress for ", Rounded(still_for_),
                                " ", During(witnesses_[ranks[0]].vitals.phase), " (", flag, ")",
                                advice)};
  };
  // Those that wait for nobody are what the rest wait for.
  const std::vector<int> stuck =
      ranks_where([](const Vitals& v) { return !v.awaits_peers && !v.awaits_device; });
  if (!stuck.empty()) return blame("", stuck, "");

  std::vector<int> slowest = ranks_where([](const Vitals& v) { return v.awaits_device; });
  if (slowest.empty()) {
    return blame("", ranks_where([](const Vitals&) { return true; }),
                 "; each waits for the others, so check the network that MPI uses");
  }
  const auto mark_of = [&](int rank) { return witnesses_[rank].vitals.device_mark; };
  const uint32_t least = mark_of(std::ranges::min(slowest, {}, mark_of));
  std::erase_if(slowest, [&](int rank) { return mark_of(rank) != least; });
  return blame(slowest.size() == 1 ? "the GPU of " : "the GPUs of ", slowest,
               "; look for an Xid in `dmesg`, and try NCCL_DEBUG=INFO");
}

}  // namespace lockstep
