#include "worker/api/routes/openai_reply.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <absl/time/clock.h>

namespace lockstep {
namespace {

using Kind = AnswerForm::Kind;

class OpenAiReply final : public Reply {
 public:
  OpenAiReply(const ServedModel& model, AnswerForm form) : model_(model), form_(std::move(form)) {}

  // A prompt counts once in the usage, however many choices it has.
  void AddChoice(const Request& request, bool is_prompts_first,
                 std::unique_ptr<ChoiceWriter> writer) {
    Choice& choice = choices_.emplace_back(Choice{std::move(writer), is_prompts_first});
    if (is_prompts_first) num_prompt_tokens_ += std::ssize(request.prompt);
    if (form_.has_token_ids) choice.prompt = request.prompt;
    if (form_.has_prompt_logprobs) choice.prompt_logprobs.Add(nullptr);
  }

  void AddPromptScore(int index, const ScoredToken& token) override {
    Choice& choice = choices_[index];
    choice.writer->AddPromptScore(token);
    if (form_.has_prompt_logprobs) choice.prompt_logprobs.Add(PromptLogprob(form_.namer, token));
    Recount(choice);
  }

  void Add(int index, const AnswerChunk& chunk) override {
    Choice& choice = choices_[index];
    choice.writer->Add(chunk);
    if (chunk.token) ++num_completion_tokens_;
    if (chunk.token && form_.has_token_ids) choice.token_ids.Add(chunk.token->token);
    choice.ending = chunk.ending;
    if (chunk.ending && choice.is_prompts_first) num_cached_tokens_ += chunk.ending->cached_tokens;
    latest_ = index;
    Recount(choice);
  }

  absl::Cord Take(bool is_last) override {
    if (!form_.streams) return JsonText(WholeAnswer()).text();
    absl::Cord events = NextEvents(latest_);
    if (!is_last) return events;
    if (form_.has_usage_event) events.Append(Event(Envelope({}).Add("usage", Usage())));
    events.Append("data: [DONE]\n\n");
    return events;
  }

  Size draft_size() const override { return draft_size_; }

 private:
  struct Choice {
    std::unique_ptr<ChoiceWriter> writer;
    bool is_prompts_first;
    bool has_begun = false;
    std::optional<Ending> ending;
    std::vector<TokenId> prompt;
    JsonList prompt_logprobs;
    JsonList token_ids;
    Size counted = {};
  };

  void Recount(Choice& choice) {
    Size size = choice.writer->draft_size();
    size.bytes += choice.prompt_logprobs.bytes() + choice.token_ids.bytes();
    size.logprobs_bytes += choice.prompt_logprobs.bytes();
    draft_size_.bytes += size.bytes - choice.counted.bytes;
    draft_size_.logprobs_bytes += size.logprobs_bytes - choice.counted.logprobs_bytes;
    choice.counted = size;
  }

  JsonObject WholeAnswer() {
    JsonList choices;
    for (int index = 0; index < std::ssize(choices_); ++index) {
      JsonObject choice = TakeChoice(index);
      if (form_.kind == Kind::kCompletion) TakePrompt(index, choice);
      choices.Add(choice);
    }
    JsonObject answer = Envelope(choices).Add("usage", Usage());
    if (form_.kind == Kind::kChat) TakePrompt(0, answer);
    return answer;
  }

  // A chat's role waits for its first token, since benchmarks time the first event.
  absl::Cord NextEvents(int index) {
    const auto envelope = [this](const JsonObject& choice) {
      JsonObject event = Envelope(JsonList().Add(choice));
      if (form_.has_usage_in_every_event) event.Add("usage", Usage());
      return event;
    };
    absl::Cord events;
    JsonObject choice = TakeChoice(index);
    const bool is_first = !std::exchange(choices_[index].has_begun, true);
    if (is_first && form_.kind == Kind::kCompletion) TakePrompt(index, choice);
    if (is_first && form_.kind == Kind::kChat) {
      JsonObject role =
          envelope(JsonObject()
                       .Add("index", index)
                       .Add("delta", JsonObject().Add("role", "assistant").Add("content", ""))
                       .Add("logprobs", nullptr)
                       .Add("finish_reason", nullptr));
      TakePrompt(index, role);
      events = Event(role);
    }
    events.Append(Event(envelope(choice)));
    Recount(choices_[index]);
    return events;
  }

  JsonObject TakeChoice(int index) {
    Choice& choice = choices_[index];
    JsonObject out = JsonObject().Add("index", index);
    choice.writer->TakeInto(out);
    out.Add("finish_reason", FinishReasonOf(choice));
    if (choice.ending) out.Add("stop_reason", StopReasonOf(*choice.ending));
    if (form_.has_token_ids) out.Add("token_ids", std::exchange(choice.token_ids, {}));
    return out;
  }

  // vLLM puts these in each choice of a completion, but beside the choices of a chat.
  void TakePrompt(int index, JsonObject& out) {
    Choice& choice = choices_[index];
    if (form_.has_token_ids) out.Add("prompt_token_ids", std::span<const TokenId>(choice.prompt));
    if (form_.has_prompt_logprobs) {
      out.Add("prompt_logprobs", std::exchange(choice.prompt_logprobs, {}));
    }
  }

  static JsonText FinishReasonOf(const Choice& choice) {
    if (!choice.ending) return nullptr;
    if (choice.ending->reason == Ending::Reason::kLength) return "length";
    return choice.writer->called_tools() ? "tool_calls" : "stop";
  }

  // Which of the request's own stops it was.
  JsonText StopReasonOf(const Ending& ending) const {
    if (ending.reason == Ending::Reason::kStopString) return ending.stop_string;
    if (ending.reason == Ending::Reason::kLength ||
        std::ranges::binary_search(model_.generation.eos_token_ids, ending.stop_token)) {
      return nullptr;
    }
    return ending.stop_token;
  }

  JsonObject Envelope(const JsonList& choices) const {
    const char* chat_type = form_.streams ? "chat.completion.chunk" : "chat.completion";
    return JsonObject()
        .Add("id", form_.id)
        .Add("object", form_.kind == Kind::kChat ? chat_type : "text_completion")
        .Add("created", created_)
        .Add("model", model_.name)
        .Add("choices", choices);
  }

  JsonObject Usage() const {
    return JsonObject()
        .Add("prompt_tokens", num_prompt_tokens_)
        .Add("completion_tokens", num_completion_tokens_)
        .Add("total_tokens", num_prompt_tokens_ + num_completion_tokens_)
        .Add("prompt_tokens_details", JsonObject().Add("cached_tokens", num_cached_tokens_));
  }

  const ServedModel& model_;
  const AnswerForm form_;
  const int64_t created_ = absl::ToUnixSeconds(absl::Now());
  std::vector<Choice> choices_;
  int latest_ = 0;  // The choice that had the last chunk.
  Size draft_size_ = {};
  int64_t num_prompt_tokens_ = 0;
  int64_t num_completion_tokens_ = 0;
  int64_t num_cached_tokens_ = 0;
};

}  // namespace

AnswerForm AnswerForm::Read(Kind kind, const Body& body, const ServedModel& model,
                            const std::string& request_id) {
  const auto is_set = [](const Field& field) { return field.Bool().value_or(false); };
  const bool has_usage_event = is_set(body["stream_options"]["include_usage"]);
  return {.kind = kind,
          .id = absl::StrCat(kind == Kind::kChat ? "chatcmpl-" : "cmpl-", request_id),
          .namer = {model.tokenizer.get(), is_set(body["return_tokens_as_token_ids"])},
          .streams = is_set(body["stream"]),
          .has_usage_event = has_usage_event,
          .has_usage_in_every_event =
              has_usage_event && is_set(body["stream_options"]["continuous_usage_stats"]),
          .has_token_ids = is_set(body["return_token_ids"]),
          .has_prompt_logprobs = static_cast<bool>(body["prompt_logprobs"])};
}

Query MakeOpenAiQuery(const Intake& intake, const GenerationOptions& options, AnswerForm form,
                      std::vector<Generation> choices,
                      std::vector<std::unique_ptr<ChoiceWriter>> writers) {
  constexpr int64_t kBytesPerChoice = 512;
  const int64_t bytes_per_prompt_token = form.has_token_ids ? sizeof(TokenId) : 0;
  Query query = {.choices = std::move(choices), .streams = form.streams};
  auto reply = std::make_unique<OpenAiReply>(intake.model(), std::move(form));
  for (int index = 0; index < std::ssize(query.choices); ++index) {
    const Request& request = query.choices[index].request;
    reply->AddChoice(request, index % options.num_choices == 0, std::move(writers[index]));
    query.reply_bytes += kBytesPerChoice + bytes_per_prompt_token * std::ssize(request.prompt);
    query.logprobs_bytes +=
        ExpectedLogprobsBytes(request, options.logprobs.has_value() && !query.streams);
  }
  query.reply = std::move(reply);
  return query;
}

}  // namespace lockstep
