#include "worker/checkpoint/quantized/module_names.h"

#include <algorithm>
#include <array>
#include <utility>

#include <absl/strings/strip.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "worker/base/quote.h"

namespace lockstep {
namespace {

constexpr size_t kMaxPatterns = 8192;
constexpr size_t kMaxPatternBytes = 4096;
constexpr uint32_t kMaxStepsPerMatch = 100'000;
constexpr uint32_t kMaxHeapKib = 1024;
// A second or two. A pattern for each matrix of a 70B model takes under a tenth of it.
constexpr int64_t kMaxSteps = 100'000'000;
constexpr int kStepsToStart = 4;

int CountStep(pcre2_callout_block* /*place*/, void* steps_left) {
  return --*static_cast<int64_t*>(steps_left) < 0 ? PCRE2_ERROR_MATCHLIMIT : 0;
}

PCRE2_SPTR Units(const std::string& text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

}  // namespace

Module::Module(const Family& family, Role role, int layer)
    : role(role),
      in_a_layer(family.Find(role)->in_each_layer()),
      is_linear(!family.Find(role)->is_table()) {
  const bool is_head = role == Role::kHead;
  for (const absl::string_view prefix : is_head ? family.head_prefixes : family.prefixes) {
    if (is_head || !prefix.empty()) names.push_back(family.ModuleName(prefix, role, layer));
  }
}

Patterns::Patterns(ConfigReader config, std::string key)
    : config_(std::move(config)), key_(std::move(key)), steps_left_(kMaxSteps) {}

int Patterns::Compile(const std::string& pattern) {
  if (patterns_.size() == kMaxPatterns || pattern.size() > kMaxPatternBytes) {
    config_.Reject(key_, absl::StrCat("may hold at most ", kMaxPatterns, " patterns of at most ",
                                      kMaxPatternBytes, " bytes"));
    return 0;
  }
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(Units(pattern), pattern.size(),
                                   PCRE2_ANCHORED | PCRE2_AUTO_CALLOUT, &error, &offset, nullptr);
  if (code == nullptr) return error;
  patterns_.push_back({pattern, {code, pcre2_code_free}});
  return 0;
}

void Patterns::Add(const std::string& pattern) {
  const int error = Compile(pattern);
  if (error == 0) return;
  std::array<char, 256> reason{};
  pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(reason.data()), reason.size());
  config_.Reject(key_, absl::StrCat("has the bad pattern ", Quoted(pattern), ": ", reason.data()));
}

void Patterns::AddIfValid(const std::string& pattern) { Compile(pattern); }

std::optional<int> Patterns::Find(const Module& module) const {
  if (patterns_.empty() || !config_.status().ok()) return std::nullopt;
  const std::shared_ptr<pcre2_match_data> data(pcre2_match_data_create(1, nullptr),
                                               pcre2_match_data_free);
  const std::shared_ptr<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                                    pcre2_match_context_free);
  pcre2_set_match_limit(limits.get(), kMaxStepsPerMatch);
  pcre2_set_heap_limit(limits.get(), kMaxHeapKib);
  pcre2_set_callout(limits.get(), CountStep, &steps_left_);
  for (size_t index = 0; index < patterns_.size(); ++index) {
    for (const std::string& name : module.names) {
      steps_left_ -= kStepsToStart;
      const int result = pcre2_match(patterns_[index].code.get(), Units(name), name.size(), 0, 0,
                                     data.get(), limits.get());
      if (result >= 0) return index;
      if (result == PCRE2_ERROR_NOMATCH && steps_left_ >= 0) continue;
      config_.Reject(key_,
                     absl::StrCat("takes too long to match, at the pattern ",
                                  Quoted(patterns_[index].text), "; use fewer or simpler ones"));
      return std::nullopt;
    }
  }
  return std::nullopt;
}

SkipList::SkipList(const ConfigReader& config, const std::string& key) : patterns_(config, key) {
  for (const std::string& entry : config.Strings(key)) {
    parts_.emplace(absl::StripSuffix(entry, "."));
    // Some tools take every entry literally, so one that is no pattern is no mistake.
    if (entry.find_first_of("\\^$*+?[(|{") != std::string::npos) {
      patterns_.AddIfValid(absl::StrCat("(?:", entry, R"()(?:(?<=\.)|(?=\.|$)))"));
    }
  }
}

bool SkipList::Contains(const Module& module) const {
  return std::ranges::any_of(module.names, [&](auto& name) { return ContainsPartOf(name); }) ||
         patterns_.Find(module);
}

bool SkipList::ContainsPartOf(absl::string_view name) const {
  for (size_t begin = 0; begin < name.size(); ++begin) {
    const absl::string_view rest = name.substr(begin);
    if (parts_.contains(rest)) return true;
    if (begin > 0 && name[begin - 1] != '.') continue;
    for (size_t dot = rest.find('.'); dot != rest.npos; dot = rest.find('.', dot + 1)) {
      if (parts_.contains(rest.substr(0, dot))) return true;
    }
  }
  return false;
}

}  // namespace lockstep
