#include "worker/text/normalizer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <tuple>

#include <glog/logging.h>
#include <utf8proc.h>

#include "worker/base/utf8.h"
#include "worker/text/byte_block.h"

namespace lockstep {
namespace {

constexpr auto kNfcOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

int CombiningClass(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// A stable sort by combining class. (Clang 19 warns inside libstdc++ 12's std::stable_sort.)
void OrderMarks(std::span<int32_t> marks, std::pmr::memory_resource* memory) {
  std::pmr::vector<std::tuple<int, size_t, int32_t>> keyed(memory);
  keyed.reserve(marks.size());
  for (const int32_t mark : marks) keyed.emplace_back(CombiningClass(mark), keyed.size(), mark);
  std::ranges::sort(keyed);
  for (size_t i = 0; i < marks.size(); ++i) marks[i] = std::get<2>(keyed[i]);
}

// Orders and composes decomposed `codes`, and moves them to `out`.
void Compose(std::pmr::vector<int32_t>& codes, std::pmr::string& out) {
  for (auto marks = codes.begin(); marks != codes.end();) {
    marks = std::find_if(marks, codes.end(), CombiningClass);
    const auto end = std::find_if_not(marks, codes.end(), CombiningClass);
    if (end - marks > 1) OrderMarks({marks, end}, codes.get_allocator().resource());
    marks = end;
  }
  codes.push_back(0);  // Room for the terminator, as the text is re-encoded in place.
  const auto size = utf8proc_reencode(codes.data(), std::ssize(codes) - 1, kNfcOptions);
  out.append(reinterpret_cast<const char*>(codes.data()), size);
  codes.clear();
}

// utf8proc_NFC would do all this, but it orders combining marks by swapping neighbours, which is
// quadratic in a run of them.
void AppendNfc(absl::string_view text, std::pmr::vector<int32_t>& codes, std::pmr::string& out) {
  while (!text.empty()) {
    const auto code = static_cast<int32_t>(PopFirstChar(text));
    if (code == 0x11A7) Compose(codes, out);  // utf8proc 2.8 loses this vowel after a syllable.
    std::array<int32_t, 4> parts;
    const auto size =
        utf8proc_decompose_char(code, parts.data(), parts.size(), kNfcOptions, nullptr);
    CHECK(size > 0 && size <= std::ssize(parts));
    for (int i = 0; i < size; ++i) codes.push_back(parts[i]);
  }
  Compose(codes, out);
}

// By code point, below 2^16: whether the character is in NFC, and never joins or moves past what
// precedes it. It may still take the marks that follow.
std::vector<uint8_t> ListSettledChars() {
  std::vector<uint8_t> is_settled(0x10000, true);
  for (int32_t code = 0x80; code <= 0xFFFF; ++code) {
    std::array<int32_t, 4> parts;
    const auto size =
        utf8proc_decompose_char(code, parts.data(), parts.size(), kNfcOptions, nullptr);
    for (int i = 1; i < size; ++i) {
      if (parts[i] <= 0xFFFF) is_settled[parts[i]] = false;
    }
    const bool comes_back =
        utf8proc_normalize_utf32(parts.data(), size, kNfcOptions) == 1 && parts[0] == code;
    if (!comes_back || CombiningClass(code) != 0) is_settled[code] = false;
  }
  return is_settled;
}

bool StartsSettled(absl::string_view text) {
  static const std::vector<uint8_t>& is_settled = *new std::vector(ListSettledChars());
  const char32_t code = PopFirstChar(text);
  return code <= 0xFFFF && is_settled[code];
}

// The size of the longest prefix of settled characters.
size_t SettledSize(absl::string_view text) {
  for (size_t start = 0; start < text.size(); start += ByteBlock::kSize) {
    // The first combining mark is U+0300.
    uint64_t leads = ByteBlock(text.substr(start)).Within(0xCC, 0xFF);
    for (; leads != 0; leads &= leads - 1) {
      const size_t at = start + std::countr_zero(leads);
      if (!StartsSettled({text.data() + at, text.size() - at})) return at;
    }
  }
  return text.size();
}

void Rewrite(Normalizer::Nfc, absl::string_view text, std::pmr::string& out) {
  out.reserve(text.size());
  std::pmr::vector<int32_t> codes(out.get_allocator());
  for (size_t end = 0; (end = SettledSize(text)) < text.size(); text.remove_prefix(end)) {
    absl::string_view kept = text.substr(0, end);
    if (!kept.empty()) PopLastChar(kept);
    while (end < text.size() && !StartsSettled(text.substr(end))) end += CharSize(text[end]);
    out.append(kept.data(), kept.size());
    AppendNfc(text.substr(kept.size(), end - kept.size()), codes, out);
  }
  out.append(text.data(), text.size());
}

void Rewrite(const Normalizer::Prepend& step, absl::string_view text, std::pmr::string& out) {
  if (!text.empty()) out.append(step.prefix).append(text.data(), text.size());
}

void Rewrite(const Normalizer::Replace& step, absl::string_view text, std::pmr::string& out) {
  AppendReplaced(text, step.from, step.to, out);
}

}  // namespace

void AppendReplaced(absl::string_view text, absl::string_view from, absl::string_view to,
                    std::pmr::string& out) {
  out.reserve(out.size() + text.size());
  for (size_t at = text.find(from); at != absl::string_view::npos; at = text.find(from)) {
    out.append(text.data(), at).append(to.data(), to.size());
    text.remove_prefix(at + from.size());
  }
  out.append(text.data(), text.size());
}

absl::string_view Normalizer::Apply(absl::string_view text, std::pmr::string& storage) const {
  for (const auto& step : steps) {
    std::pmr::string rewritten(storage.get_allocator());
    std::visit([&](const auto& kind) { Rewrite(kind, text, rewritten); }, step);
    storage.swap(rewritten);
    text = storage;
  }
  return text;
}

double Normalizer::MaxShrinkage() const {
  double factor = 1;
  for (const auto& step : steps) {
    if (std::holds_alternative<Nfc>(step)) factor *= 3.5;  // U+1FBE U+0308 U+0301 is U+0390.
    if (const auto* replace = std::get_if<Replace>(&step); replace && !replace->to.empty()) {
      factor *= std::max(1.0, static_cast<double>(replace->from.size()) / replace->to.size());
    }
  }
  return factor;
}

double Normalizer::MaxGrowth() const {
  double factor = 1;
  for (const auto& step : steps) {
    if (const auto* replace = std::get_if<Replace>(&step)) {
      factor *= std::max(1.0, static_cast<double>(replace->to.size()) / replace->from.size());
    } else if (const auto* prepend = std::get_if<Prepend>(&step)) {
      factor *= 1.0 + prepend->prefix.size();
    } else {
      factor *= 3;
    }
  }
  return factor;
}

}  // namespace lockstep
