// Logprobs in the forms of OpenAI's API and of vLLM's additions to it.
#pragma once

#include <cstdint>
#include <string>

#include "worker/api/routes/json_writer.h"
#include "worker/scheduler/request.h"
#include "worker/text/tokenizer.h"

namespace lockstep {

// JSON has no infinity.
float Writable(float logprob);

// Names tokens so that two rarely share a name: a part of a character is bytes:\xe2\x80.
struct TokenNamer {
  const Tokenizer* tokenizer;  // Without one, all are named by id.
  bool by_id = false;

  absl::string_view Bytes(TokenId id) const;
  std::string Name(TokenId id) const;
};

// An entry of a chat's logprobs.content.
JsonObject ChatLogprob(const TokenNamer& namer, const ScoredToken& token);

// An entry of prompt_logprobs.
JsonObject PromptLogprob(const TokenNamer& namer, const ScoredToken& token);

// A completion's logprobs: four lists with an entry for each token.
class CompletionLogprobs {
 public:
  explicit CompletionLogprobs(TokenNamer namer) : namer_(namer) {}

  // `text_offset` counts characters.
  void Add(const ScoredToken& token, int64_t text_offset);
  void AddUnscored(TokenId token, int64_t text_offset);

  JsonObject Take();
  int64_t bytes() const;

 private:
  TokenNamer namer_;
  JsonList tokens_;
  JsonList logprobs_;
  JsonList top_;
  JsonList offsets_;
};

// For Query::logprobs_bytes, in any JSON form: the prompt's, and those of a short answer.
int64_t ExpectedLogprobsBytes(const Request& request, bool holds_output_logprobs);

}  // namespace lockstep
