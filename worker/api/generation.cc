#include "worker/api/generation.h"

#include <algorithm>
#include <memory>
#include <random>
#include <utility>

#include <absl/random/random.h>

#include "worker/base/invalid_field.h"

namespace lockstep {
namespace {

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
  };
}

// A default limit yields to the context: a client is not refused for what it never asked.
std::optional<int> WantedMaxTokens(const GenerationOptions& asked, const GenerationConfig& model,
                                   int64_t room) {
  if (asked.max_tokens) return asked.max_tokens;
  const std::optional<int> usual =
      asked.default_max_tokens ? asked.default_max_tokens : model.max_new_tokens;
  if (usual && std::max(*usual, asked.min_tokens) < room) return std::max(*usual, asked.min_tokens);
  return std::nullopt;
}

std::optional<int> ChooseMaxTokens(const GenerationOptions& asked, const GenerationConfig& model,
                                   int64_t room) {
  const std::optional<int> wanted = WantedMaxTokens(asked, model, room);
  const bool cut = model.limits_new_tokens && model.max_new_tokens < (wanted ? *wanted : room);
  return cut ? model.max_new_tokens : wanted;
}

// How many of `ids` the tokenizer put before the text, as it does a BOS.
int64_t CountOpeningTokens(const Tokenizer& tokenizer, const std::vector<TokenId>& ids) {
  const std::vector<TokenId> added = tokenizer.Encode("", /*add_special_tokens=*/true).value();
  return std::ranges::mismatch(ids, added).in1 - ids.begin();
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

absl::StatusOr<std::vector<Generation>> Intake::Prepare(Prompt prompt,
                                                        const GenerationOptions& options,
                                                        const MemoryCheck& check) const {
  RETURN_IF_ERROR(CheckOptions(options));
  const auto* text = std::get_if<TextPrompt>(&prompt);
  const Detokenizer::Options decoding = {.stop_strings = options.stop,
                                         .include_stop_string = options.include_stop_string,
                                         .num_unstoppable_tokens = options.min_tokens,
                                         .skip_special_tokens = options.skip_special_tokens,
                                         .kept_special_tokens = options.kept_special_tokens,
                                         .continues_text = text == nullptr || !text->opens_message};

  Request request = {.min_tokens = options.min_tokens,
                     .sampling = ChooseSampling(options, model_.generation),
                     .logit_bias = options.logit_bias,
                     .stop_token_ids = options.stop_token_ids,
                     .num_top_logprobs = options.logprobs.value_or(0),
                     .num_prompt_top_logprobs = options.prompt_logprobs};
  ASSIGN_OR_RETURN(request.prompt, Encode(std::move(prompt), options, check));
  request.max_tokens = ChooseMaxTokens(options, model_.generation,
                                       limits_.max_model_len - std::ssize(request.prompt));
  if (!options.ignore_eos) {
    for (const TokenId id : model_.generation.eos_token_ids) {
      if (id >= 0 && id < limits_.vocab_size) request.stop_token_ids.push_back(id);
    }
  }
  RETURN_IF_ERROR(ValidateRequest(request, limits_, options.names));
  const int64_t held_bytes = HeldBytes(request, options.stop);
  if (check) RETURN_IF_ERROR(check(options.num_choices * held_bytes));

  request.sampling.seed = options.seed ? *options.seed : DrawSeed();
  std::vector<Generation> choices;
  choices.reserve(options.num_choices);
  for (int i = 0; i < options.num_choices; ++i, ++request.sampling.seed) {
    auto detokenizer =
        model_.tokenizer ? std::make_unique<Detokenizer>(*model_.tokenizer, decoding) : nullptr;
    Transcriber transcriber(std::move(detokenizer), request.prompt.size(),
                            options.include_stop_token);
    choices.push_back({request, std::move(transcriber), held_bytes});
  }
  return choices;
}

absl::Status Intake::CheckOptions(const GenerationOptions& options) const {
  if (options.num_choices < 1 || options.num_choices > kMaxChoices) {
    return InvalidField("n", " must be from 1 to ", kMaxChoices, ", not ", options.num_choices);
  }
  for (const auto& [field, count] : {std::pair(options.names.logprobs, options.logprobs),
                                     {"prompt_logprobs", options.prompt_logprobs}}) {
    if (count && (*count < 0 || *count > policy_.max_logprobs)) {
      return InvalidField(field, " must be from 0 to ", policy_.max_logprobs, ", not ", *count);
    }
  }
  if (options.stop_token_ids.size() > kMaxStopTokenIds) {
    return InvalidField("stop_token_ids", " has ", options.stop_token_ids.size(),
                        " entries; the most allowed is ", kMaxStopTokenIds);
  }
  if (std::ssize(options.stop) > policy_.max_stop_strings) {
    return InvalidField("stop", " has ", options.stop.size(), " strings; the most allowed is ",
                        policy_.max_stop_strings);
  }
  for (const std::string& stop : options.stop) {
    if (stop.empty() || stop.size() > kMaxStopStringBytes) {
      return InvalidField("stop", " has a string of ", stop.size(), " bytes; each must have 1 to ",
                          kMaxStopStringBytes);
    }
  }
  return options.stop.empty() ? absl::OkStatus() : RequireTokenizer(model_, "stop");
}

absl::StatusOr<std::vector<TokenId>> Intake::Encode(Prompt prompt, const GenerationOptions& options,
                                                    const MemoryCheck& check) const {
  const absl::string_view field = options.names.prompt;
  const auto* text = std::get_if<TextPrompt>(&prompt);
  // Checked as text, because a tokenizer that adds BOS would let it through.
  if (text != nullptr && text->text.empty())
    return InvalidField(field, " is empty; give some text");
  const bool adds_special_tokens = text != nullptr && text->add_special_tokens;
  std::optional<int> kept = options.kept_prompt_tokens;
  const std::optional<int> most = kept ? std::nullopt : std::optional(limits_.max_model_len);
  ASSIGN_OR_RETURN(std::vector<TokenId> ids,
                   EncodePrompt(model_, field, std::move(prompt), most, check));

  const int max_input_tokens = policy_.max_input_tokens.value_or(INT32_MAX);
  if (kept == -1) {
    const int max_tokens = options.max_tokens.value_or(options.default_max_tokens.value_or(1));
    kept = std::clamp(limits_.max_model_len - std::max(max_tokens, 0), 1, max_input_tokens);
  }
  if (kept && *kept < std::ssize(ids)) {
    const auto cut =
        ids.begin() + (adds_special_tokens
                           ? std::min<int64_t>(CountOpeningTokens(*model_.tokenizer, ids), *kept)
                           : 0);
    ids.erase(cut, cut + (std::ssize(ids) - *kept));
  }
  if (std::ssize(ids) > max_input_tokens) {
    return InvalidField(field, " has ", ids.size(), " tokens, but --max-input-tokens is ",
                        max_input_tokens, "; shorten it");
  }
  return ids;
}

uint64_t Intake::DrawSeed() const {
  if (policy_.seed) return std::mt19937_64(*policy_.seed ^ (num_seeds_drawn_++ << 32))();
  thread_local absl::BitGen random;
  return absl::Uniform<uint64_t>(random);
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
