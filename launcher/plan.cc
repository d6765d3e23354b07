#include <algorithm>
#include <array>
#include <iterator>
#include <vector>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "launcher/client/ledger_json.h"
#include "launcher/cluster/layout.h"
#include "launcher/placement.h"
#include "launcher/plan_target.h"
#include "launcher/subcommands.h"
#include "worker/base/console.h"
#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/base/table.h"
#include "worker/plan/gpu_cards.h"
#include "worker/plan/ledger_table.h"
#include "worker/plan/quantization_choice.h"

namespace lockstep {
namespace {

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

Json PlanJson(const Placement& placement, const Target& target, const JobOptions& options) {
  const Draft& draft = placement.draft;
  const JobPlan& job = draft.job;
  Json ranks = Json::array();
  for (size_t rank = 0; rank < job.ranks.size(); ++rank) {
    ranks.push_back({{"rank", rank}, {"device", target.DeviceName(rank)}});
    ranks.back().update(LedgerJson(job.ranks[rank].ledger));
  }
  Json shares = Json::array();
  for (const RankPlan& rank : job.ranks) {
    shares.push_back({{"num_heads", rank.shard.heads.size()},
                      {"num_kv_heads", rank.shard.kv_heads.size()},
                      {"mlp_size", rank.shard.ffn.size()},
                      {"vocab_size", rank.shard.vocab.size()}});
  }
  Json suggestions = Json::array();
  for (const Suggestion& suggestion : placement.suggestions) {
    suggestions.push_back({{"flags", suggestion.flags},
                           {"max_model_len", suggestion.max_model_len},
                           {"num_gpus_lacking", suggestion.num_gpus_lacking},
                           {"text", suggestion.text}});
  }
  return {{"model", options.source.model},
          {"quantization", DescribeFormats(job.config)},
          {"kv_cache_dtype", KvDTypeName(job.kv_format)},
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
          {"deterministic", job.deterministic},
          {"shares", shares},
          {"ranks", ranks}};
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
                   job.limits.max_model_len, " tokens",
                   job.deterministic ? ", in deterministic mode" : ""),
      ""};
  if (job.ranks.size() > 1) {
    std::ranges::move(SharesTable(job), std::back_inserter(lines));
    lines.emplace_back();
  }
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

struct Alternative {
  std::string format;
  Placement placement;
};

// The model as it is stored and, if that is in floats, in each format that it can take on load.
absl::StatusOr<std::vector<Alternative>> PlanEachFormat(JobOptions job, const Target& target) {
  job.engine.quantization = job.engine.quantize = nullptr;
  ASSIGN_OR_RETURN(Placement stored, Place(job, target.machine));
  const std::string method = stored.draft.job.config.quant_method;
  std::vector<Alternative> alternatives = {{method.empty() ? "none" : method, std::move(stored)}};
  if (!method.empty()) return alternatives;
  for (const QuantizationWord& word : OnLoadWords()) {
    job.engine.quantization = &word;
    ASSIGN_OR_RETURN(Placement placement, Place(job, target.machine));
    alternatives.push_back({word.word, std::move(placement)});
  }
  return alternatives;
}

std::string ComparisonTable(std::span<const Alternative> alternatives, const Target& target) {
  std::vector<TableRow> rows = {{"--quantization", "ranks", "weights a rank", "of floats", "fits",
                                 "context", "KV tokens", "tokens/s bound"}};
  for (const auto& [format, placement] : alternatives) {
    const JobPlan& job = placement.draft.job;
    const Ledger& ledger = std::ranges::max_element(job.ranks, {}, [](const RankPlan& rank) {
                             return rank.ledger.weights_bytes;
                           })->ledger;
    const bool fits = placement.draft.fits();
    const std::optional<double> bound = TokensPerSecondBound(job, target);
    rows.push_back(
        {format, absl::StrCat(job.ranks.size()), FormatBytes(ledger.weights_bytes),
         absl::StrFormat("%.1f%%", 100 * static_cast<double>(ledger.weights_bytes) /
                                       static_cast<double>(ledger.unquantized_weights_bytes)),
         fits ? "yes" : "no", fits ? absl::StrCat(job.limits.max_model_len) : "",
         fits ? absl::StrCat(job.kv_capacity().num_tokens) : "",
         fits && bound ? absl::StrFormat("%.1f", *bound) : ""});
  }
  return absl::StrCat("\n", absl::StrJoin(AlignTable(rows), "\n"), "\n");
}

}  // namespace

absl::Status Plan(const Launch& launch, const PlanOptions& options) {
  JobOptions job = launch.options;
  if (!job.cluster.hostfile.empty() || !job.cluster.hosts.empty()) {
    ASSIGN_OR_RETURN(const std::optional<Layout> layout, ClusterLayout(job));
    if (layout) job.num_ranks = layout->num_ranks();
  }
  ASSIGN_OR_RETURN(const Target target, ChooseTarget(options, job));
  ASSIGN_OR_RETURN(Placement placement, Place(job, target.machine));
  for (Suggestion& suggestion : placement.suggestions) Relist(target, suggestion);
  for (size_t rank = 0; rank < placement.draft.job.ranks.size(); ++rank) {
    // This host may have a card that is too old.
    const absl::Status card = FindGpuCard(target.DeviceName(rank)).status();
    if (absl::IsUnimplemented(card)) return card;
  }
  LogNotes(launch);
  std::vector<Alternative> alternatives;
  if (options.compare) {
    ASSIGN_OR_RETURN(alternatives, PlanEachFormat(job, target));
  }
  if (options.json) {
    Json json = PlanJson(placement, target, job);
    for (Alternative& alternative : alternatives) {
      for (Suggestion& suggestion : alternative.placement.suggestions) Relist(target, suggestion);
      json["formats"][alternative.format] = PlanJson(alternative.placement, target, job);
    }
    RETURN_IF_ERROR(Print(ToJsonLine(json) + '\n'));
  } else {
    RETURN_IF_ERROR(Print(PlanTable(placement, target, job) +
                          (options.compare ? ComparisonTable(alternatives, target) : "")));
  }
  const auto fits = [](const Alternative& alternative) {
    return alternative.placement.draft.fits();
  };
  if (placement.draft.fits() || std::ranges::any_of(alternatives, fits)) return absl::OkStatus();
  return Refusal(placement.draft, placement.suggestions);
}

}  // namespace lockstep
