#include <algorithm>
#include <array>
#include <iterator>
#include <limits>
#include <vector>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "launcher/client/formats.h"
#include "launcher/placement.h"
#include "launcher/subcommands.h"
#include "worker/base/quote.h"
#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/plan/gpu_cards.h"
#include "worker/plan/ledger_table.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxGpuBytes = int64_t{1} << 50;

// What a plan is for: the GPUs that the flags describe, or else this host.
struct Target {
  Machine machine;
  std::vector<HostGpu> gpus;
  std::string flag;                // That described them, if one did.
  std::vector<std::string> items;  // Its list, by GPU.

  std::string DeviceName(size_t rank) const {
    return gpus.empty() ? "cpu" : gpus[machine.has_any_number ? 0 : rank].name;
  }
};

absl::StatusOr<HostGpu> GpuByName(absl::string_view name) {
  ASSIGN_OR_RETURN(const GpuCard card, FindGpuCard(name));
  return HostGpu{std::string(card.name), card.memory_mib << 20};
}

absl::StatusOr<HostGpu> GpuBySize(absl::string_view text) {
  const std::optional<int64_t> bytes = ParseSize(text);
  if (!bytes || *bytes < 1024 || *bytes > kMaxGpuBytes) {
    return InvalidArgument(Quoted(text), " is not a GPU's size; write it like 24GiB or 40GB");
  }
  return HostGpu{absl::StrCat("GPU of ", FormatBytes(*bytes)), *bytes};
}

absl::StatusOr<Target> HostTarget(Device device) {
  Target target;
  if (device != Device::kCpu) target.gpus = FindHostGpus();
  if (device == Device::kCuda && target.gpus.empty()) {
    return InvalidArgument(
        "--device cuda finds no GPU that it can use here; describe one with --gpu or --gpu-memory");
  }
  target.machine = HostMachine(target.gpus);
  return target;
}

// A list of GPUs also sets the number of ranks in `job`.
absl::StatusOr<Target> ChooseTarget(const PlanOptions& options, JobOptions& job) {
  const bool by_name = options.gpu_names.has_value();
  const std::optional<std::string>& list = by_name ? options.gpu_names : options.gpu_sizes;
  if (!list) return HostTarget(job.engine.device);
  const char* flag = by_name ? "--gpu" : "--gpu-memory";
  if (by_name && options.gpu_sizes) {
    return InvalidArgument("--gpu and --gpu-memory both describe the GPUs; give only one");
  }
  if (job.engine.device == Device::kCpu) {
    return InvalidArgument(flag, " describes GPUs, and --device cpu uses none; give only one");
  }

  Target target = {.flag = flag, .items = absl::StrSplit(*list, ',')};
  for (std::string& item : target.items) {
    const absl::StatusOr<HostGpu> gpu = by_name ? GpuByName(item) : GpuBySize(item);
    if (!gpu.ok()) return WithContext(flag, gpu.status());
    target.gpus.push_back(*gpu);
    target.machine.gpus.push_back({gpu->total_bytes});
    std::erase(item, ' ');  // So that a suggestion can be pasted into a shell.
  }
  const int num_gpus = static_cast<int>(target.gpus.size());
  target.machine.has_any_number = num_gpus == 1;
  if (num_gpus == 1) return target;
  if (job.num_ranks.value_or(num_gpus) != num_gpus) {
    return InvalidArgument("-np is ", *job.num_ranks, ", but ", flag, " lists ", num_gpus,
                           " GPUs, one for each rank; leave out -np, or name a single kind of GPU");
  }
  job.num_ranks = num_gpus;
  return target;
}

// To decode a token, every rank reads its weights once, and the slowest sets the pace.
std::optional<double> TokensPerSecondBound(const JobPlan& job, const Target& target) {
  double bound = std::numeric_limits<double>::infinity();
  for (int rank = 0; rank < std::ssize(job.ranks); ++rank) {
    const absl::StatusOr<GpuCard> card = FindGpuCard(target.DeviceName(rank));
    if (!card.ok()) return std::nullopt;
    bound = std::min(bound, 1e9 * card->gigabytes_per_second /
                                static_cast<double>(BytesReadPerToken(job, rank)));
  }
  return bound;
}

// Where the plan is less than its user may think.
std::vector<std::string> Notes(const Draft& draft, const Target& target,
                               const EngineOptions& options) {
  const JobPlan& job = draft.job;
  std::vector<std::string> notes;
  if (draft.fits() && !options.max_model_len &&
      job.limits.max_model_len < job.config.max_positions) {
    notes.push_back(absl::StrCat("the context is ", job.limits.max_model_len,
                                 " tokens, the longest that fits in memory; the model allows ",
                                 job.config.max_positions));
  }
  const std::vector<RankResources> resources = target.machine.Divide(std::ssize(job.ranks), {});
  for (size_t rank = 0; rank < job.ranks.size(); ++rank) {
    const int64_t budget_bytes = job.ranks[rank].ledger.budget_bytes;
    const int64_t memory_bytes = resources[rank].memory_bytes;
    if (budget_bytes == WantedBudget(options, memory_bytes)) continue;
    notes.push_back(absl::StrCat(
        "rank ", rank, "'s budget is cut to ", FormatBytes(budget_bytes),
        budget_bytes == memory_bytes ? ", all that it has" : ", to leave room for --swap-space"));
  }
  return notes;
}

// A list of GPUs sets the number of ranks, so another number takes another list.
void Relist(const Target& target, Suggestion& suggestion) {
  std::vector<std::string> items = target.items;
  if (items.size() < 2 || std::ssize(items) == suggestion.num_ranks) return;
  const auto smallest = std::ranges::min_element(target.gpus, {}, &HostGpu::total_bytes);
  items.resize(suggestion.num_ranks, target.items[smallest - target.gpus.begin()]);
  const std::string list = absl::StrJoin(items, ",");
  suggestion.flags.insert(suggestion.flags.begin(), {target.flag, list});
  suggestion.text = absl::StrCat(target.flag, " ", list, " ", suggestion.text);
}

Json ShortfallJson(const Draft& draft) {
  if (!draft.shortfall) return nullptr;
  constexpr std::array kLimits = {"host_memory", "budget", "kv_cache_memory", "free_memory"};
  const Shortfall& shortfall = *draft.shortfall;
  return {{"bytes", shortfall.missing_bytes()},
          {"rank", shortfall.rank},
          {"limit", kLimits.at(static_cast<size_t>(shortfall.limit))},
          {"text", DescribeShortfall(draft)}};
}

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

std::string PlanJson(const Placement& placement, const Target& target, const JobOptions& options) {
  const Draft& draft = placement.draft;
  const JobPlan& job = draft.job;
  Json ranks = Json::array();
  for (size_t rank = 0; rank < job.ranks.size(); ++rank) {
    ranks.push_back({{"rank", rank}, {"device", target.DeviceName(rank)}});
    ranks.back().update(LedgerJson(job.ranks[rank].ledger));
  }
  Json suggestions = Json::array();
  for (const Suggestion& suggestion : placement.suggestions) {
    suggestions.push_back({{"flags", suggestion.flags},
                           {"max_model_len", suggestion.max_model_len},
                           {"num_gpus_lacking", suggestion.num_gpus_lacking},
                           {"text", suggestion.text}});
  }
  return ToJsonLine({{"model", options.source.model},
                     {"fits", draft.fits()},
                     {"max_model_len", job.limits.max_model_len},
                     {"num_kv_pages", job.pool.ceiling_pages},
                     {"kv_capacity", draft.fits() ? CapacityJson(job.kv_capacity()) : Json()},
                     {"caps", draft.fits() ? CapsJson(job.caps) : Json()},
                     {"limiting_rank", OrNull(job.limiting_rank)},
                     {"tokens_per_second_bound",
                      draft.fits() ? OrNull(TokensPerSecondBound(job, target)) : Json()},
                     {"shortfall", ShortfallJson(draft)},
                     {"suggestions", suggestions},
                     {"notes", Notes(draft, target, options.engine)},
                     {"ranks", ranks}}) +
         '\n';
}

// "2 x A100-40GB", or "H100, L4"
std::string DescribeDevices(const Target& target, size_t num_ranks) {
  if (target.gpus.empty()) return absl::StrCat(num_ranks, " CPU rank", num_ranks > 1 ? "s" : "");
  std::vector<std::string> names;
  for (size_t rank = 0; rank < num_ranks; ++rank) names.push_back(target.DeviceName(rank));
  const bool alike = std::ranges::count(names, names[0]) == std::ssize(names);
  return alike ? absl::StrCat(num_ranks, " x ", names[0]) : absl::StrJoin(names, ", ");
}

std::string PlanTable(const Placement& placement, const Target& target, const JobOptions& options) {
  const Draft& draft = placement.draft;
  const JobPlan& job = draft.job;
  std::vector<std::string> lines = {
      absl::StrCat(options.source.model, " on ", DescribeDevices(target, job.ranks.size()),
                   draft.fits() ? " fits" : " does not fit", " with a context of ",
                   job.limits.max_model_len, " tokens"),
      ""};
  std::ranges::move(LedgerLines(job, {}), std::back_inserter(lines));
  if (!draft.fits()) {
    lines.back() = "";  // It has no capacity.
    lines.push_back(absl::StrCat("Rank ", draft.shortfall->rank, " is short by ",
                                 FormatBytes(draft.shortfall->missing_bytes()), ".",
                                 placement.suggestions.empty() ? "" : " Each of these fits:"));
    for (const Suggestion& suggestion : placement.suggestions) {
      lines.push_back("  " + suggestion.text);
    }
  } else if (const std::optional<double> bound = TokensPerSecondBound(job, target)) {
    lines.push_back(absl::StrFormat(
        "Bandwidth bound: at most %.1f tokens/s for one stream; an upper bound, not a measurement",
        *bound));
  }
  for (const std::string& note : Notes(draft, target, options.engine))
    lines.push_back("Note: " + note);
  return absl::StrJoin(lines, "\n") + "\n";
}

}  // namespace

absl::Status Plan(JobOptions job, const PlanOptions& options) {
  ASSIGN_OR_RETURN(const Target target, ChooseTarget(options, job));
  ASSIGN_OR_RETURN(Placement placement, Place(job, target.machine));
  for (Suggestion& suggestion : placement.suggestions) Relist(target, suggestion);
  for (size_t rank = 0; rank < placement.draft.job.ranks.size(); ++rank) {
    // This host may have a card that is too old.
    const absl::Status card = FindGpuCard(target.DeviceName(rank)).status();
    if (absl::IsUnimplemented(card)) return card;
  }
  RETURN_IF_ERROR(
      Print(options.json ? PlanJson(placement, target, job) : PlanTable(placement, target, job)));
  return placement.draft.fits() ? absl::OkStatus()
                                : Refusal(placement.draft, placement.suggestions);
}

}  // namespace lockstep
