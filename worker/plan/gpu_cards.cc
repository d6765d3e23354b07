#include "worker/plan/gpu_cards.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "worker/base/quote.h"

namespace lockstep {
namespace {

struct Entry {
  GpuCard card;
  absl::string_view other_names;  // Between commas.
};

// Drivers differ by some 100 MiB in what they keep for themselves. These totals are from the low
// end of what users have published, with ECC as the card is sold.
constexpr auto kCards = std::to_array<Entry>({
    {{"A100-40GB", 40320, 1555}, "A100-SXM4-40GB,A100-PCIe-40GB"},
    {{"A100-80GB", 80994, 2039}, "A100-SXM4-80GB"},
    {{"A100-80GB-PCIe", 80994, 1935}, "A100-PCIe-80GB"},
    {{"H100", 80994, 3350}, "H100-80GB,H100-SXM,H100-SXM5,H100-80GB-HBM3"},
    {{"H100-PCIe", 80994, 2000}, "H100-80GB-PCIe"},
    {{"H100-NVL", 95232, 3900}, "H100-94GB"},
    {{"H200", 143072, 4800}, "H200-141GB,H200-SXM,H200-NVL"},
    {{"H20", 97280, 4000}},
    {{"B200", 182630, 8000}, "B200-180GB"},
    {{"L4", 22478, 300}},
    {{"L40", 45376, 864}},
    {{"L40S", 45376, 864}},
    {{"A10", 22502, 600}},
    {{"A10G", 22502, 600}},
    {{"A40", 45402, 696}},
    {{"RTX-A5000", 24114, 768}},
    {{"RTX-A6000", 48536, 768}},
    {{"RTX-6000-Ada", 48506, 960}, "RTX-6000-Ada-Generation"},
    {{"RTX-3090", 24124, 936}},
    {{"RTX-4090", 24080, 1008}},
    {{"RTX-5090", 32088, 1792}},
});

// How the names of older cards begin, and their architectures.
constexpr auto kOldCards = std::to_array<std::pair<absl::string_view, int>>({{"K80", 37},
                                                                             {"P100", 60},
                                                                             {"P40", 61},
                                                                             {"GTX10", 61},
                                                                             {"V100", 70},
                                                                             {"T4", 75},
                                                                             {"2060", 75},
                                                                             {"2070", 75},
                                                                             {"2080", 75}});

std::string Key(absl::string_view name) {
  std::string key = absl::AsciiStrToUpper(name);
  std::erase_if(key, [](char c) { return c == ' ' || c == '-' || c == '_'; });
  return absl::StrReplaceAll(key, {{"NVIDIA", ""}, {"GEFORCE", ""}, {"TESLA", ""}, {"RTX", ""}});
}

}  // namespace

absl::StatusOr<GpuCard> FindGpuCard(absl::string_view name) {
  const std::string key = Key(name);
  std::vector<absl::string_view> known;
  for (const auto& [card, other_names] : kCards) {
    std::vector<absl::string_view> names = absl::StrSplit(other_names, ',', absl::SkipEmpty());
    names.push_back(card.name);
    if (std::ranges::count(names, key, Key) > 0) return card;
    known.push_back(card.name);
  }
  for (const auto& [prefix, architecture] : kOldCards) {
    if (key.starts_with(std::string(prefix))) {
      return absl::UnimplementedError(absl::StrCat(Quoted(name), " is sm_", architecture,
                                                   "; lockstep needs sm_80 (an A100) or newer"));
    }
  }
  return absl::NotFoundError(absl::StrCat("no GPU is known as ", Quoted(name),
                                          "; give its size with --gpu-memory, or name one of ",
                                          absl::StrJoin(known, ", ")));
}

}  // namespace lockstep
