#include "worker/text/added_tokens.h"

#include <algorithm>
#include <bit>

#include <absl/strings/match.h>
#include <utf8proc.h>

#include "worker/base/status.h"
#include "worker/base/utf8.h"
#include "worker/text/byte_block.h"

namespace lockstep {
namespace {

utf8proc_category_t Category(char32_t code) {
  return utf8proc_category(static_cast<int32_t>(code));
}

bool IsWhiteSpace(char32_t code) {
  const utf8proc_category_t category = Category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

// \w as Unicode defines it.
bool IsWordChar(char32_t code) {
  const auto within = [&](char32_t first, char32_t last) { return first <= code && code <= last; };
  const bool is_joiner = within(0x200C, 0x200D);
  const bool is_enclosed_letter = within(0x24B6, 0x24E9) || within(0x1F130, 0x1F149) ||
                                  within(0x1F150, 0x1F169) || within(0x1F170, 0x1F189);
  const utf8proc_category_t category = Category(code);
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||  // L, M, Nd, Nl
         category == UTF8PROC_CATEGORY_PC || is_joiner || is_enclosed_letter;
}

bool TouchesWord(absl::string_view before, absl::string_view after) {
  return (!before.empty() && IsWordChar(PopLastChar(before))) ||
         (!after.empty() && IsWordChar(PopFirstChar(after)));
}

// The bytes of white space at the end of `text` from which `pop` takes.
size_t WhiteSpaceSize(absl::string_view text, char32_t (*pop)(absl::string_view&)) {
  size_t size = 0;
  for (absl::string_view rest = text; !rest.empty() && IsWhiteSpace(pop(rest));) {
    size = text.size() - rest.size();
  }
  return size;
}

}  // namespace

void AddedTokenFinder::Add(absl::string_view spelling, const AddedToken& token) {
  if (spelling.empty()) return;
  if (!absl::StrContains(first_bytes_, spelling[0])) first_bytes_ += spelling[0];
  uint32_t node = 0;
  for (const char byte : spelling) {
    node = children_.try_emplace(Edge(node, byte), children_.size() + 1).first->second;
  }
  tokens_.try_emplace(node, token);
}

std::optional<AddedTokenFinder::Match> AddedTokenFinder::Find(absl::string_view text,
                                                              size_t start) const {
  if (tokens_.empty()) return std::nullopt;
  for (; start < text.size(); start += ByteBlock::kSize) {
    const ByteBlock block(text.substr(start));
    uint64_t places = 0;
    for (const char byte : first_bytes_) places |= block.Equal(byte);
    for (; places != 0; places &= places - 1) {
      if (const auto match = LongestAt(text, start + std::countr_zero(places))) return match;
    }
  }
  return std::nullopt;
}

std::optional<AddedTokenFinder::Match> AddedTokenFinder::LongestAt(absl::string_view text,
                                                                   size_t begin) const {
  std::optional<Match> longest;
  uint32_t node = 0;
  for (size_t end = begin; end < text.size();) {
    const auto child = children_.find(Edge(node, text[end++]));
    if (child == children_.end()) break;
    node = child->second;
    if (const auto token = tokens_.find(node); token != tokens_.end()) {
      longest = Match{begin, end, &token->second};
    }
  }
  return longest;
}

absl::Status AddedTokenFinder::Encode(
    absl::string_view text, IdList& ids,
    absl::FunctionRef<absl::Status(absl::string_view)> encode_between) const {
  size_t done = 0;
  size_t spaces_end = 0;  // Remembered, so that a run of white space is walked once.
  // As in `tokenizers`, the search resumes before the white space that a token has absorbed.
  for (auto match = Find(text, 0); match; match = Find(text, match->end)) {
    auto [begin, end, token] = *match;
    if (token->single_word && TouchesWord(text.substr(0, begin), text.substr(end))) continue;
    if (token->lstrip) {
      begin = std::max(begin, done);
      begin -= WhiteSpaceSize(text.substr(done, begin - done), PopLastChar);
    }
    if (token->rstrip) {
      if (end > spaces_end) spaces_end = end + WhiteSpaceSize(text.substr(end), PopFirstChar);
      end = spaces_end;
    }
    if (begin >= end) continue;
    if (done < begin) RETURN_IF_ERROR(encode_between(text.substr(done, begin - done)));
    ids.Append(token->id);
    done = end;
  }
  return done < text.size() ? encode_between(text.substr(done)) : absl::OkStatus();
}

}  // namespace lockstep
