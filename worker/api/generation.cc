#include "worker/api/generation.h"

#include <algorithm>
#include <memory>
#include <utility>

#include <absl/random/random.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

absl::Status CheckStops(const ServedModel& model, const GenerationOptions& options) {
  if (options.stop_token_ids.size() > kMaxStopTokenIds) {
    return InvalidArgument("stop_token_ids has ", options.stop_token_ids.size(),
                           " entries; the most allowed is ", kMaxStopTokenIds);
  }
  if (options.stop.size() > kMaxStopStrings) {
    return InvalidArgument("stop has ", options.stop.size(), " strings; the most allowed is ",
                           kMaxStopStrings);
  }
  for (const std::string& stop : options.stop) {
    if (stop.empty() || stop.size() > kMaxStopStringBytes) {
      return InvalidArgument("stop has a string of ", stop.size(), " bytes; each must have 1 to ",
                             kMaxStopStringBytes);
    }
  }
  return options.stop.empty() ? absl::OkStatus() : RequireTokenizer(model, "stop");
}

uint64_t RandomSeed() {
  thread_local absl::BitGen random;
  return absl::Uniform<uint64_t>(random);
}

SamplingParams ChooseSampling(const GenerationOptions& asked, const GenerationConfig& model) {
  const SamplingParams neutral;
  const auto choose = [](auto first, auto second, auto last) {
    return first.value_or(second.value_or(last));
  };
  const int top_k = choose(asked.top_k, model.top_k, neutral.top_k);
  return {
      .repetition_penalty =
          choose(asked.repetition_penalty, model.repetition_penalty, neutral.repetition_penalty),
      .frequency_penalty = asked.frequency_penalty,
      .presence_penalty = asked.presence_penalty,
      .temperature = choose(asked.temperature, model.temperature, neutral.temperature),
      .top_k = top_k == -1 ? neutral.top_k : top_k,
      .top_p = choose(asked.top_p, model.top_p, neutral.top_p),
      .min_p = choose(asked.min_p, model.min_p, neutral.min_p),
      .seed = asked.seed ? *asked.seed : RandomSeed(),
  };
}

// The model's own limit yields to the context: a client is not refused for what it never asked.
std::optional<int> ChooseMaxTokens(const GenerationOptions& asked, const GenerationConfig& model,
                                   int64_t room) {
  if (asked.max_tokens) return asked.max_tokens;
  if (model.max_new_tokens && *model.max_new_tokens < room) return model.max_new_tokens;
  return std::nullopt;
}

int64_t HeldBytes(const Request& request, const std::vector<std::string>& stops) {
  constexpr size_t kFixedBytes = 1024;  // The scheduler's entry, the listener, the detokenizer.
  size_t bytes = kFixedBytes + request.prompt.size() * Generation::kBytesPerToken +
                 request.logit_bias.capacity() * sizeof(LogitBias) +
                 request.stop_token_ids.capacity() * sizeof(TokenId);
  for (const std::string& stop : stops) bytes += StopStrings::BytesFor(stop);
  return static_cast<int64_t>(bytes);
}

}  // namespace

absl::StatusOr<Generation> PrepareGeneration(const ServedModel& model, const RequestLimits& limits,
                                             Prompt prompt, GenerationOptions options,
                                             const MemoryCheck& check) {
  RETURN_IF_ERROR(CheckStops(model, options));
  const bool is_chat = std::holds_alternative<ChatPrompt>(prompt);
  // Checked as text, because a tokenizer that adds BOS would let it through.
  if (const auto* text = std::get_if<TextPrompt>(&prompt); text != nullptr && text->text.empty()) {
    return InvalidArgument("prompt is empty; give some text");
  }

  Request request;
  ASSIGN_OR_RETURN(request.prompt,
                   EncodePrompt(model, std::move(prompt), limits.max_model_len, check));
  request.max_tokens =
      ChooseMaxTokens(options, model.generation, limits.max_model_len - std::ssize(request.prompt));
  request.sampling = ChooseSampling(options, model.generation);
  request.logit_bias = std::move(options.logit_bias);
  request.stop_token_ids = std::move(options.stop_token_ids);
  if (!options.ignore_eos) {
    for (const TokenId id : model.generation.eos_token_ids) {
      if (id >= 0 && id < limits.vocab_size) request.stop_token_ids.push_back(id);
    }
  }
  request.num_top_logprobs = options.logprobs.value_or(0);
  request.num_prompt_top_logprobs = options.prompt_logprobs;
  RETURN_IF_ERROR(ValidateRequest(request, limits));
  const int64_t held_bytes = HeldBytes(request, options.stop);

  std::unique_ptr<Detokenizer> detokenizer;
  if (model.tokenizer != nullptr) {
    detokenizer = std::make_unique<Detokenizer>(
        *model.tokenizer, Detokenizer::Options{.stop_strings = std::move(options.stop),
                                               .skip_special_tokens = options.skip_special_tokens,
                                               .continues_text = !is_chat});
  }
  Transcriber transcriber(std::move(detokenizer), request.prompt.size());
  return Generation{.request = std::move(request),
                    .transcriber = std::move(transcriber),
                    .held_bytes = held_bytes};
}

int64_t UpdateBytes(const RequestUpdate& update) {
  constexpr size_t kFixedBytes = 256;  // With the task that carries it.
  constexpr size_t kAllocationBytes = 16;
  size_t bytes = kFixedBytes;
  for (const std::vector<ScoredToken>* tokens : {&update.prompt, &update.output}) {
    bytes += tokens->capacity() * sizeof(ScoredToken);
    for (const ScoredToken& token : *tokens) {
      bytes += kAllocationBytes + token.top.capacity() * sizeof(TokenLogprob);
    }
  }
  return static_cast<int64_t>(bytes);
}

}  // namespace lockstep
