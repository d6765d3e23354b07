#include "worker/api/grpc/reply.h"

#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>

namespace lockstep {
namespace {

void WriteEnding(const Ending& ending, v1::GenerateResponse& out) {
  out.set_finish_reason(ending.reason == Ending::Reason::kLength ? v1::FINISH_REASON_LENGTH
                                                                 : v1::FINISH_REASON_STOP);
  if (ending.reason == Ending::Reason::kStopToken) out.set_stop_token_id(ending.stop_token);
  if (ending.reason == Ending::Reason::kStopString) out.set_stop_string(ending.stop_string);
  v1::Usage& usage = *out.mutable_usage();
  usage.set_prompt_tokens(ending.prompt_tokens);
  usage.set_completion_tokens(ending.completion_tokens);
  usage.set_total_tokens(ending.prompt_tokens + ending.completion_tokens);
  usage.mutable_prompt_tokens_details()->set_cached_tokens(ending.cached_tokens);
}

void WriteScoredToken(const ScoredToken& token, v1::ScoredToken& out) {
  out.set_token_id(token.token);
  out.set_logprob(token.logprob);
  for (const TokenLogprob& other : token.top) {
    v1::TokenLogprob& entry = *out.add_top_logprobs();
    entry.set_token_id(other.token);
    entry.set_logprob(other.logprob);
  }
}

int64_t MaxScoredTokenBytes(int num_top, int vocab_size) {
  const TokenLogprob widest = {vocab_size, -1};
  v1::GenerateResponse response;
  WriteScoredToken({widest.token, widest.logprob, std::vector(num_top, widest)},
                   *response.add_logprobs());
  return static_cast<int64_t>(response.ByteSizeLong());
}

}  // namespace

GrpcReply::GrpcReply(std::span<const TokenId> prompt, bool with_logprobs)
    : with_logprobs_(with_logprobs) {
  rest_.mutable_prompt_token_ids()->Assign(prompt.begin(), prompt.end());
}

int64_t GrpcReply::MaxLogprobsBytes(const Request& request, const RequestLimits& limits,
                                    bool streams) const {
  const int64_t prompt_length = std::ssize(request.prompt);
  int64_t bytes = 0;
  if (request.num_prompt_top_logprobs) {
    bytes += (prompt_length - 1) *
             MaxScoredTokenBytes(*request.num_prompt_top_logprobs, limits.vocab_size);
  }
  if (with_logprobs_ && !streams) {
    bytes += request.max_tokens.value_or(limits.max_model_len - prompt_length) *
             MaxScoredTokenBytes(request.num_top_logprobs, limits.vocab_size);
  }
  return bytes;
}

void GrpcReply::AddPromptScore(int /*choice*/, const ScoredToken& token) {
  v1::GenerateResponse part;
  WriteScoredToken(token, *part.add_prompt_logprobs());
  logprobs_.Append(part.SerializeAsString());
}

void GrpcReply::Add(int /*choice*/, const AnswerChunk& chunk) {
  rest_.mutable_text()->append(chunk.text);
  if (chunk.token) rest_.add_token_ids(chunk.token->token);
  if (chunk.token && with_logprobs_) {
    v1::GenerateResponse part;
    WriteScoredToken(*chunk.token, *part.add_logprobs());
    logprobs_.Append(part.SerializeAsString());
  }
  if (chunk.ending) WriteEnding(*chunk.ending, rest_);
}

Reply::Size GrpcReply::draft_size() const {
  const size_t rest_bytes =
      rest_.text().capacity() + rest_.token_ids().Capacity() * sizeof(TokenId);
  return {static_cast<int64_t>(logprobs_.size() + rest_bytes), std::ssize(logprobs_)};
}

absl::Cord GrpcReply::Take(bool /*is_last*/) {
  rest_.set_request_id(absl::StrCat(id_));
  absl::Cord message = std::exchange(logprobs_, {});
  message.Append(std::exchange(rest_, {}).SerializeAsString());
  return message;
}

}  // namespace lockstep
