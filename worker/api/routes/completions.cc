// POST /v1/completions.

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include "worker/api/routes/openai.h"
#include "worker/api/routes/openai_reply.h"
#include "worker/base/utf8.h"

namespace lockstep {
namespace {

constexpr int kDefaultMaxTokens = 16;
constexpr Unsupported kUnsupported[] = {{"suffix"}, {"prompt_embeds"}};

int64_t CountCharacters(absl::string_view bytes) {
  return std::ssize(bytes) - std::ranges::count_if(bytes, IsContinuationByte);
}

class CompletionWriter final : public ChoiceWriter {
 public:
  CompletionWriter(const TokenNamer& namer, const GenerationOptions& options)
      : namer_(namer), skips_special_tokens_(options.skip_special_tokens) {
    if (options.logprobs) logprobs_.emplace(namer);
  }

  // The answer then starts with the prompt, and its logprobs with those of the prompt.
  void Echo(const std::string& text, TokenId first_token) {
    text_ = text;
    scores_prompt_ = logprobs_.has_value();
    if (scores_prompt_) logprobs_->AddUnscored(first_token, PassPromptToken(first_token));
  }

  void AddPromptScore(const ScoredToken& token) override {
    if (scores_prompt_) logprobs_->Add(token, PassPromptToken(token.token));
  }

  void Add(const AnswerChunk& chunk) override {
    if (std::exchange(scores_prompt_, false)) offset_ = CountCharacters(text_);
    text_ += chunk.text;
    if (!logprobs_ || !chunk.token) return;
    logprobs_->Add(*chunk.token, offset_);
    if (!skips_special_tokens_ || !IsSpecial(chunk.token->token)) {
      offset_ += CountCharacters(namer_.Bytes(chunk.token->token));
    }
  }

  void TakeInto(JsonObject& choice) override {
    choice.Add("text", std::exchange(text_, {}))
        .Add("logprobs", logprobs_ ? JsonText(logprobs_->Take()) : JsonText(nullptr));
  }

  Reply::Size draft_size() const override {
    const int64_t logprobs_bytes = logprobs_ ? logprobs_->bytes() : 0;
    return {std::ssize(text_) + logprobs_bytes, logprobs_bytes};
  }

 private:
  bool IsSpecial(TokenId id) const { return namer_.tokenizer && namer_.tokenizer->IsSpecial(id); }

  // Returns the token's offset. What the tokenizer added, a BOS or a space, takes no room.
  int64_t PassPromptToken(TokenId id) {
    const absl::string_view rest = absl::string_view(text_).substr(num_bytes_passed_);
    absl::string_view bytes = namer_.Bytes(id);
    if (!absl::StartsWith(rest, bytes)) bytes = IsSpecial(id) ? "" : absl::StripPrefix(bytes, " ");
    const absl::string_view passed = rest.substr(0, bytes.size());
    num_bytes_passed_ += passed.size();
    return std::exchange(offset_, offset_ + CountCharacters(passed));
  }

  const TokenNamer namer_;
  const bool skips_special_tokens_;
  std::string text_;
  std::optional<CompletionLogprobs> logprobs_;
  bool scores_prompt_ = false;
  size_t num_bytes_passed_ = 0;
  int64_t offset_ = 0;  // Of the next token, in characters.
};

// A string, a list of ids, or a list of either.
std::vector<Prompt> ReadPrompts(const Body& body, int max_prompts) {
  const bool add_special_tokens = body["add_special_tokens"].Bool().value_or(true);
  const auto read = [&](const Field& one) -> Prompt {
    one.Require();
    if (one.is_list()) return one.TokenIds();
    if (!one.is_text()) one.Refuse(" must be a string or a list of token ids");
    return TextPrompt{one.Text().value_or(""), add_special_tokens};
  };
  const Field field = body["prompt"];
  std::vector<Prompt> prompts;
  if (field.size() == 0 || field.At(0).is_number()) {
    prompts.push_back(read(field));
  } else if (std::cmp_greater(field.size(), max_prompts)) {
    field.Refuse(" has ", field.size(), " prompts; the most allowed is ", max_prompts);
  } else {
    for (size_t i = 0; i < field.size(); ++i) prompts.push_back(read(field.At(i)));
  }
  return prompts;
}

}  // namespace

absl::StatusOr<Query> Complete(const Intake& intake, const Body& body, const std::string& id,
                               const MemoryCheck& check) {
  const ServedModel& model = intake.model();
  RETURN_IF_ERROR(CheckModelName(model, body["model"].Text().value_or("")));
  RefuseUnsupported(body.root(), kUnsupported);
  std::vector<Prompt> prompts = ReadPrompts(body, intake.policy().max_prompts);
  AnswerForm form = AnswerForm::Read(AnswerForm::Kind::kCompletion, body, model, id);
  const bool echoes = body["echo"].Bool().value_or(false);
  GenerationOptions options = ReadSharedOptions(body);
  options.default_max_tokens = kDefaultMaxTokens;
  options.logprobs = body["logprobs"].Int();
  if (echoes && !options.prompt_logprobs) options.prompt_logprobs = options.logprobs;
  if (prompts.size() > 1 && std::ssize(prompts) * options.num_choices > kMaxChoices) {
    body["n"].Refuse(" times the number of prompts must be at most ", kMaxChoices);
  }
  RETURN_IF_ERROR(body.status());

  std::vector<Generation> choices;
  std::vector<std::unique_ptr<ChoiceWriter>> writers;
  int64_t held_bytes = 0;
  int64_t echo_bytes = 0;
  for (Prompt& prompt : prompts) {
    std::optional<std::string> echo;
    if (const auto* text = std::get_if<TextPrompt>(&prompt); echoes && text != nullptr) {
      if (!options.kept_prompt_tokens) echo = text->text;
    }
    const MemoryCheck check_rest = OnTopOf(held_bytes + echo_bytes, check);
    ASSIGN_OR_RETURN(std::vector<Generation> own,
                     intake.Prepare(std::move(prompt), options, check_rest));
    const std::vector<TokenId>& ids = own.front().request.prompt;
    if (echoes && !echo) {
      ASSIGN_OR_RETURN(echo, DecodeTokens(model, intake.limits(), "echo", ids,
                                          /*skip_special_tokens=*/false, check_rest));
    }
    held_bytes += std::ssize(own) * own.front().held_bytes;
    if (echo) echo_bytes += std::ssize(own) * std::ssize(*echo);
    RETURN_IF_ERROR(check(held_bytes + echo_bytes));

    for (Generation& choice : own) {
      auto writer = std::make_unique<CompletionWriter>(form.namer, options);
      if (echo) writer->Echo(*echo, choice.request.prompt.front());
      writers.push_back(std::move(writer));
      choices.push_back(std::move(choice));
    }
  }
  Query query =
      MakeOpenAiQuery(intake, options, std::move(form), std::move(choices), std::move(writers));
  query.reply_bytes += echo_bytes;
  return query;
}

}  // namespace lockstep
