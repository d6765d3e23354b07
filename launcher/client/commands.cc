#include "launcher/client/commands.h"

#include <cstdlib>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include <CLI/CLI.hpp>
#include <absl/strings/ascii.h>

#include "launcher/client/bench/bench.h"
#include "launcher/client/client.h"
#include "launcher/client/endpoint_file.h"
#include "launcher/client/status_report.h"
#include "worker/base/console.h"
#include "worker/base/status.h"
#include "worker/flags/key_variables.h"

namespace lockstep {
namespace {

void AddSamplingFlags(CLI::App& command, SamplingFlags& flags) {
  const auto add = [&](const char* name, auto& value, const char* help) {
    return command.add_option(name, value, help)->group("Sampling (defaults are the model's)");
  };
  add("--max-tokens", flags.max_tokens, "The most tokens in an answer");
  add("--temperature", flags.temperature, "0 takes the likeliest token");
  add("--top-k", flags.top_k, "Keep this many of the likeliest tokens; 0 keeps all");
  add("--top-p", flags.top_p, "Keep the likeliest tokens up to this much probability");
  add("--min-p", flags.min_p, "Drop tokens less likely than this share of the likeliest");
  add("--repetition-penalty", flags.repetition_penalty, "Above 1, discourages any repeat");
  add("--frequency-penalty", flags.frequency_penalty, "Lowers a logit for each use of its token");
  add("--presence-penalty", flags.presence_penalty, "Lowers a logit once its token is used");
  add("--seed", flags.seed, "Makes the answer repeatable");
  const CLI::Option* stop =
      add("--stop", flags.stop, "End the answer before this text; may be repeated")
          ->allow_extra_args(false);
  command.add_flag("--ignore-eos", flags.ignore_eos, "Go on past the model's end of text")
      ->group(stop->get_group());
}

void AddChatFlags(CLI::App& command, ChatOptions& options) {
  command.add_option("--system", options.system, "A system message to start the conversation");
  AddSamplingFlags(command, options.sampling);
}

void AddBenchFlags(CLI::App& command, BenchOptions& options) {
  const auto add = [&](const char* name, auto& value, const char* help) {
    return command.add_option(name, value, help)
        ->check(CLI::Range(1, std::numeric_limits<int>::max()).description(""));
  };
  add("--prompt-tokens", options.prompt_tokens, "Random tokens in a prompt")->capture_default_str();
  add("--output-tokens", options.output_tokens, "Tokens in an answer")->capture_default_str();
  command
      .add_option("--shared-prefix-tokens", options.shared_prefix_tokens,
                  "Tokens that all prompts start with")
      ->check(CLI::Range(0, std::numeric_limits<int>::max()).description(""))
      ->capture_default_str();
  add("--concurrency", options.concurrency,
      "Requests under way at once; by default 1, or with a rate, any number");
  command.add_option(
      "--request-rate", options.request_rate,
      "Requests a second, arriving at random; by default each follows the end of another");
  add("--requests", options.requests,
      "Requests in all; by default 4 times the concurrency, or 10 seconds' worth");
  command.add_option("--seed", options.seed, "Makes the prompts and their arrivals repeatable");
  command.add_flag("--no-warm-up", options.skips_warm_up, "Send no untimed request first");
  add("--timeout", options.timeout_seconds, "Seconds that the server may stay silent")
      ->capture_default_str();
  CLI::Option* url =
      command
          .add_option("--url", options.url,
                      "Measure an OpenAI-style server, such as http://127.0.0.1:8000")
          ->type_name("URL")
          ->excludes("--server")
          ->excludes("--endpoint-file");
  command
      .add_option("--model", options.model,
                  "The model's name there; by default the first that it lists")
      ->type_name("NAME")
      ->needs(url);
  command.add_flag("--json", options.json, "Print one JSON object");
}

struct StatusOptions {
  bool json = false;
};

void AddStatusFlags(CLI::App& command, StatusOptions& options) {
  command.add_flag("--json", options.json, "Print one JSON object");
}

absl::Status ShowStatus(const ServerAccess& access, const StatusOptions& options) {
  ASSIGN_OR_RETURN(const auto client, Client::Create(access));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, client->GetStatus());
  return Print(options.json ? StatusJson(status) : StatusTable(status));
}

struct AccessFlags {
  std::string server = "127.0.0.1:50051";
  std::optional<std::string> endpoint_file;
  std::string api_key;
  std::string ca_file;
};

void AddAccessFlags(CLI::App& command, AccessFlags& flags) {
  CLI::Option* server = command.add_option("--server", flags.server, "The server's gRPC address")
                            ->type_name("HOST:PORT")
                            ->capture_default_str();
  command
      .add_option("--endpoint-file", flags.endpoint_file,
                  "Read it, with any key and certificate, from a file of `serve`")
      ->type_name("FILE")
      ->excludes(server);
  command.add_option("--api-key", flags.api_key, "The server's key (default: LOCKSTEP_API_KEY)")
      ->type_name("KEY");
  command.add_option("--ssl-ca-certs", flags.ca_file, "Use TLS, and trust these PEM certificates")
      ->type_name("FILE");
}

// The first line that has any text, since a server's variable may hold several keys.
std::string FirstKey(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  return std::string(absl::StripTrailingAsciiWhitespace(text.substr(0, text.find('\n'))));
}

absl::StatusOr<ServerAccess> ChooseAccess(const AccessFlags& flags) {
  ServerAccess access = {.address = flags.server};
  if (flags.endpoint_file) {
    ASSIGN_OR_RETURN(access, ReadEndpointFile(*flags.endpoint_file));
  }
  access.ca_file = flags.ca_file;
  if (!flags.api_key.empty()) access.api_key = FirstKey(flags.api_key);
  for (const char* name : {kKeysVariable, kVllmKeysVariable}) {
    if (access.api_key.empty())
      access.api_key = FirstKey(absl::NullSafeStringView(std::getenv(name)));
  }
  return access;
}

template <typename Options>
void AddClientCommand(CLI::App& app, Command& chosen, const char* name, const char* help,
                      void (*add_flags)(CLI::App&, Options&),
                      absl::Status (*run)(const ServerAccess& access, const Options&)) {
  struct Flags {
    AccessFlags access;
    Options options;
  };
  const auto flags = std::make_shared<Flags>();

  CLI::App& command = *app.add_subcommand(name, help);
  AddAccessFlags(command, flags->access);
  add_flags(command, flags->options);

  command.callback([&chosen, flags, run] {
    chosen = [flags, run]() -> absl::Status {
      ASSIGN_OR_RETURN(const ServerAccess access, ChooseAccess(flags->access));
      return run(access, flags->options);
    };
  });
}

}  // namespace

void AddGenerateFlags(CLI::App& command, GenerateOptions& options) {
  command.add_option("--prompt", options.prompt, "What to say to the model")->required();
  CLI::Option* raw =
      command.add_flag("--raw", options.raw, "Continue the prompt as it is, not as a chat turn");
  command.add_flag("--json", options.json, "Print one JSON object, with token ids and logprobs");
  AddChatFlags(command, options.chat);
  raw->excludes("--system");
}

void AddClientCommands(CLI::App& app, Command& chosen) {
  AddClientCommand(app, chosen, "generate", "Ask a running server for one answer", AddGenerateFlags,
                   Generate);
  AddClientCommand(app, chosen, "chat", "Talk with a running server, a line for each turn",
                   AddChatFlags, Chat);
  AddClientCommand(app, chosen, "status", "Show a running server's ranks, memory and load",
                   AddStatusFlags, ShowStatus);
  AddClientCommand(app, chosen, "bench", "Measure a running server's latency and throughput",
                   AddBenchFlags, Bench);
}

}  // namespace lockstep
