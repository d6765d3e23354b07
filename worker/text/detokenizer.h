#pragma once

#include <span>
#include <string>
#include <vector>

#include "worker/base/types.h"
#include "worker/text/tokenizer.h"

namespace lockstep {

// Turns one sequence's tokens into text as they come. Every piece it returns is valid UTF-8, and
// none has to be taken back: it holds half characters, and what may be the start of a stop string.
class Detokenizer {
 public:
  struct Options {
    std::vector<std::string> stop_strings;  // None is empty.
    bool skip_special_tokens = true;
    // The tokens continue a prompt, so the space that starts the first word is part of the text.
    bool continues_text = false;
  };

  // `tokenizer` must outlive this object.
  Detokenizer(const Tokenizer& tokenizer, Options options);

  // The text that `id` releases. Nothing from a stop string onward is ever released.
  std::string Push(TokenId id);

  // What is still held when the sequence ends for another reason.
  std::string Flush();

  // The stop string that ended the text, or null.
  const std::string* matched_stop() const;
};

// A whole text at once.
std::string Decode(const Tokenizer& tokenizer, std::span<const TokenId> ids,
                   bool skip_special_tokens);

}  // namespace lockstep
