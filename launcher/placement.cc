#include "launcher/placement.h"

#include <filesystem>
#include <utility>

#include <glog/logging.h>

#include "worker/backend/gpu_facts.h"
#include "worker/base/status.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/cluster/host.h"
#include "worker/plan/job_checks.h"

namespace lockstep {
namespace {

// The tensor files have the last word on types and formats, so their headers count if at hand.
absl::StatusOr<ModelConfig> FetchConfig(const JobOptions& options) {
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   LocateModel(options.source, ModelFiles::kConfig));
  ASSIGN_OR_RETURN(ModelConfig config, ReadModelConfig(folder));
  if (options.engine.load_format != LoadFormat::kDummy) {
    const auto checkpoint = OpenCheckpoint(folder, config);
    if (checkpoint.ok()) AdoptStoredFormats(**checkpoint, config);
  }
  return config;
}

absl::StatusOr<int> ChooseNumRanks(const JobOptions& options, const ModelConfig& config,
                                   const Machine& machine) {
  if (const std::optional<int> given = GivenNumRanks(options)) return *given;
  if (options.sharded != true) return DefaultNumRanks(config, options.engine, machine);
  if (machine.gpus.size() > 1) return machine.gpus.size();
  return InvalidArgument("--sharded takes every GPU, and there are not several; add --num-shard");
}

}  // namespace

std::optional<int> GivenNumRanks(const JobOptions& options) {
  if (options.num_ranks || options.engine.tensor_split.empty()) return options.num_ranks;
  return options.engine.tensor_split.size();
}

Machine HostMachine(std::span<const HostGpu> gpus) {
  const RankResources whole = ShareHost(*SoloWorld());
  Machine machine = {.host_bytes = whole.host_bytes, .num_cores = whole.num_threads};
  for (const HostGpu& gpu : gpus) machine.gpus.push_back({gpu.total_bytes});
  return machine;
}

absl::StatusOr<Placement> Place(const JobOptions& options, const Machine& machine) {
  EngineOptions engine = options.engine;
  engine.device = machine.device();
  RETURN_IF_ERROR(CheckOptions(engine));
  ASSIGN_OR_RETURN(const ModelConfig config, FetchConfig(options));
  ASSIGN_OR_RETURN(const int num_ranks, ChooseNumRanks(options, config, machine));
  ASSIGN_OR_RETURN(Draft draft,
                   DraftJob(config, engine, machine.Divide(num_ranks, engine.threads)));
  if (machine.GpusLacking(num_ranks) > 0) {
    return InvalidArgument(num_ranks, " ranks need a GPU each, but only ", machine.gpus.size(),
                           " can be seen; use -np ", machine.gpus.size(),
                           engine.tensor_split.empty() ? "" : " --tensor-split auto",
                           ", or --device cpu");
  }
  std::vector<Suggestion> suggestions;
  if (!draft.fits()) suggestions = Suggest(config, draft, engine, machine);
  return Placement{std::move(draft), std::move(suggestions)};
}

absl::StatusOr<int> CheckLaunch(const JobOptions& options) {
  const std::optional<int> given = GivenNumRanks(options);
  std::vector<HostGpu> gpus;
  if (options.engine.device != Device::kCpu) gpus = FindHostGpus();
  // The workers will refuse, and can say why there is no GPU.
  if (options.engine.device == Device::kCuda && gpus.empty()) return given.value_or(1);
  // Likewise for MIG slices, of which CUDA shows a process only one.
  if (given > 1 && !gpus.empty() && IsMigSlice(gpus[0].name)) return *given;

  ASSIGN_OR_RETURN(const Placement placement, Place(options, HostMachine(gpus)));
  if (!placement.draft.fits()) return Refusal(placement.draft, placement.suggestions);
  const int num_ranks = static_cast<int>(placement.draft.job.ranks.size());
  LOG_IF(INFO, !given && !options.sharded && num_ranks > 1)
      << "taking " << num_ranks << " GPUs, the fewest that fit; -np chooses another number";
  return num_ranks;
}

}  // namespace lockstep
