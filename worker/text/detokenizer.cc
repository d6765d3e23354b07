#include "worker/text/detokenizer.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include "worker/base/utf8.h"
#include "worker/text/token_decoder.h"

namespace lockstep {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, Options options)
    : decoder_(&tokenizer.decoder()),
      skip_special_tokens_(options.skip_special_tokens),
      kept_special_tokens_(std::move(options.kept_special_tokens)),
      num_spaces_to_strip_(options.continues_text ? 0 : decoder_->num_stripped_spaces()),
      num_unstoppable_tokens_(options.num_unstoppable_tokens),
      stop_strings_(std::move(options.stop_strings), options.include_stop_string) {}

bool Detokenizer::Skips(TokenId id) const {
  return skip_special_tokens_ && decoder_->IsSpecial(id) &&
         std::ranges::count(kept_special_tokens_, id) == 0;
}

std::string Detokenizer::Push(TokenId id) {
  --num_unstoppable_tokens_;
  const absl::string_view bytes = decoder_->Bytes(id);
  if (bytes.empty() || Skips(id)) return "";
  std::string text;
  if (!decoder_->IsFallbackByte(id)) {
    if (byte_run_ != ByteRun::kNone) TakeRest(text);
  } else if (byte_run_ == ByteRun::kNone) {
    byte_run_ = ByteRun::kValid;
  }
  absl::StrAppend(&unfinished_, bytes);
  TakeFinishedChars(text);
  return Release(text);
}

std::string Detokenizer::Flush() {
  std::string text;
  TakeRest(text);
  text = Release(text);
  return text + stop_strings_.Flush();
}

void Detokenizer::TakeFinishedChars(std::string& text) {
  absl::string_view rest = unfinished_;
  while (!rest.empty()) {
    const auto [state, size] = ScanChar(rest);
    if (state == ScannedChar::kInvalid && byte_run_ == ByteRun::kValid) {
      byte_run_ = ByteRun::kBroken;
    }
    if (byte_run_ == ByteRun::kBroken) {
      absl::StrAppend(&text, kReplacementChar);
      rest.remove_prefix(1);
      continue;
    }
    if (state == ScannedChar::kUnfinished) break;
    absl::StrAppend(&text, state == ScannedChar::kWhole ? rest.substr(0, size) : kReplacementChar);
    rest.remove_prefix(size);
  }
  unfinished_.erase(0, unfinished_.size() - rest.size());
}

void Detokenizer::TakeRest(std::string& text) {
  // Fallback bytes are replaced one by one; other bytes, a character at a time.
  if (byte_run_ != ByteRun::kNone) {
    byte_run_ = ByteRun::kBroken;
    TakeFinishedChars(text);
  } else if (!unfinished_.empty()) {
    absl::StrAppend(&text, kReplacementChar);
    unfinished_.clear();
  }
  byte_run_ = ByteRun::kNone;
}

std::string Detokenizer::Release(absl::string_view text) {
  while (num_spaces_to_strip_ > 0 && absl::ConsumePrefix(&text, " ")) --num_spaces_to_strip_;
  if (!text.empty()) num_spaces_to_strip_ = 0;
  return num_unstoppable_tokens_ < 0 ? stop_strings_.Push(text) : std::string(text);
}

std::string Decode(const Tokenizer& tokenizer, std::span<const TokenId> ids,
                   bool skip_special_tokens) {
  Detokenizer detokenizer(tokenizer, {.skip_special_tokens = skip_special_tokens});
  std::string text;
  for (const TokenId id : ids) text += detokenizer.Push(id);
  text += detokenizer.Flush();
  return text;
}

}  // namespace lockstep
