#include "worker/api/routes/openai.h"

#include <algorithm>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include "worker/api/routes/json_writer.h"
#include "worker/base/quote.h"

namespace lockstep {
namespace {

constexpr Unsupported kUnsupported[] = {
    {"structured_outputs", "{}"},
    {"structural_tag"},
    {"guided_json"},
    {"guided_regex"},
    {"guided_choice"},
    {"guided_grammar"},
    {"allowed_token_ids"},
    {"bad_words"},
    {"logits_processors"},
    {"logprob_token_ids"},
    {"repetition_detection"},
    {"typical_p", "1"},
    {"use_beam_search", "false"},
    {"truncation_side", R"("left")"},
    {"priority", "0"},
    {"cache_salt"},
    {"kv_transfer_params", "{}"},
    {"vllm_xargs", "{}"},
};

const char* ErrorType(int status) {
  switch (status) {
    case 400:
      return "BadRequestError";
    case 401:
      return "AuthenticationError";
    case 403:
      return "PermissionDeniedError";
    case 404:
      return "NotFoundError";
    case 429:
      return "RateLimitError";
    case 503:
      return "ServiceUnavailableError";
    default:
      return status < 500 ? "BadRequestError" : "InternalServerError";
  }
}

std::vector<LogitBias> ReadBiases(const Field& biases) {
  std::vector<LogitBias> entries;
  biases.ForEachMember([&](const std::string& key, const Field& bias) {
    TokenId token = 0;
    if (!absl::SimpleAtoi(key, &token))
      bias.Refuse(" has the key ", Quoted(key), ", not a token id");
    entries.push_back({token, bias.Float().value_or(0)});
  });
  return entries;
}

}  // namespace

HttpError OpenAiError(const absl::Status& error, int usual_status) {
  const JsonText body = JsonObject().Add("error", JsonObject()
                                                      .Add("message", error.message())
                                                      .Add("type", ErrorType(usual_status))
                                                      .Add("param", FieldOf(error))
                                                      .Add("code", usual_status));
  return {usual_status, std::string(body.text())};
}

absl::Status CheckModelName(const ServedModel& model, absl::string_view name) {
  if (name.empty() || name == "tgi" || name == "dummy" ||
      std::ranges::count(model.names, name) > 0) {
    return absl::OkStatus();
  }
  return InField("model",
                 absl::NotFoundError(absl::StrCat(Quoted(name), " is not served here; ask for ",
                                                  absl::StrJoin(model.names, " or "))));
}

GenerationOptions ReadSharedOptions(const Body& body) {
  RefuseUnsupported(body.root(), kUnsupported);
  if (const Field format = body["response_format"]; format && format["type"].Text() != "text") {
    format.Refuse(R"( is not supported; leave it out, or send {"type": "text"})");
  }
  const char* limit = body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens";
  GenerationOptions options = {
      .max_tokens = body[limit].Int(),
      .temperature = body["temperature"].Float(),
      .top_k = body["top_k"].Int(),
      .top_p = body["top_p"].Float(),
      .min_p = body["min_p"].Float(),
      .repetition_penalty = body["repetition_penalty"].Float(),
      .frequency_penalty = body["frequency_penalty"].Float().value_or(0),
      .presence_penalty = body["presence_penalty"].Float().value_or(0),
      .logit_bias = ReadBiases(body["logit_bias"]),
      .seed = body["seed"].Bits(),
      .stop = body["stop"].Texts(),
      .stop_token_ids = body["stop_token_ids"].TokenIds(),
      .ignore_eos = body["ignore_eos"].Bool().value_or(false),
      .prompt_logprobs = body["prompt_logprobs"].Int(),
      .skip_special_tokens = body["skip_special_tokens"].Bool().value_or(true),
      .num_choices = body["n"].Int().value_or(1),
      .min_tokens = body["min_tokens"].Int().value_or(0),
      .kept_prompt_tokens = body["truncate_prompt_tokens"].Int(),
      .include_stop_string = body["include_stop_str_in_output"].Bool().value_or(false),
      .names = {.max_tokens = limit},
  };
  options.include_stop_token = options.include_stop_string;
  if (options.seed == UINT64_MAX) options.seed.reset();  // -1 asks vLLM for a random one.
  if (const int kept = options.kept_prompt_tokens.value_or(1); kept < 1 && kept != -1) {
    body["truncate_prompt_tokens"].Refuse(" must be positive, or -1 for as many as fit, not ",
                                          kept);
  }
  if (body["best_of"].Int().value_or(options.num_choices) != options.num_choices) {
    body["best_of"].Refuse(" is not supported; leave it out, or make it equal to n");
  }
  return options;
}

}  // namespace lockstep
