#include "worker/text/token_decoder.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>

#include "worker/text/byte_level.h"
#include "worker/text/utf8.h"

namespace lockstep {
namespace {

// A spelling with any character from outside the alphabet stands for itself.
std::string FromByteLevel(absl::string_view spelling) {
  std::string bytes;
  for (absl::string_view rest = spelling; !rest.empty();) {
    const char32_t code = PopFirstChar(rest);
    if (code >= kByteOfChar.size() || kByteOfChar[code] < 0) return std::string(spelling);
    bytes += static_cast<char>(kByteOfChar[code]);
  }
  return bytes;
}

bool SpellsFallbackByte(absl::string_view spelling) {
  return spelling.size() == 6 && absl::StartsWith(spelling, "<0x") &&
         absl::ascii_isxdigit(spelling[3]) && absl::ascii_isxdigit(spelling[4]) &&
         spelling[5] == '>';
}

}  // namespace

void TokenDecoder::Set(TokenId id, absl::string_view spelling, bool special) {
  std::pmr::string storage;
  spelling = rules_.replacements.Apply(spelling, storage);
  const bool is_fallback_byte = rules_.byte_fallback && SpellsFallbackByte(spelling);
  if (is_fallback_byte) {
    bytes_.Set(id, absl::HexStringToBytes(spelling.substr(3, 2)));
  } else if (rules_.byte_level) {
    bytes_.Set(id, FromByteLevel(spelling));
  } else {
    bytes_.Set(id, spelling);
  }
  is_special_.resize(size());
  is_special_[id] = special;
  is_fallback_byte_.resize(size());
  is_fallback_byte_[id] = is_fallback_byte;
}

}  // namespace lockstep
