#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "worker/scheduler/request.h"
#include "worker/text/detokenizer.h"

namespace lockstep {

struct Ending {
  enum class Reason : uint8_t { kStopToken, kStopString, kLength };

  Reason reason;
  TokenId stop_token = 0;   // With kStopToken.
  std::string stop_string;  // With kStopString.
  int prompt_tokens;
  int completion_tokens;
  int cached_tokens;  // Of the prompt's, those that the prefix cache had.
};

// One token of an answer, with the text that it releases.
struct AnswerChunk {
  std::optional<ScoredToken> token;  // Only the last chunk can lack one.
  std::string text;
  std::optional<Ending> ending;  // In the last chunk.
};

// Turns one request's updates into the chunks that its client sees. For one thread at a time.
//
// Stop strings are found here, where the engine cannot see them: after an ending of kStopString,
// the caller cancels the request.
class Transcriber {
 public:
  // Without a detokenizer, chunks have no text.
  Transcriber(std::unique_ptr<Detokenizer> detokenizer, int prompt_tokens, bool shows_stop_token)
      : detokenizer_(std::move(detokenizer)),
        prompt_tokens_(prompt_tokens),
        shows_stop_token_(shows_stop_token) {}

  // What comes after the ending is dropped. An error is no ending: the caller reports it.
  std::vector<AnswerChunk> Push(const RequestUpdate& update);

  // Whether a token may end the answer without the engine knowing.
  bool may_stop() const { return detokenizer_ != nullptr && detokenizer_->has_stop_strings(); }

 private:
  void End(Ending::Reason reason, AnswerChunk& chunk);

  std::unique_ptr<Detokenizer> detokenizer_;
  int prompt_tokens_;
  bool shows_stop_token_;
  int completion_tokens_ = 0;
  int cached_tokens_ = 0;
  TokenId last_token_ = 0;
  bool ended_ = false;
};

}  // namespace lockstep
