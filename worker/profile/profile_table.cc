#include "worker/profile/profile_table.h"

#include <algorithm>
#include <chrono>
#include <iterator>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "worker/base/table.h"

namespace lockstep {
namespace {

using enum Activity;

// From `first` to `last`, both included.
template <typename T>
T Sum(const PerActivity<T>& values, Activity first, Activity last) {
  T sum = {};
  for (int i = static_cast<int>(first); i <= static_cast<int>(last); ++i) {
    sum += values[static_cast<Activity>(i)];
  }
  return sum;
}

double Nanoseconds(std::chrono::nanoseconds time) { return static_cast<double>(time.count()); }

std::string Label(absl::string_view text) { return absl::StrFormat("%-18s", text); }
std::string Rate(double value) { return value > 0 ? absl::StrFormat("%.1f", value) : ""; }

class Table {
 public:
  Table(std::span<const Profile> ranks, StepKind kind) : ranks_(ranks), kind_(kind) {
    TableRow& heading = rows_.emplace_back(TableRow{Label("ms a step")});
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      heading.push_back(absl::StrCat("rank ", rank));
      all_nanoseconds_ += Nanoseconds(Sum(ranks[rank][kind].laps, kQkv, kWaiting));
    }
    heading.insert(heading.end(), {"share", "GB/s", "GFLOP/s"});
  }

  // The ranks work side by side, so their rates add up.
  void AddRow(absl::string_view name, Activity first, Activity last) {
    TableRow& row = rows_.emplace_back(TableRow{Label(name)});
    double nanoseconds = 0;
    double gigabytes_per_second = 0;
    double gigaflops_per_second = 0;
    for (const Profile& rank : ranks_) {
      const StepTotals& totals = rank[kind_];
      const double own = Nanoseconds(Sum(totals.laps, first, last));
      row.push_back(MillisecondsPerStep(own));
      if (own == 0) continue;
      nanoseconds += own;
      gigabytes_per_second += Sum(totals.work.bytes, first, last) / own;
      gigaflops_per_second += Sum(totals.work.flops, first, last) / own;
    }
    row.insert(row.end(),
               {absl::StrFormat("%.1f%%", 100 * nanoseconds / std::max(all_nanoseconds_, 1.0)),
                Rate(gigabytes_per_second), Rate(gigaflops_per_second)});
  }

  void AddHostRow(Activity activity) {
    TableRow& row = rows_.emplace_back(TableRow{Label(absl::StrCat("host: ", NameOf(activity)))});
    for (const Profile& rank : ranks_) {
      row.push_back(MillisecondsPerStep(Nanoseconds(rank[kind_].overlapped[activity])));
    }
    row.resize(rows_.front().size());
  }

  std::vector<std::string> Lines() const { return AlignTable(rows_); }

 private:
  std::string MillisecondsPerStep(double nanoseconds) const {
    return absl::StrFormat("%.3f",
                           nanoseconds / 1e6 / static_cast<double>(ranks_[0][kind_].num_steps));
  }

  const std::span<const Profile> ranks_;
  const StepKind kind_;
  double all_nanoseconds_ = 0;
  std::vector<TableRow> rows_;
};

std::vector<std::string> TableOf(std::span<const Profile> ranks, StepKind kind) {
  const bool has_device = ranks[0][kind].overlapped != Laps{};
  Table table(ranks, kind);
  table.AddRow("matmul", kQkv, kHead);
  for (const Activity part : {kQkv, kAttentionOutput, kGateAndUp, kDown, kHead}) {
    table.AddRow(absl::StrCat("  ", NameOf(part)), part, part);
  }
  for (const Activity activity :
       {kAttention, kCollectives, kNorms, kSampling, kOther, kScheduling, kWaiting}) {
    if (activity != kScheduling || !has_device) table.AddRow(NameOf(activity), activity, activity);
  }
  table.AddRow("total", kQkv, kWaiting);
  if (has_device) {
    table.AddHostRow(kScheduling);
    table.AddHostRow(kLaunching);
  }
  return table.Lines();
}

}  // namespace

std::vector<std::string> ProfileTables(std::span<const Profile> ranks, absl::string_view period) {
  std::vector<std::string> lines;
  for (const StepKind kind : kStepKinds) {
    const StepTotals& totals = ranks[0][kind];
    if (totals.num_steps == 0) continue;
    lines.push_back(absl::StrFormat(
        "profile %s: %d %s%s, %.1f tokens a step", period, totals.num_steps, NameOf(kind),
        totals.num_steps == 1 ? "" : "s",
        static_cast<double>(totals.num_rows) / static_cast<double>(totals.num_steps)));
    std::ranges::move(TableOf(ranks, kind), std::back_inserter(lines));
  }
  if (lines.empty()) lines.push_back(absl::StrCat("profile ", period, ": no steps"));
  return lines;
}

}  // namespace lockstep
