// POST /v1/chat/completions.

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <absl/random/random.h>

#include "worker/api/routes/openai.h"
#include "worker/api/routes/openai_reply.h"
#include "worker/text/chat/reply_parser.h"

namespace lockstep {
namespace {

constexpr Unsupported kUnsupported[] = {
    {"echo", "false"},
    {"chat_template"},
    {"functions"},
    {"function_call", R"("none")"},
    {"modalities", R"(["text"])"},
    {"audio"},
    {"web_search_options"},
    {"mm_processor_kwargs", "{}"},
    {"thinking_token_budget"},
};

// Mistral's templates take back only nine letters and digits.
std::string NewCallId(ToolFormat format) {
  constexpr absl::string_view kSymbols =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
  thread_local absl::BitGen random;
  std::string id(format == ToolFormat::kMistral ? 9 : 24, ' ');
  std::ranges::generate(
      id, [&] { return kSymbols[absl::Uniform<size_t>(random, 0, kSymbols.size())]; });
  return format == ToolFormat::kMistral ? id : "call_" + id;
}

class ChatWriter final : public ChoiceWriter {
 public:
  struct Options {
    ReplyParser::Options parsing;
    TokenNamer namer;
    bool streams;
    bool has_logprobs;
    bool shows_reasoning;
  };

  explicit ChatWriter(const Options& options) : options_(options), parser_(options.parsing) {}

  void Add(const AnswerChunk& chunk) override {
    Merge(parser_.Push(chunk.text));
    if (chunk.ending) Merge(parser_.Flush());
    if (chunk.token && options_.has_logprobs)
      logprobs_.Add(ChatLogprob(options_.namer, *chunk.token));
  }

  void TakeInto(JsonObject& choice) override {
    const ReplyDelta parts = std::exchange(parts_, {});
    JsonObject message;
    if (!options_.streams) message.Add("role", "assistant");
    const bool has_other_parts = !parts.reasoning.empty() || !parts.tool_calls.empty();
    message.Add("content", parts.content.empty() && has_other_parts ? JsonText(nullptr)
                                                                    : JsonText(parts.content));
    if (!parts.reasoning.empty()) {
      message.Add("reasoning", parts.reasoning).Add("reasoning_content", parts.reasoning);
    }
    if (!parts.tool_calls.empty()) {
      JsonList calls;
      for (const ToolCallDelta& call : parts.tool_calls) calls.Add(Describe(call));
      message.Add("tool_calls", calls);
    }
    choice.Add(options_.streams ? "delta" : "message", message)
        .Add("logprobs", options_.has_logprobs
                             ? JsonText(JsonObject().Add("content", std::exchange(logprobs_, {})))
                             : JsonText(nullptr));
    text_bytes_ = 0;
  }

  bool called_tools() const override { return called_tools_; }

  Reply::Size draft_size() const override {
    return {static_cast<int64_t>(text_bytes_ + parser_.held_bytes()) + logprobs_.bytes(),
            logprobs_.bytes()};
  }

 private:
  void Merge(const ReplyDelta& delta) {
    if (options_.shows_reasoning) parts_.reasoning += delta.reasoning;
    parts_.content += delta.content;
    text_bytes_ += delta.reasoning.size() + delta.content.size();
    for (const ToolCallDelta& call : delta.tool_calls) {
      called_tools_ = true;
      text_bytes_ += call.name.size() + call.arguments.size();
      if (!parts_.tool_calls.empty() && parts_.tool_calls.back().index == call.index) {
        parts_.tool_calls.back().arguments += call.arguments;
      } else {
        parts_.tool_calls.push_back(call);
      }
    }
  }

  JsonObject Describe(const ToolCallDelta& call) const {
    JsonObject entry;
    JsonObject function;
    if (options_.streams) entry.Add("index", call.index);
    if (!call.name.empty()) {
      entry.Add("id", NewCallId(options_.parsing.format.tools)).Add("type", "function");
      function.Add("name", call.name);
    }
    return entry.Add("function", function.Add("arguments", call.arguments));
  }

  const Options options_;
  ReplyParser parser_;
  ReplyDelta parts_;
  size_t text_bytes_ = 0;
  JsonList logprobs_;
  bool called_tools_ = false;
};

// Forcing a call, or holding one to a schema, would need a grammar in the sampler.
ToolFormat ChooseToolFormat(const Body& body, const ServedModel& model) {
  const Field choice = body["tool_choice"];
  const Field tools = body["tools"];
  if (choice.is_text() && choice.Text() == "none") return ToolFormat::kNone;
  if (!choice.IsNeutral(R"("auto")")) {
    choice.Refuse(R"( can only be "auto" or "none"; forcing a call is not supported)");
  }
  if (tools.size() == 0) return ToolFormat::kNone;
  for (size_t i = 0; i < tools.size(); ++i) {
    constexpr Unsupported kStrict[] = {{"strict", "false"}};
    RefuseUnsupported(tools.At(i)["function"], kStrict);
  }
  if (model.reply_format.tools == ToolFormat::kNone) {
    tools.Refuse(" cannot be used, since the chat template of ", model.name,
                 " writes tool calls in no form that we can read; start the server with "
                 "--chat-template or --tool-call-parser");
  }
  return model.reply_format.tools;
}

GenerationOptions ReadChatOptions(const Body& body) {
  GenerationOptions options = ReadSharedOptions(body);
  options.names.prompt = "messages";
  options.names.logprobs = "top_logprobs";
  const int num_top = body["top_logprobs"].Int().value_or(0);
  if (body["logprobs"].Bool().value_or(false)) {
    options.logprobs = num_top;
  } else if (num_top != 0) {
    body["top_logprobs"].Refuse(" needs logprobs to be true");
  }
  return options;
}

}  // namespace

absl::StatusOr<Query> Chat(const Intake& intake, const Body& body, const std::string& id,
                           const MemoryCheck& check) {
  const ServedModel& model = intake.model();
  RETURN_IF_ERROR(CheckModelName(model, body["model"].Text().value_or("")));
  RefuseUnsupported(body.root(), kUnsupported);
  AnswerForm form = AnswerForm::Read(AnswerForm::Kind::kChat, body, model, id);
  GenerationOptions options = ReadChatOptions(body);
  const ReplyFormat format = {ChooseToolFormat(body, model), model.reply_format.reasoning};
  ChatWriter::Options writing = {
      .parsing = {.format = format,
                  .single_call = !body["parallel_tool_calls"].Bool().value_or(true)},
      .namer = form.namer,
      .streams = form.streams,
      .has_logprobs = options.logprobs.has_value(),
      .shows_reasoning = body["include_reasoning"].Bool().value_or(true)};
  const bool add_special_tokens = body["add_special_tokens"].Bool().value_or(false);
  RETURN_IF_ERROR(body.status());

  ASSIGN_OR_RETURN(TextPrompt prompt, RenderChat(model, body.json(), check));
  prompt.add_special_tokens = add_special_tokens;
  writing.parsing.starts_in_reasoning = EndsInReasoning(prompt.text, format.reasoning);
  for (const absl::string_view marker : Markers(format)) {
    if (const auto token = model.tokenizer->Find(marker))
      options.kept_special_tokens.push_back(*token);
  }
  ASSIGN_OR_RETURN(std::vector<Generation> choices,
                   intake.Prepare(std::move(prompt), options, check));
  std::vector<std::unique_ptr<ChoiceWriter>> writers(choices.size());
  std::ranges::generate(writers, [&] { return std::make_unique<ChatWriter>(writing); });
  return MakeOpenAiQuery(intake, options, std::move(form), std::move(choices), std::move(writers));
}

}  // namespace lockstep
