// The `lockstep` command.

#include <fcntl.h>
#include <unistd.h>

#include <iostream>
#include <map>
#include <string>

#include <CLI/CLI.hpp>

#include "launcher/client/commands.h"
#include "launcher/subcommands.h"
#include "worker/base/logging.h"
#include "worker/base/status.h"
#include "worker/flags/command_line.h"

namespace lockstep {
namespace {

void AddPlanFlags(CLI::App& command, PlanOptions& options) {
  command
      .add_option("--gpu", options.gpu_names,
                  "Plan for any number of this card, such as A100-40GB, or for a list of cards "
                  "(default: this machine)")
      ->type_name("NAME[,NAME...]")
      ->take_last();
  command.add_option("--gpu-memory", options.gpu_sizes, "The same by size, such as 24GiB")
      ->type_name("SIZE[,SIZE...]")
      ->take_last();
  command.add_flag("--compare", options.compare, "Also plan for each weight format, side by side");
  command.add_flag("--json", options.json, "Print one JSON object");
}

void AddBatchFlags(CLI::App& command, BatchOptions& options) {
  command.add_option("-i,--input-file", options.input, "Requests, in OpenAI's batch format")
      ->type_name("REQUESTS.jsonl")
      ->required();
  command
      .add_option("-o,--output-file", options.output,
                  "Where results are appended; requests that have one there are skipped")
      ->type_name("RESULTS.jsonl")
      ->required();
}

// Or the next file to be opened would take a closed one's number, and get what is meant for it.
void FillClosedStreams() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

int Main(int argc, char** argv) {
  FillClosedStreams();
  CLI::App app("A tensor-parallel server for large language models.", "lockstep");
  app.require_subcommand(0, 1);
  Launch launch;
  GenerateOptions request;
  PlanOptions plan_options;
  BatchOptions batch_options;
  bool doctor_json = false;
  Command chosen;
  std::map<std::string, Scope> job_commands;
  const auto add = [&](const char* name, Scope scope, const char* help, const Command& action) {
    job_commands[name] = scope;
    return app.add_subcommand(name, help)->callback([&chosen, action] { chosen = action; });
  };

  AddGenerateFlags(*add("run", Scope::kEngine, "Start a model, answer one prompt, and stop",
                        [&] { return Run(launch, request); }),
                   request);
  add("serve", Scope::kServer, "Serve a model over HTTP and gRPC", [&] { return Serve(launch); });
  AddBatchFlags(*add("batch", Scope::kBatch, "Answer a file of requests, or what is left of it",
                     [&] { return Batch(launch, batch_options); }),
                batch_options);
  // With the server's flags, so that a command line of `serve` can be planned as it is.
  AddPlanFlags(
      *add("plan", Scope::kServer, "Show where each rank's memory would go, from config.json alone",
           [&] { return Plan(launch, plan_options); }),
      plan_options);
  add("doctor", Scope::kServer, "Check the hosts that a job would run on; MODEL is optional", [&] {
    return Doctor(launch, doctor_json);
  })->preparse_callback([&](size_t) {
      launch.options.doctor = true;
    })->add_flag("--json", doctor_json, "Print one JSON object");
  add("download", Scope::kModel, "Fetch a model into the cache, and print its folder",
      [&] { return Download(launch.options.source); });
  AddClientCommands(app, chosen);

  if (const auto exit_code = ParseCommandLine(app, job_commands, argc, argv, launch)) {
    return *exit_code;
  }
  if (!chosen) {
    std::cerr << app.help();
    return 2;
  }
  StartLogging(argv[0]);
  const absl::Status status = InUsersTerms(chosen(), launch);
  if (!status.ok()) std::cerr << absl::StrCat("lockstep: ", status.message(), "\n");
  return ExitCode(status);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return lockstep::Main(argc, argv); }
