// `lockstep doctor`: starts the ranks as `serve` would, to examine their hosts rather than serve.

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <map>
#include <utility>

#include <absl/strings/str_split.h>

#include "launcher/cluster/process.h"
#include "launcher/cluster/start_command.h"
#include "launcher/doctor/findings.h"
#include "launcher/doctor/report.h"
#include "launcher/placement.h"
#include "launcher/subcommands.h"
#include "launcher/supervisor.h"
#include "worker/base/console.h"
#include "worker/base/status.h"
#include "worker/fetch_model.h"

namespace lockstep {
namespace {

// Without a model, or with one that is refused, every GPU of this host gets a rank.
Layout UnplannedLayout(const JobOptions& options) {
  if (const std::optional<int> given = GivenNumRanks(options)) return LocalLayout(*given);
  const size_t num_gpus = options.engine.device == Device::kCpu ? 0 : FindHostGpus().size();
  return LocalLayout(std::max(static_cast<int>(num_gpus), 1));
}

// Makes the checks that a launch would, but downloads no more than config.json.
absl::Status FindModel(const JobOptions& options, int num_ranks, Examination& examination) {
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   LocateModel(options.source, ModelFiles::kConfig));
  setenv("HF_HUB_OFFLINE", "1", /*overwrite=*/1);
  const bool dummy = options.engine.load_format == LoadFormat::kDummy;
  if (!LocateModel(options.source, dummy ? ModelFiles::kAllButWeights : ModelFiles::kAll).ok()) {
    examination.model_to_download = options.source.model;
    return absl::OkStatus();
  }
  examination.model_folder = absolute(folder);
  return FetchModel(options, num_ranks).status();
}

absl::StatusOr<Layout> Prepare(JobOptions options, Examination& examination) {
  ASSIGN_OR_RETURN(std::optional<Layout> layout, ClusterLayout(options));
  if (options.source.model.empty()) return layout ? *layout : UnplannedLayout(options);
  absl::Status status;
  if (!layout || layout->is_local()) {
    if (layout) options.num_ranks = layout->num_ranks();
    const absl::StatusOr<int> planned = CheckLaunch(options);
    status = planned.status();
    if (!layout) layout = planned.ok() ? LocalLayout(*planned) : UnplannedLayout(options);
  }
  status.Update(FindModel(options, layout->num_ranks(), examination));
  if (!status.ok()) examination.obstacles.emplace_back(status.message());
  return *layout;
}

// For when no job can start, since that leaves this host's own troubles unknown.
std::string OutputAlone(std::vector<std::string> words, const ClusterOptions& options) {
  const absl::StatusOr<std::string> worker = WorkerPath();
  if (!worker.ok()) return "";
  words.insert(words.begin(), *worker);
  words.emplace_back("--tensor-parallel-size=1");
  return OutputOf(std::move(words), absl::Seconds(options.launch_timeout_seconds));
}

absl::Status Examine(Ranks ranks, const JobOptions& options, Examination& examination) {
  std::map<int, RankFacts> reports;
  const auto take = [&](absl::string_view line) {
    const std::optional<RankFacts> facts = DecodeFacts(line);
    if (facts) reports[facts->rank] = *facts;
    return facts.has_value();
  };
  ranks.on_output = [&](absl::string_view line) {
    if (!take(line)) std::cerr << absl::StrCat(line, "\n");
  };
  const Outcome outcome = Supervise(ranks, options);
  if (outcome.was_told_to_end) return absl::CancelledError("interrupted");

  // Ranks end a failed all-reduce by dying, and their reports explain that better.
  const bool explained = std::ranges::any_of(
      reports, [](const auto& report) { return report.second.all_reduce.went_wrong(); });
  if (!outcome.status.ok() && !explained) {
    examination.obstacles.emplace_back(outcome.status.message());
  } else if (std::ssize(reports) < ranks.layout.num_ranks()) {
    examination.obstacles.push_back(
        absl::StrCat("only ", reports.size(), " of ", ranks.layout.num_ranks(), " ranks reported"));
  }
  if (reports.empty() && std::ranges::any_of(ranks.layout.hosts, &Layout::Host::is_local)) {
    for (const auto line : absl::StrSplit(OutputAlone(ranks.arguments, options.cluster), '\n')) {
      take(line);
    }
  }
  for (auto& [rank, facts] : reports) examination.ranks.push_back(std::move(facts));
  return absl::OkStatus();
}

}  // namespace

absl::Status Doctor(const Launch& launch, bool json) {
  const JobOptions& options = launch.options;
  Examination examination;
  Ranks ranks = {.arguments = {"--doctor=true", "--supervised=true"}};
  ASSIGN_OR_RETURN(ranks.layout, Prepare(options, examination));
  if (!examination.model_folder.empty()) ranks.arguments.push_back(examination.model_folder);
  std::ranges::copy(launch.worker_flags, std::back_inserter(ranks.arguments));
  if (options.cluster.dry_run) return PrintCommand(ranks, options);

  RETURN_IF_ERROR(Examine(std::move(ranks), options, examination));
  const std::vector<Finding> findings = Judge(examination);
  RETURN_IF_ERROR(Print((json ? JsonReport : TextReport)(examination, findings)));
  if (CountErrors(findings) == 0) return absl::OkStatus();
  return absl::FailedPreconditionError("a job would not run; the report says why");
}

}  // namespace lockstep
