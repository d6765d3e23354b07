#include "worker/text/token_decoder.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>

#include "worker/text/byte_level.h"

namespace lockstep {
namespace {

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
  } else if (const auto bytes = rules_.byte_level ? BytesOf(spelling) : std::nullopt) {
    bytes_.Set(id, *bytes);
  } else {
    bytes_.Set(id, spelling);
  }
  is_special_.resize(size());
  is_special_[id] = special;
  is_fallback_byte_.resize(size());
  is_fallback_byte_[id] = is_fallback_byte;
}

}  // namespace lockstep
