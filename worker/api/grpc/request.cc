#include "worker/api/grpc/request.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "worker/base/status.h"

namespace lockstep {
namespace {

// The two requests name these fields alike.
template <typename Message>
absl::StatusOr<TextPrompt> TakeChat(const ServedModel& model, Message& request,
                                    const MemoryCheck& check) {
  constexpr size_t kJsonBytesPerMessage = 288;  // Apart from its text, which is moved there.
  const size_t json_bytes = request.messages_size() * kJsonBytesPerMessage;
  RETURN_IF_ERROR(check(json_bytes));
  Json chat = Json::object();
  if (request.has_add_generation_prompt()) {
    chat["add_generation_prompt"] = request.add_generation_prompt();
  }
  Json& messages = chat["messages"];
  for (v1::ChatMessage& message : *request.mutable_messages()) {
    messages.push_back({{"role", std::move(*message.mutable_role())},
                        {"content", std::move(*message.mutable_content())}});
  }
  return RenderChat(model, chat, OnTopOf(json_bytes, check));
}

template <typename Message>
absl::StatusOr<Prompt> TakeTextOrChat(const ServedModel& model, Message& request,
                                      const MemoryCheck& check) {
  TextPrompt prompt;
  if (request.has_prompt()) {
    prompt.text = std::move(*request.mutable_prompt());
  } else {
    ASSIGN_OR_RETURN(prompt, TakeChat(model, request, check));
  }
  if (request.has_add_special_tokens()) prompt.add_special_tokens = request.add_special_tokens();
  return prompt;
}

}  // namespace

absl::StatusOr<Prompt> TakePrompt(const ServedModel& model, v1::GenerateRequest& request,
                                  const MemoryCheck& check) {
  const auto& ids = request.prompt_token_ids();
  const int num_inputs = request.has_prompt() + !ids.empty() + !request.messages().empty();
  if (num_inputs != 1) {
    return InvalidArgument("give exactly one of prompt, prompt_token_ids and messages, not ",
                           num_inputs);
  }
  if (!ids.empty()) return std::vector<TokenId>(ids.begin(), ids.end());
  return TakeTextOrChat(model, request, check);
}

absl::StatusOr<Prompt> TakePrompt(const ServedModel& model, v1::TokenizeRequest& request,
                                  const MemoryCheck& check) {
  const int num_inputs = request.has_prompt() + !request.messages().empty();
  if (num_inputs != 1) {
    return InvalidArgument("give exactly one of prompt and messages, not ", num_inputs);
  }
  return TakeTextOrChat(model, request, check);
}

GenerationOptions ReadOptions(const v1::SamplingParams& sampling) {
  GenerationOptions options{
      .frequency_penalty = sampling.frequency_penalty(),
      .presence_penalty = sampling.presence_penalty(),
      .stop = {sampling.stop().begin(), sampling.stop().end()},
      .stop_token_ids = {sampling.stop_token_ids().begin(), sampling.stop_token_ids().end()},
      .ignore_eos = sampling.ignore_eos(),
  };
  if (sampling.has_max_tokens()) options.max_tokens = sampling.max_tokens();
  if (sampling.has_temperature()) options.temperature = sampling.temperature();
  if (sampling.has_top_k()) options.top_k = sampling.top_k();
  if (sampling.has_top_p()) options.top_p = sampling.top_p();
  if (sampling.has_min_p()) options.min_p = sampling.min_p();
  if (sampling.has_repetition_penalty()) options.repetition_penalty = sampling.repetition_penalty();
  if (sampling.has_seed()) options.seed = sampling.seed();
  if (sampling.has_logprobs()) options.logprobs = sampling.logprobs();
  if (sampling.has_prompt_logprobs()) options.prompt_logprobs = sampling.prompt_logprobs();
  if (sampling.has_skip_special_tokens()) {
    options.skip_special_tokens = sampling.skip_special_tokens();
  }
  for (const auto& [token, bias] : sampling.logit_bias()) {
    options.logit_bias.push_back({token, bias});
  }
  std::ranges::sort(options.logit_bias, {}, &LogitBias::token);  // A map's order is random.
  return options;
}

}  // namespace lockstep
