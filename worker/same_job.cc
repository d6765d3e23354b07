#include "worker/same_job.h"

#include <algorithm>
#include <bit>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include "worker/base/json.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/base/version.h"
#include "worker/checkpoint/weight_files.h"
#include "worker/cluster/host.h"

namespace lockstep {
namespace {

struct Fact {
  std::string value;
  std::string words = value;  // For the user. Equal values may be spelled in different ways.
};
using Facts = std::map<std::string, Fact>;  // By what the user calls them.

Facts FromRankZero(World& world, const Facts& own) {
  std::string text;
  for (const auto& [name, fact] : own) {
    absl::StrAppend(&text, absl::CEscape(name), "\t", absl::CEscape(fact.value), "\t",
                    absl::CEscape(fact.words), "\n");
  }
  const std::string first = world.AllGatherText(world.rank() == 0 ? text : "")[0];
  Facts facts;
  for (const absl::string_view line : absl::StrSplit(first, '\n', absl::SkipEmpty())) {
    std::vector<std::string> fields = absl::StrSplit(line, '\t');
    for (std::string& field : fields) absl::CUnescape(std::string(field), &field);
    facts[fields[0]] = {fields[1], fields[2]};
  }
  return facts;
}

absl::Status Compare(World& world, Facts own, absl::string_view advice) {
  Facts first = FromRankZero(world, own);
  const std::string first_host = world.AllGatherText(HostName())[0];
  const Fact missing = {"", "missing"};
  for (const auto& [name, fact] : first) own.try_emplace(name, missing);
  for (const auto& [name, fact] : own) {
    const Fact& expected = first.try_emplace(name, missing).first->second;
    if (fact.value == expected.value) continue;
    // The same words can hide a difference, as when another flag has set the value.
    const auto shown = fact.words == expected.words ? &Fact::value : &Fact::words;
    return world.Agree(InvalidArgument(name, " is ", fact.*shown, ", but ", expected.*shown,
                                       " for rank 0 on ", first_host, "; ", advice));
  }
  return world.Agree(absl::OkStatus());
}

template <typename T>
std::string ValueOf(const T& value) {
  if constexpr (std::is_enum_v<T>) {
    return absl::StrCat(static_cast<int>(value));
  } else {
    return absl::StrCat(value);
  }
}

template <typename T>
std::string ValueOf(const std::optional<T>& value) {
  return value ? ValueOf(*value) : "unset";
}

std::string ValueOf(const QuantizationWord* word) { return word ? word->word : "none"; }

// To the last bit, which can decide a tie.
std::string ValueOf(const std::vector<double>& numbers) {
  std::string text;
  for (const double number : numbers) absl::StrAppend(&text, std::bit_cast<uint64_t>(number), " ");
  return text;
}

Facts OptionFacts(const Launch& launch) {
  Facts facts;
  const auto add = [&](const std::string& flag, const auto& value) {
    Fact& fact = facts[flag] = {ValueOf(value), "left out"};
    for (absl::string_view given : launch.worker_flags) {
      if (absl::ConsumePrefix(&given, flag + "=")) fact.words = Quoted(given);
    }
  };
  const EngineOptions& engine = launch.options.engine;
  add("--device", engine.device);
  add("--dtype", engine.precision);
  add("--load-format", engine.load_format);
  add("--quantization", engine.quantization);
  add("--quantize", engine.quantize);
  add("--head-quantization", engine.head_quantization);
  add("--kv-cache-dtype", engine.kv_cache_dtype);
  add("--max-model-len", engine.max_model_len);
  add("--max-num-seqs", engine.max_num_seqs);
  add("--max-num-batched-tokens", engine.max_num_batched_tokens);
  add("--max-batch-total-tokens", engine.max_kv_tokens);
  add("--gpu-memory-utilization", engine.gpu_memory_utilization.value_or(kDefaultUtilization));
  add("--memory-limit", engine.memory_limit_bytes);
  add("--kv-cache-memory-bytes", engine.kv_cache_memory_bytes);
  add("--kv-cache-policy", engine.kv_cache_policy);
  add("--swap-space", engine.swap_space_bytes);
  add("--enforce-eager", engine.enforce_eager);
  add("--profile", engine.profile);
  add("--deterministic", engine.deterministic);
  add("--speculate", engine.speculation.max_tokens);
  add("--tensor-split", engine.tensor_split);
  return facts;
}

absl::StatusOr<Facts> ConfigFacts(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(folder / "config.json"));
  Facts facts;
  for (const auto& [key, value] : config.items()) {
    if (key.starts_with('_') || key == "transformers_version") continue;  // Of whoever saved it.
    Fact& fact = facts[absl::StrCat(Quoted(key), " in config.json")] = {ToJsonLine(value)};
    if (value.is_structured()) fact.words = Quoted(fact.value);
  }
  return facts;
}

absl::StatusOr<Facts> TensorFacts(const std::filesystem::path& folder) {
  constexpr int64_t kSampleBytes = 256;
  ASSIGN_OR_RETURN(const WeightFiles files, WeightFiles::Open(folder));
  Facts facts;
  for (const auto& [name, entry] : files.entries()) {
    const StoredTensor& tensor = *entry.tensor;
    const int64_t count = std::min(tensor.num_bytes, kSampleBytes);
    uint32_t sum = 0;
    if (count > 0) {
      ASSIGN_OR_RETURN(const auto sample,
                       entry.ReadRun<uint8_t>((tensor.num_bytes - count) / 2, count));
      for (const uint8_t byte : sample) sum = sum * 16777619 + byte;
    }
    facts[absl::StrCat("the tensor ", Quoted(name))] = {
        absl::StrCat(tensor.dtype, " ", FormatShape(tensor.shape), " with checksum ",
                     absl::Hex(sum, absl::kZeroPad8))};
  }
  return facts;
}

}  // namespace

absl::Status CheckSameVersion(World& world) {
  return Compare(world,
                 {{"lockstep's version", {absl::StrCat(Release(), " at commit ", Commit())}}},
                 "install the same on every host");
}

absl::Status CheckSameOptions(World& world, const Launch& launch) {
  return Compare(world, OptionFacts(launch), "give every rank the same engine flags");
}

absl::Status CheckSameModel(World& world, const std::filesystem::path& folder, LoadFormat format) {
  const std::vector<std::string> places =
      world.AllGatherText(absl::StrCat(HostName(), ":", absolute(folder).string()));
  if (std::ranges::count(places, places[0]) == world.size()) return absl::OkStatus();

  constexpr char kAdvice[] = "give every host the same copy of the model";
  ASSIGN_OR_RETURN(Facts config, world.Agree(ConfigFacts(folder)));
  RETURN_IF_ERROR(Compare(world, std::move(config), kAdvice));
  if (format == LoadFormat::kDummy) return absl::OkStatus();
  ASSIGN_OR_RETURN(Facts tensors, world.Agree(TensorFacts(folder)));
  return Compare(world, std::move(tensors), kAdvice);
}

}  // namespace lockstep
