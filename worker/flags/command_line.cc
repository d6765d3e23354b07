#include "worker/flags/command_line.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <utility>

#include <CLI/CLI.hpp>

#include "worker/base/status.h"
#include "worker/flags/read_launch.h"
#include "worker/flags/version_report.h"
#include "worker/flags/words.h"

namespace lockstep {
namespace {

CommandFlags OwnFlags(const CLI::App& command) {
  CommandFlags flags;
  for (const CLI::Option* option : command.get_options()) {
    const bool takes_value = option->get_items_expected_min() > 0;
    for (const std::string& name : option->get_lnames()) flags["--" + name] = takes_value;
    for (const std::string& name : option->get_snames()) flags["-" + name] = takes_value;
  }
  return flags;
}

// Only for --help to list: CLI11 is never given these words.
void Describe(CLI::App& command, const Flags& flags, Scope scope) {
  command.add_option_function<std::string>("MODEL", {}, "The same as --model")->type_name("");
  for (const Flag& flag : flags) {
    if (flag.help.empty() || !flag.IsIn(scope)) continue;
    std::string help = flag.help;
    for (const std::string& name : flag.names) {
      if (!name.starts_with("--")) absl::StrAppend(&help, " [", name, "]");
    }
    command.add_option_function<std::string>(flag.name(), {}, help)
        ->type_name(flag.value_name)
        ->group(flag.group);
  }
  command.footer(
      "The flags of vLLM, and those of text-generation-inference with their variables,\n"
      "work too: see docs/migrating.md.");
}

int Refuse(const CLI::App& app, absl::string_view message) {
  std::cerr << absl::StrCat(app.get_name(), ": ", message, "; see --help\n");
  return 2;
}

std::optional<int> Parse(CLI::App& app, std::vector<std::string> words) {
  std::ranges::reverse(words);  // As CLI11 wants them.
  try {
    app.parse(std::move(words));
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return error.get_exit_code() == 0 ? app.exit(error) : Refuse(app, error.what());
  }
}

// `command` is `app` or one of its subcommands, and has no scope unless it is about a job.
std::optional<int> ParseCommand(CLI::App& app, CLI::App& command, std::optional<Scope> scope,
                                std::span<const std::string> words, Launch& launch) {
  const Flags flags = scope ? AllFlags(launch.options) : Flags();
  absl::StatusOr<SortedWords> sorted = SortWords(words, flags, OwnFlags(command));
  if (!sorted.ok()) return Refuse(app, sorted.status().message());

  if (scope) Describe(command, flags, *scope);
  std::vector<std::string>& own = sorted->for_command;
  if (&command != &app) own.insert(own.begin(), command.get_name());
  if (const std::optional<int> exit_code = Parse(app, own); exit_code || !scope) return exit_code;

  const absl::Status status =
      ReadLaunch(std::move(sorted->settings), std::getenv, flags, *scope, launch);
  if (!status.ok()) {
    std::cerr << absl::StrCat(app.get_name(), ": ", status.message(), "\n");
    return 2;
  }
  ExportVariables(launch.options);
  return std::nullopt;
}

void AddVersionFlag(CLI::App& app) {
  app.set_version_flag("--version", VersionReport,
                       "Print the commit, the back ends and the libraries' versions");
}

}  // namespace

std::optional<int> ParseCommandLine(CLI::App& app, const std::map<std::string, Scope>& job_commands,
                                    int argc, char** argv, Launch& launch) {
  AddVersionFlag(app);
  if (argc < 2) return std::nullopt;
  const std::string first = argv[1];
  for (CLI::App* command : app.get_subcommands({})) {
    if (!command->check_name(first)) continue;
    std::optional<Scope> scope;
    if (job_commands.contains(first)) scope = job_commands.at(first);
    return ParseCommand(app, *command, scope, std::vector<std::string>(argv + 2, argv + argc),
                        launch);
  }
  // CLI11 would quote all that it does not expect, and there may be a key among it.
  if (first.find(' ') != first.npos) {
    return Refuse(app, QuotedName(first) + " is no command; give each word as its own argument");
  }
  return Parse(app, {first.substr(0, first.find('='))});
}

std::optional<int> ParseWorkerCommandLine(int argc, char** argv, Launch& launch) {
  CLI::App app("One rank of a lockstep server. Start it with mpirun, or alone.", "lockstep-worker");
  AddVersionFlag(app);
  return ParseCommand(app, app, Scope::kWorker, std::vector<std::string>(argv + 1, argv + argc),
                      launch);
}

}  // namespace lockstep
