#include "worker/api/transcriber.h"

namespace lockstep {

std::vector<AnswerChunk> Transcriber::Push(const RequestUpdate& update) {
  std::vector<AnswerChunk> chunks;
  if (ended_) return chunks;
  cached_tokens_ = update.num_cached_tokens;

  const bool ends_in_stop_token = update.finish == FinishReason::kStopToken;
  for (const ScoredToken& token : update.output) {
    ++completion_tokens_;
    last_token_ = token.token;
    AnswerChunk& chunk = chunks.emplace_back(AnswerChunk{.token = token});
    const bool is_stop_token = ends_in_stop_token && &token == &update.output.back();
    if (detokenizer_ == nullptr || (is_stop_token && !shows_stop_token_)) continue;

    chunk.text = detokenizer_->Push(token.token);
    if (const std::string* stop = detokenizer_->matched_stop()) {
      End(Ending::Reason::kStopString, chunk);
      chunk.ending->stop_string = *stop;
      return chunks;
    }
  }

  if (ends_in_stop_token || update.finish == FinishReason::kLength) {
    AnswerChunk& last = chunks.empty() ? chunks.emplace_back() : chunks.back();
    if (detokenizer_ != nullptr) last.text += detokenizer_->Flush();
    End(ends_in_stop_token ? Ending::Reason::kStopToken : Ending::Reason::kLength, last);
  }
  return chunks;
}

void Transcriber::End(Ending::Reason reason, AnswerChunk& chunk) {
  ended_ = true;
  chunk.ending = {.reason = reason,
                  .stop_token = last_token_,
                  .prompt_tokens = prompt_tokens_,
                  .completion_tokens = completion_tokens_,
                  .cached_tokens = cached_tokens_};
}

}  // namespace lockstep
