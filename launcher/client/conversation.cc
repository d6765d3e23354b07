#include "launcher/client/conversation.h"

#include <unistd.h>

#include <iostream>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include "launcher/client/client.h"
#include "worker/base/console.h"
#include "worker/base/json.h"
#include "worker/base/status.h"
#include "worker/base/utf8.h"

namespace lockstep {
namespace {

absl::Status CheckUtf8(absl::string_view name, absl::string_view text) {
  if (IsUtf8(text)) return absl::OkStatus();
  return InvalidArgument(name, " is not valid UTF-8; convert it first, as with iconv");
}

absl::Status CheckChatOptions(const ChatOptions& options) {
  for (const std::string& stop : options.sampling.stop) RETURN_IF_ERROR(CheckUtf8("--stop", stop));
  return CheckUtf8("--system", options.system.value_or(""));
}

absl::Status CheckSupportsChat(Client& client, absl::string_view way_out) {
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client.GetStatus());
  if (status.supports_chat()) return absl::OkStatus();
  return InvalidArgument(status.model(), " has no usable chat template; ", way_out);
}

void AddMessage(v1::GenerateRequest& request, const char* role, absl::string_view content) {
  v1::ChatMessage& message = *request.add_messages();
  message.set_role(role);
  message.set_content(content.data(), content.size());
}

// All but the user's words.
v1::GenerateRequest StartRequest(const ChatOptions& options) {
  v1::GenerateRequest request;
  if (options.system) AddMessage(request, "system", *options.system);

  const SamplingFlags& flags = options.sampling;
  v1::SamplingParams& sampling = *request.mutable_sampling();
  if (flags.max_tokens) sampling.set_max_tokens(*flags.max_tokens);
  if (flags.temperature) sampling.set_temperature(*flags.temperature);
  if (flags.top_k) sampling.set_top_k(*flags.top_k);
  if (flags.top_p) sampling.set_top_p(*flags.top_p);
  if (flags.min_p) sampling.set_min_p(*flags.min_p);
  if (flags.repetition_penalty) sampling.set_repetition_penalty(*flags.repetition_penalty);
  if (flags.frequency_penalty) sampling.set_frequency_penalty(*flags.frequency_penalty);
  if (flags.presence_penalty) sampling.set_presence_penalty(*flags.presence_penalty);
  if (flags.seed) sampling.set_seed(*flags.seed);
  sampling.mutable_stop()->Assign(flags.stop.begin(), flags.stop.end());
  sampling.set_ignore_eos(flags.ignore_eos);
  return request;
}

// Prints the answer's text as it comes, and returns it.
absl::StatusOr<std::string> PrintAnswer(Client& client, const v1::GenerateRequest& request) {
  std::string text;
  absl::Status status = client.Stream(request, [&](const v1::GenerateResponse& piece) {
    text += piece.text();
    return Print(piece.text());
  });
  // An error, too, starts on a line of its own.
  if (status.ok() || !text.empty()) status.Update(Print("\n"));
  RETURN_IF_ERROR(status);
  return text;
}

std::string AnswerJson(const v1::GenerateResponse& answer) {
  Json logprobs = Json::array();
  for (const v1::ScoredToken& token : answer.logprobs()) logprobs.push_back(token.logprob());
  const bool stopped = answer.finish_reason() == v1::FINISH_REASON_STOP;
  return ToJsonLine({{"text", answer.text()},
                     {"prompt_token_ids", answer.prompt_token_ids()},
                     {"token_ids", answer.token_ids()},
                     {"logprobs", logprobs},
                     {"finish_reason", stopped ? "stop" : "length"}}) +
         '\n';
}

// The next line that is not blank, or nothing at the end of the input.
std::optional<std::string> ReadTurn() {
  const bool interactive = isatty(STDIN_FILENO);
  while (true) {
    if (interactive) std::cerr << "> ";
    std::string line;
    if (!std::getline(std::cin, line)) {
      if (interactive) std::cerr << '\n';
      return std::nullopt;
    }
    const absl::string_view turn = absl::StripSuffix(absl::StripPrefix(line, "\uFEFF"), "\r");
    if (!absl::StripAsciiWhitespace(turn).empty()) return std::string(turn);
  }
}

// Leaves `history` as it was unless the turn is answered.
absl::Status TakeTurn(Client& client, v1::GenerateRequest& history, absl::string_view turn) {
  RETURN_IF_ERROR(CheckUtf8("the line", turn));
  v1::GenerateRequest request = history;
  AddMessage(request, "user", turn);
  ASSIGN_OR_RETURN(const std::string answer, PrintAnswer(client, request));
  AddMessage(request, "assistant", answer);
  history = std::move(request);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckGenerateOptions(const GenerateOptions& options) {
  if (options.prompt.empty()) return InvalidArgument("--prompt is empty; give it some text");
  RETURN_IF_ERROR(CheckUtf8("--prompt", options.prompt));
  return CheckChatOptions(options.chat);
}

absl::Status Generate(const ServerAccess& access, const GenerateOptions& options) {
  RETURN_IF_ERROR(CheckGenerateOptions(options));
  ASSIGN_OR_RETURN(const auto client, Client::Create(access));

  v1::GenerateRequest request = StartRequest(options.chat);
  if (options.raw) {
    request.set_prompt(options.prompt);
  } else {
    RETURN_IF_ERROR(CheckSupportsChat(*client, "pass --raw to have it continue the prompt"));
    AddMessage(request, "user", options.prompt);
  }
  if (!options.json) return PrintAnswer(*client, request).status();

  request.mutable_sampling()->set_logprobs(0);
  ASSIGN_OR_RETURN(const v1::GenerateResponse answer, client->Generate(request));
  return Print(AnswerJson(answer));
}

absl::Status Chat(const ServerAccess& access, const ChatOptions& options) {
  RETURN_IF_ERROR(CheckChatOptions(options));
  ASSIGN_OR_RETURN(const auto client, Client::Create(access));
  RETURN_IF_ERROR(CheckSupportsChat(*client, "use `lockstep generate --raw`"));

  v1::GenerateRequest history = StartRequest(options);
  while (const std::optional<std::string> turn = ReadTurn()) {
    const absl::Status status = TakeTurn(*client, history, *turn);
    if (absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status)) {
      std::cerr << "lockstep: turn refused: " << status.message() << '\n';
    } else {
      RETURN_IF_ERROR(status);
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
