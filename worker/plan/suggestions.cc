#include "worker/plan/suggestions.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "worker/base/sizes.h"
#include "worker/plan/bisect.h"
#include "worker/plan/quantization_choice.h"

namespace lockstep {
namespace {

constexpr int64_t kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;
constexpr int kFewestBatchedTokens = 32;

// A larger budget is not suggested: the driver, or the rest of a host, needs room too.
int MostPercent(Device device) { return device == Device::kCuda ? 97 : 92; }

std::string ExactSize(int64_t bytes) {
  if (bytes == 0) return "0";
  return bytes % kMiB == 0 ? absl::StrCat(bytes / kMiB, "MiB") : absl::StrCat(bytes / kKiB, "KiB");
}

// A flag that can be turned away from the user's setting, each notch making a fit likelier.
struct Knob {
  const char* flag;
  int64_t num_notches;
  // Sets it to a notch from 1 to num_notches, and returns that value as a user would type it.
  std::function<std::string(EngineOptions&, int64_t notch)> turn;
};

Knob Halving(const char* flag, int EngineOptions::* count, int from, int least) {
  return {flag, std::bit_width(static_cast<unsigned>(from / least)) - int64_t{1},
          [=](EngineOptions& options, int64_t notch) {
            return absl::StrCat(options.*count = from >> notch);
          }};
}

Knob ContextKnob(const JobPlan& job) {
  const int from = job.limits.max_model_len;
  return {"--max-model-len", from - ShortestContext(job.config),
          [=](EngineOptions& options, int64_t notch) {
            return absl::StrCat(options.max_model_len.emplace(from - notch));
          }};
}

// In the terms that the user chose, since the two flags exclude each other.
Knob BudgetKnob(const EngineOptions& given, Device device, int64_t memory_bytes) {
  if (given.memory_limit_bytes) {
    const int64_t from = *given.memory_limit_bytes / kMiB;
    return {"--memory-limit", memory_bytes / kMiB * MostPercent(device) / 100 - from,
            [=](EngineOptions& options, int64_t notch) {
              return ExactSize(options.memory_limit_bytes.emplace((from + notch) * kMiB));
            }};
  }
  const int64_t from =
      std::lround(100 * given.gpu_memory_utilization.value_or(kDefaultUtilization));
  return {"--gpu-memory-utilization", MostPercent(device) - from,
          [=](EngineOptions& options, int64_t notch) {
            const double share = static_cast<double>(from + notch) / 100;
            return absl::StrCat(options.gpu_memory_utilization.emplace(share));
          }};
}

// Down to the size of one sequence, or up to that at once. It is turned after the context.
Knob KvSizeKnob(const EngineOptions& given, const JobPlan& job) {
  const int64_t from_bytes = given.kv_cache_memory_bytes.value_or(0);
  const int64_t unit = from_bytes < 64 * kMiB ? kKiB : kMiB;
  const int64_t from = CeilDiv(from_bytes, unit);
  return {"--kv-cache-memory-bytes", from, [=, &job](EngineOptions& options, int64_t notch) {
            const int context = options.max_model_len.value_or(job.limits.max_model_len);
            const int64_t least = CeilDiv(job.kv.PagesFor(context) * job.WidestPageBytes(), unit);
            return ExactSize(
                options.kv_cache_memory_bytes.emplace(std::max(from - notch, least) * unit));
          }};
}

// It goes straight to half of the host or less, since all of it would fit only on paper.
Knob SwapKnob(const EngineOptions& given, std::optional<int64_t> host_bytes) {
  int64_t from = CeilDiv(given.swap_space_bytes, kMiB);
  if (host_bytes) from = std::min(from, *host_bytes / 2 / kMiB + 1);
  return {"--swap-space", from, [=](EngineOptions& options, int64_t notch) {
            return ExactSize(options.swap_space_bytes = (from - notch) * kMiB);
          }};
}

// To the most faithful format of each width that is narrower than the present one.
Knob QuantizationKnob(const ModelConfig& config, const EngineOptions& given) {
  const QuantizationWord* now = given.quantization ? given.quantization : given.quantize;
  std::vector<const QuantizationWord*> words;
  int bits = now ? Quantization{now->codes}.bits() : 16;
  for (const QuantizationWord& word : OnLoadWords()) {
    if (!config.quant_method.empty() || Quantization{word.codes}.bits() >= bits) continue;
    bits = Quantization{word.codes}.bits();
    words.push_back(&word);
  }
  // The two flags exclude each other, and --quantize's one word for 4 bits that does as well is
  // NF4.
  if (given.quantize && !words.empty()) {
    words.assign(1, &*std::ranges::find(QuantizeWords(), Codes::kNf4, &QuantizationWord::codes));
  }
  return {given.quantize ? "--quantize" : "--quantization", std::ssize(words),
          [=](EngineOptions& options, int64_t notch) {
            (options.quantize ? options.quantize : options.quantization) = words[notch - 1];
            return std::string(words[notch - 1]->word);
          }};
}

// From the user's shares to ours, or from ours to even ones, which a GPU's neighbour may leave room
// for.
Knob SplitKnob(const EngineOptions& given, const JobPlan& job) {
  const bool is_given = !given.tensor_split.empty();
  return {"--tensor-split", is_given || !IsCutEvenly(job) ? 1 : 0,
          [is_given, num_ranks = job.ranks.size()](EngineOptions& options, int64_t /*notch*/) {
            options.tensor_split.assign(is_given ? 0 : num_ranks, 1);
            return is_given ? "auto" : absl::StrJoin(options.tensor_split, ",");
          }};
}

template <typename Field, typename Value>
Knob Switch(const char* flag, const char* word, bool applies, Field field, Value value) {
  return {flag, applies ? 1 : 0, [=](EngineOptions& options, int64_t /*notch*/) {
            options.*field = value;
            return std::string(word);
          }};
}

class Adviser {
 public:
  Adviser(const ModelConfig& config, const Draft& draft, const EngineOptions& options,
          const Machine& machine)
      : config_(config), job_(draft.job), options_(options), machine_(machine) {
    const std::vector<RankResources> resources = machine.Divide(num_ranks(), options.threads);
    const int64_t memory_bytes =
        std::ranges::min(resources, {}, &RankResources::memory_bytes).memory_bytes;
    // In the order in which a combination tries to do without them.
    knobs_ = {ContextKnob(job_),
              QuantizationKnob(config, options),
              Switch("--kv-cache-dtype", "int8", !job_.kv_format.is_quantized(),
                     &EngineOptions::kv_cache_dtype, KvDType::kInt8),
              SplitKnob(options, job_),
              Switch("--dtype", "bfloat16",
                     job_.weight_dtype == DType::kFloat32 || job_.precision == Precision::kFloat32,
                     &EngineOptions::precision, Precision::kBFloat16),
              Switch("--kv-cache-policy", "elastic",
                     options.kv_cache_policy == KvPolicy::kFixed && !options.kv_cache_memory_bytes,
                     &EngineOptions::kv_cache_policy, KvPolicy::kElastic),
              BudgetKnob(options, job_.device, memory_bytes),
              Halving("--max-num-seqs", &EngineOptions::max_num_seqs, job_.limits.max_num_seqs, 1),
              Halving("--max-num-batched-tokens", &EngineOptions::max_num_batched_tokens,
                      job_.limits.max_num_tokens, kFewestBatchedTokens),
              KvSizeKnob(options, job_),
              SwapKnob(options, resources[0].host_bytes)};
    for (Knob& knob : knobs_) knob.num_notches = std::max<int64_t>(knob.num_notches, 0);
  }

  std::vector<Suggestion> Advise() const {
    std::vector<Suggestion> found;
    const auto add = [&](std::optional<Suggestion> suggestion) {
      if (suggestion && std::ranges::count(found, suggestion->text, &Suggestion::text) == 0) {
        found.push_back(*std::move(suggestion));
      }
    };
    add(TurnAlone(kContext, kAnyContext));
    add(FewestRanks(kAnyContext));
    add(FewestRanks(expected_context()));
    for (size_t knob = kContext + 1; knob < knobs_.size(); ++knob) {
      std::optional<Suggestion> suggestion = TurnAlone(knob, expected_context());
      add(suggestion ? std::move(suggestion) : TurnAlone(knob, kAnyContext));
    }
    // A combination is still worth having if it spares the user new GPUs, or other answers.
    const auto is_painless = [&](const Suggestion& suggestion) {
      const std::string& flag = suggestion.flags[0];
      return suggestion.num_gpus_lacking == 0 && flag != knobs_[kQuantization].flag &&
             flag != knobs_[kKvDType].flag;
    };
    if (std::ranges::any_of(found, is_painless)) return found;

    std::optional<Suggestion> combination = Combine(num_ranks());
    for (int ranks = 1; !combination && ranks <= MostRanks(job_.config); ++ranks) {
      if (found.empty() || machine_.GpusLacking(ranks) == 0) combination = Combine(ranks);
    }
    add(std::move(combination));
    return found;
  }

 private:
  static constexpr size_t kContext = 0;  // Among the knobs.
  static constexpr size_t kQuantization = 1;
  static constexpr size_t kKvDType = 2;
  static constexpr size_t kSplit = 3;
  static constexpr int kAnyContext = 0;

  struct Setting {
    int num_ranks;
    std::vector<int64_t> notches;  // By knob; 0 is as the user had it.
  };

  int num_ranks() const { return static_cast<int>(job_.ranks.size()); }
  int expected_context() const { return ExpectedContext(job_.config, options_); }
  Setting Untouched(int ranks) const { return {ranks, std::vector<int64_t>(knobs_.size())}; }

  // The proof: the plan made anew, if it fits with a context of at least `least_context`.
  std::optional<Suggestion> Try(Setting setting, int least_context) const {
    EngineOptions options = options_;
    std::vector<std::string> flags;
    if (setting.num_ranks != num_ranks()) {
      flags = {"-np", absl::StrCat(setting.num_ranks)};
      setting.notches[kSplit] = options.tensor_split.empty() ? 0 : 1;  // It has the wrong count.
    }
    for (size_t knob = 0; knob < knobs_.size(); ++knob) {
      if (setting.notches[knob] == 0) continue;
      flags.emplace_back(knobs_[knob].flag);
      flags.push_back(knobs_[knob].turn(options, setting.notches[knob]));
    }
    const absl::StatusOr<Draft> draft =
        DraftJob(config_, options, machine_.Divide(setting.num_ranks, options.threads));
    if (flags.empty() || !draft.ok() || !draft->fits()) return std::nullopt;
    const int context = draft->job.limits.max_model_len;
    if (context < least_context) return std::nullopt;

    const int lacking = machine_.GpusLacking(setting.num_ranks);
    std::string text = absl::StrJoin(flags, " ");
    if (lacking > 0)
      absl::StrAppend(&text, " (with ", lacking, " more GPU", lacking > 1 ? "s)" : ")");
    if (!options.max_model_len && context < job_.config.max_positions) {
      absl::StrAppend(&text, " (for a context of ", context, " tokens)");
    }
    return Suggestion{std::move(flags), setting.num_ranks, context, lacking, std::move(text)};
  }

  // Turns `knob` back as far as it goes. `setting` fits before and after.
  void Relax(Setting& setting, size_t knob, int least_context) const {
    int64_t& notch = setting.notches[knob];
    const int64_t from = notch;
    const int64_t spare = LastWhere(int64_t{0}, from, [&](int64_t back) {
      notch = from - back;
      return Try(setting, least_context).has_value();
    });
    notch = from - spare;
  }

  std::optional<Suggestion> TurnAlone(size_t knob, int least_context) const {
    Setting setting = Untouched(num_ranks());
    setting.notches[knob] = knobs_[knob].num_notches;
    if (!Try(setting, least_context)) return std::nullopt;
    Relax(setting, knob, least_context);
    return Try(setting, least_context);
  }

  // Not a bisection: shards are uneven, and on a CPU each rank leaves less for the others.
  std::optional<Suggestion> FewestRanks(int least_context) const {
    for (int ranks = 1; ranks <= MostRanks(job_.config); ++ranks) {
      if (auto suggestion = Try(Untouched(ranks), least_context)) return suggestion;
    }
    return std::nullopt;
  }

  // Turns every knob to its end, and then each one back. The context takes two turns: what a user
  // would expect without the flag comes before the other knobs, and the rest after them.
  std::optional<Suggestion> Combine(int ranks) const {
    Setting setting = {ranks};
    for (const Knob& knob : knobs_) setting.notches.push_back(knob.num_notches);
    if (options_.tensor_split.empty()) setting.notches[kSplit] = 0;  // Even shares mostly fit less.
    if (!Try(setting, kAnyContext)) return std::nullopt;
    Relax(setting, kContext, kAnyContext);
    const int context =
        std::min(Try(setting, kAnyContext)->max_model_len, ExpectedContext(job_.config, {}));
    setting.notches[kContext] = std::max(job_.limits.max_model_len - context, 0);
    for (size_t knob = kContext + 1; knob < knobs_.size(); ++knob) Relax(setting, knob, context);
    Relax(setting, kContext, context);
    return Try(setting, kAnyContext);
  }

  const ModelConfig& config_;
  const JobPlan& job_;
  const EngineOptions& options_;
  const Machine& machine_;
  std::vector<Knob> knobs_;
};

std::string DescribeNeeds(const Ledger& ledger, int64_t needed_bytes) {
  return absl::StrCat(FormatBytes(ledger.weights_bytes), " for weights, ",
                      FormatBytes(ledger.workspace_bytes), " of workspace, ",
                      FormatBytes(ledger.overhead_bytes), " of overhead and ",
                      FormatBytes(needed_bytes - ledger.fixed_bytes()), " for KV");
}

}  // namespace

std::vector<Suggestion> Suggest(const ModelConfig& config, const Draft& draft,
                                const EngineOptions& options, const Machine& machine) {
  return Adviser(config, draft, options, machine).Advise();
}

std::string DescribeShortfall(const Draft& draft) {
  using enum Shortfall::Limit;
  const Shortfall& shortfall = draft.shortfall.value();
  const Ledger& ledger = draft.job.ranks[shortfall.rank].ledger;
  const std::string needed = FormatBytes(shortfall.needed_bytes);
  const std::string available = FormatBytes(shortfall.available_bytes);
  const std::string context =
      absl::StrCat("a context of ", draft.job.limits.max_model_len, " tokens");
  const bool shortest = draft.job.limits.max_model_len <= ShortestContext(draft.job.config);
  const std::string opening = absl::StrCat(
      shortfall.limit == kHostMemory ? "--swap-space" : "the model", " does not fit, by ",
      FormatBytes(shortfall.missing_bytes()), ": rank ", shortfall.rank);
  switch (shortfall.limit) {
    case kHostMemory:
      return absl::StrCat(opening, " has ", available, " of its host's memory, and would swap to ",
                          needed);
    case kBudget:
      return absl::StrCat(opening, " has a budget of ", available,
                          shortest ? ", and even with " : ", and with ", context, " needs ",
                          DescribeNeeds(ledger, shortfall.needed_bytes));
    case kKvCacheSize:
      return absl::StrCat(opening, " needs ", needed, " of KV for ", context,
                          ", but --kv-cache-memory-bytes is ", available);
    case kFreeMemory:
      break;
  }
  return absl::StrCat(opening, " has ", available, " free on its GPU, and needs ",
                      DescribeNeeds(ledger, shortfall.needed_bytes));
}

absl::Status Refusal(const Draft& draft, std::span<const Suggestion> suggestions) {
  std::vector<std::string> ways;
  if (draft.shortfall.value().limit == Shortfall::Limit::kFreeMemory) {
    ways.emplace_back("stop what else uses the GPU");
  }
  for (const Suggestion& suggestion : suggestions) ways.push_back("use " + suggestion.text);
  if (ways.empty()) ways.emplace_back("it takes a machine with more memory");
  return absl::OutOfRangeError(
      absl::StrCat(DescribeShortfall(draft), "; ", absl::StrJoin(ways, ", or ")));
}

}  // namespace lockstep
