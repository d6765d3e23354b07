#include "worker/api/routes/tgi.h"

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "worker/api/routes/logprobs.h"
#include "worker/base/version.h"

namespace lockstep {
namespace {

constexpr Unsupported kUnsupported[] = {
    {"best_of", "1"}, {"grammar"}, {"typical_p", "1"}, {"watermark", "false"}, {"adapter_id"},
};

class TgiReply final : public Reply {
 public:
  struct Form {
    bool streams;
    bool is_in_list;
    bool has_details;
    std::string prefix;  // Of generated_text.
  };

  TgiReply(const Tokenizer& tokenizer, Form form, const Request& request)
      : tokenizer_(tokenizer), form_(std::move(form)), text_(std::move(form_.prefix)) {
    if (request.sampling.temperature > 0) seed_ = request.sampling.seed;
    if (request.num_prompt_top_logprobs) prefill_.Add(PromptToken(request.prompt.front(), nullptr));
  }

  void AddPromptScore(int /*choice*/, const ScoredToken& token) override {
    prefill_.Add(PromptToken(token.token, Writable(token.logprob)));
  }

  void Add(int /*choice*/, const AnswerChunk& chunk) override {
    text_ += chunk.text;
    ending_ = chunk.ending;
    if (!chunk.token || !(form_.streams || form_.has_details)) return;
    // Its text is what it adds to the answer, so that tokens join to generated_text.
    const ScoredToken& token = *chunk.token;
    const JsonObject described =
        OutputToken({token.token, token.logprob}, chunk.text, chunk.text.empty());
    JsonList top;
    for (const TokenLogprob& other : token.top) {
      top.Add(OutputToken(other, tokenizer_.Bytes(other.token), /*may_be_special=*/true));
    }
    if (form_.streams) {
      event_ = JsonObject().Add("index", ++num_events_).Add("token", described);
      if (!top.empty()) event_.Add("top_tokens", top);
    } else {
      tokens_.Add(described);
      if (!top.empty()) top_tokens_.Add(top);
    }
  }

  absl::Cord Take(bool is_last) override {
    JsonObject answer = std::exchange(event_, {});
    answer.Add("generated_text", is_last ? JsonText(text_) : JsonText(nullptr));
    if (ending_ && form_.has_details) {
      answer.Add("details", Details(*ending_));
    } else if (form_.streams) {
      answer.Add("details", nullptr);
    }
    if (form_.streams) return Event(answer);
    return (form_.is_in_list ? JsonText(JsonList().Add(answer)) : JsonText(answer)).text();
  }

  Size draft_size() const override {
    const int64_t logprobs_bytes = prefill_.bytes() + tokens_.bytes() + top_tokens_.bytes();
    return {std::ssize(text_) + logprobs_bytes, logprobs_bytes};
  }

 private:
  JsonObject PromptToken(TokenId id, const JsonText& logprob) const {
    return JsonObject().Add("id", id).Add("text", tokenizer_.Bytes(id)).Add("logprob", logprob);
  }

  // Clients drop the text of a token that is called special.
  JsonObject OutputToken(TokenLogprob token, absl::string_view text, bool may_be_special) const {
    return JsonObject()
        .Add("id", token.token)
        .Add("text", text)
        .Add("logprob", Writable(token.logprob))
        .Add("special", may_be_special && tokenizer_.IsSpecial(token.token));
  }

  JsonObject Details(const Ending& ending) const {
    const char* stop = ending.reason == Ending::Reason::kStopToken ? "eos_token" : "stop_sequence";
    JsonObject details =
        JsonObject()
            .Add("finish_reason", ending.reason == Ending::Reason::kLength ? "length" : stop)
            .Add("generated_tokens", ending.completion_tokens)
            .Add("seed", seed_);
    if (form_.streams) return details.Add("input_length", ending.prompt_tokens);
    details.Add("prefill", prefill_).Add("tokens", tokens_);
    return top_tokens_.empty() ? details : details.Add("top_tokens", top_tokens_);
  }

  const Tokenizer& tokenizer_;
  Form form_;
  std::string text_;
  std::optional<uint64_t> seed_;
  std::optional<Ending> ending_;

  JsonObject event_;
  int num_events_ = 0;

  JsonList prefill_;
  JsonList tokens_;
  JsonList top_tokens_;
};

// As there, the model's generation_config.json does not apply, and the default is greedy.
GenerationOptions ReadParameters(const Field& parameters) {
  RefuseUnsupported(parameters, kUnsupported);
  const auto positive = [&](const char* key) {
    const std::optional<int> count = parameters[key].Int();
    if (count && *count < 1) parameters[key].Refuse(" must be positive, not ", *count);
    return count;
  };
  GenerationOptions options = {
      .max_tokens = positive("max_new_tokens"),
      .temperature = parameters["temperature"].Float().value_or(1),
      .top_k = parameters["top_k"].Int().value_or(0),
      .top_p = parameters["top_p"].Float().value_or(1),
      .min_p = 0,
      .repetition_penalty = parameters["repetition_penalty"].Float().value_or(1),
      .frequency_penalty = parameters["frequency_penalty"].Float().value_or(0),
      .seed = parameters["seed"].Bits(),
      .stop = parameters["stop"].Texts(),
      .logprobs = parameters["top_n_tokens"].Int(),
      .kept_prompt_tokens = positive("truncate"),
      .include_stop_string = true,
      .names = {.prompt = "inputs", .max_tokens = "max_new_tokens", .logprobs = "top_n_tokens"},
  };
  const bool shapes_sampling = options.temperature != 1 || options.top_k > 0 || options.top_p < 1;
  if (!parameters["do_sample"].Bool().value_or(false) && !shapes_sampling) options.temperature = 0;
  return options;
}

}  // namespace

absl::StatusOr<Query> TgiGenerate(TgiRoute route, const Intake& intake, const Body& body,
                                  const MemoryCheck& check) {
  const Field parameters = body["parameters"];
  const auto is_set = [](const Field& field) { return field.Bool().value_or(false); };
  body["inputs"].Require();
  std::string inputs = body["inputs"].Text().value_or("");
  GenerationOptions options = ReadParameters(parameters);
  const bool scores_prompt = is_set(parameters["decoder_input_details"]);
  TgiReply::Form form = {.streams = route == TgiRoute::kRoot ? is_set(body["stream"])
                                                             : route == TgiRoute::kGenerateStream,
                         .is_in_list = route == TgiRoute::kRoot,
                         .has_details = is_set(parameters["details"]) || scores_prompt,
                         .prefix = is_set(parameters["return_full_text"]) ? inputs : ""};
  if (scores_prompt) options.prompt_logprobs = 0;
  if (scores_prompt && form.streams) {
    parameters["decoder_input_details"].Refuse(" has no place in a stream; use /generate");
  }
  RETURN_IF_ERROR(body.status());

  Query query = {.streams = form.streams, .reply_bytes = std::ssize(form.prefix)};
  ASSIGN_OR_RETURN(query.choices, intake.Prepare(TextPrompt{std::move(inputs)}, options, check));
  const Request& request = query.choices.front().request;
  query.logprobs_bytes = ExpectedLogprobsBytes(request, form.has_details && !form.streams);
  query.reply = std::make_unique<TgiReply>(*intake.model().tokenizer, std::move(form), request);
  return query;
}

JsonObject TgiInfo(const Service& service) {
  const Intake& intake = service.intake();
  const RequestPolicy& policy = intake.policy();
  const int max_total_tokens = intake.limits().max_model_len;
  return JsonObject()
      .Add("model_id", intake.model().name)
      .Add("model_sha", nullptr)
      .Add("model_pipeline_tag", "text-generation")
      .Add("max_concurrent_requests", policy.max_concurrent_requests.value_or(kMaxWaitingRequests))
      .Add("max_best_of", 1)
      .Add("max_stop_sequences", policy.max_stop_strings)
      .Add("max_input_tokens",
           std::min(policy.max_input_tokens.value_or(INT32_MAX), max_total_tokens - 1))
      .Add("max_total_tokens", max_total_tokens)
      .Add("max_batch_total_tokens", service.engine().kv_capacity().num_tokens)
      .Add("max_client_batch_size", policy.max_prompts)
      .Add("validation_workers", Service::kNumPoolThreads)
      .Add("router", "lockstep")
      .Add("version", Release())
      .Add("sha", nullptr)
      .Add("docker_label", nullptr);
}

HttpError TgiError(const absl::Status& error, int usual_status) {
  const char* type = usual_status < 500 ? "validation" : "generation";
  if (usual_status == 429 || usual_status == 503) type = "overloaded";
  const JsonText body = JsonObject().Add("error", error.message()).Add("error_type", type);
  return {usual_status == 400 ? 422 : usual_status, std::string(body.text())};
}

}  // namespace lockstep
