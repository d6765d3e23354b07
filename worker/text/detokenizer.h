#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/types.h"
#include "worker/text/stop_strings.h"
#include "worker/text/tokenizer.h"

namespace lockstep {

// Turns one sequence's tokens into text as they come. Every piece it returns is valid UTF-8, and
// none has to be taken back: it holds half characters, and what may be the start of a stop string.
//
// The pieces join to what `tokenizers` decodes, but for two cases. A special token is skipped
// even if the normalizer respells it. And if a run of <0xNN> tokens turns
// out not to be UTF-8, `tokenizers` replaces every byte of it; here the whole characters before the
// fault have been released, and stay.
class Detokenizer {
 public:
  struct Options {
    std::vector<std::string> stop_strings;  // None is empty.
    // The text ends with the stop string that matched, so none of it is held back.
    bool include_stop_string = false;
    int num_unstoppable_tokens = 0;  // Stop strings are looked for only after this many.
    bool skip_special_tokens = true;
    std::vector<TokenId> kept_special_tokens;  // Shown even so, as tool-call markers must be.
    // The tokens continue a prompt, so the space that starts the first word is part of the text.
    bool continues_text = false;
  };

  // `tokenizer` must outlive this object.
  Detokenizer(const Tokenizer& tokenizer, Options options);

  // The text that `id` releases. Nothing after a stop string is ever released.
  std::string Push(TokenId id);

  // What is still held when the sequence ends for another reason.
  std::string Flush();

  bool has_stop_strings() const { return !stop_strings_.empty(); }

  // The stop string that ended the text, or null.
  const std::string* matched_stop() const { return stop_strings_.matched(); }

 private:
  bool Skips(TokenId id) const;

  // These two move bytes from `unfinished_` to `text`, with U+FFFD for what is not UTF-8.
  void TakeFinishedChars(std::string& text);
  void TakeRest(std::string& text);

  std::string Release(absl::string_view text);

  const TokenDecoder* decoder_;
  bool skip_special_tokens_;
  std::vector<TokenId> kept_special_tokens_;
  int num_spaces_to_strip_;
  int64_t num_unstoppable_tokens_;  // Negative once they have passed.
  std::string unfinished_;          // Between calls, the start of one character.
  // Whether the last token was a <0xNN>, and whether the run of those has had a bad byte.
  enum class ByteRun { kNone, kValid, kBroken } byte_run_ = ByteRun::kNone;
  StopStrings stop_strings_;
};

// A whole text at once.
std::string Decode(const Tokenizer& tokenizer, std::span<const TokenId> ids,
                   bool skip_special_tokens);

}  // namespace lockstep
