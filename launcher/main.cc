// The `lockstep` command.

#include <iostream>

#include <CLI/CLI.hpp>

#include "launcher/client/commands.h"
#include "launcher/subcommands.h"
#include "worker/base/logging.h"
#include "worker/base/status.h"
#include "worker/flags.h"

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

int Main(int argc, char** argv) {
  CLI::App app("A tensor-parallel server for large language models.", "lockstep");
  app.require_subcommand(0, 1);
  JobOptions job;
  GenerateOptions request;
  PlanOptions plan_options;
  Command chosen;
  const auto add = [&](const char* name, const char* help, const auto& action) -> CLI::App& {
    CLI::App* command = app.add_subcommand(name, help);
    return *command->callback(
        [&chosen, command, action] { chosen = [=] { return action(FlagsToForward(*command)); }; });
  };

  CLI::App& run = add("run", "Start a model, answer one prompt, and stop",
                      [&](const auto& flags) { return Run({job, flags}, request); });
  AddEngineFlags(run, job);
  AddGenerateFlags(run, request);

  CLI::App& serve = add("serve", "Serve a model over gRPC",
                        [&](const auto& flags) { return Serve({job, flags}); });
  AddEngineFlags(serve, job);
  AddServerFlags(serve, job.server);

  CLI::App& plan = add("plan", "Show where each rank's memory would go, from config.json alone",
                       [&](const auto& /*flags*/) { return Plan(job, plan_options); });
  AddEngineFlags(plan, job);
  AddServerFlags(plan, job.server);  // So that a command line of `serve` can be planned as it is.
  AddPlanFlags(plan, plan_options);

  AddModelFlags(add("download", "Fetch a model into the cache, and print its folder",
                    [&](const auto& /*flags*/) { return Download(job.source); }),
                job.source);
  AddClientCommands(app, chosen);

  if (const auto exit_code = ParseCommandLine(app, argc, argv)) return *exit_code;
  if (!chosen) {
    std::cerr << app.help();
    return 2;
  }
  StartLogging(argv[0]);
  const absl::Status status = chosen();
  if (!status.ok()) std::cerr << absl::StrCat("lockstep: ", status.message(), "\n");
  return ExitCode(status);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) { return lockstep::Main(argc, argv); }
