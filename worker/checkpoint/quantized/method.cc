#include "worker/checkpoint/quantized/method.h"

#include <algorithm>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include "worker/base/quote.h"

namespace lockstep {
namespace {

constexpr int kMaxGroupSize = 1 << 20;

}  // namespace

std::string ReadChoice(const ConfigReader& config, absl::string_view key,
                       std::initializer_list<absl::string_view> choices) {
  const std::string first(*choices.begin());
  const std::string choice = absl::AsciiStrToLower(config.String(key).value_or(first));
  if (std::ranges::count(choices, choice) > 0) return choice;
  config.RejectChoice(key, Quoted(choice), absl::StrJoin(choices, ", "));
  return first;
}

Codes ReadBits(const ConfigReader& config, absl::string_view key,
               std::initializer_list<int> widths) {
  const double bits = config.RequiredNumber(key, 0, 64);
  if (std::ranges::count(widths, bits) == 0) {
    config.RejectChoice(key, absl::StrCat(bits), absl::StrJoin(widths, ", "));
  }
  return bits == 8 ? Codes::kInt8 : Codes::kInt4;
}

std::optional<int> ReadGroupSize(const ConfigReader& config, absl::string_view key) {
  const std::optional<int> size = config.Int(key, -1, kMaxGroupSize);
  if (size == 0) config.Reject(key, "must be positive, or -1 for whole rows");
  return size == -1 ? 0 : size;
}

void ReadBlockShape(const ConfigReader& config, absl::string_view key, Scheme& scheme) {
  const std::vector<int> shape = config.Ints(key, 1, kMaxGroupSize);
  if (shape.size() != 2) return config.Reject(key, "must be two integers, such as [128, 128]");
  scheme.block_rows = shape[0];
  scheme.quantization.group_size = shape[1];
}

}  // namespace lockstep
