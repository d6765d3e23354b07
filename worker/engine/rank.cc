#include "worker/engine/rank.h"

#include <unistd.h>

#include <cstdlib>
#include <utility>

#include <absl/strings/str_format.h>
#include <glog/logging.h>

#include "worker/backend/cpu/cpu_backend.h"
#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/cluster/host.h"
#include "worker/model/weights.h"

namespace lockstep {
namespace {

struct OpenModel {
  ModelConfig config;
  std::unique_ptr<Checkpoint> checkpoint;
};

absl::StatusOr<OpenModel> Open(const std::filesystem::path& folder, LoadFormat format) {
  OpenModel model;
  ASSIGN_OR_RETURN(model.config, ReadModelConfig(folder));
  if (format == LoadFormat::kDummy) {
    model.checkpoint = DummyCheckpoint(model.config);
  } else {
    ASSIGN_OR_RETURN(model.checkpoint, OpenCheckpoint(folder, model.config));
  }
  model.config.dtype = StoredDType(model.config, *model.checkpoint);
  return model;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Load(World& world, const std::filesystem::path& folder,
                                                 const EngineOptions& options) {
  ASSIGN_OR_RETURN(const OpenModel model, world.Agree(Open(folder, options.load_format)));
  RankResources resources = ShareHost(world);
  resources.num_threads = options.threads.value_or(resources.num_threads);
  ASSIGN_OR_RETURN(JobPlan job,
                   world.Agree(PlanJob(model.config, options, world.AllGatherValue(resources))));

  std::unique_ptr<Rank> rank(new Rank(world, std::move(job)));
  ASSIGN_OR_RETURN(rank->backend_, world.Agree(CreateCpuBackend(rank->job_, world)));
  rank->GatherRankInfo();
  rank->LogPlan(options);

  const Shard& shard = rank->job_.ranks[world.rank()].shard;
  ASSIGN_OR_RETURN(Weights weights, world.Agree(LoadWeights(model.config, shard, *model.checkpoint,
                                                            *rank->backend_)));
  rank->decoder_.emplace(rank->job_, std::move(weights), *rank->backend_);
  return rank;
}

void Rank::Launch(const StepPlan& plan) {
  plan.Serialize(message_);
  world_.Broadcast(message_);
  decoder_->Launch(plan);
}

void Rank::DismissFollowers() {
  message_.clear();
  world_.Broadcast(message_);
}

absl::Status Rank::Follow() {
  StepPlan plan;
  for (uint64_t number = 0;; ++number) {
    world_.Broadcast(message_);
    if (message_.empty()) return absl::OkStatus();
    plan.Deserialize(message_);
    CHECK_EQ(plan.number, number) << "this rank has fallen out of step";
    decoder_->Launch(plan);
    const bool pipeline_is_full = std::cmp_greater_equal(number + 1, pipeline_depth());
    if (pipeline_is_full) RETURN_IF_ERROR(Wait().status());
  }
}

void Rank::GatherRankInfo() {
  const std::vector<std::string> hosts = world_.AllGatherText(HostName());
  const std::vector<pid_t> pids = world_.AllGatherValue(getpid());
  for (int rank = 0; rank < world_.size(); ++rank) {
    const RankPlan& plan = job_.ranks[rank];
    all_ranks_.push_back({.rank = rank,
                          .host = hosts[rank],
                          .pid = pids[rank],
                          .device = "cpu",
                          .weights_bytes = plan.weights_bytes,
                          .workspace_bytes = plan.workspace.total_bytes(),
                          .kv_ceiling_bytes = job_.num_pages * plan.page_bytes});
  }
}

// Rank 0 writes every rank's line, so that they come in order.
void Rank::LogPlan(const EngineOptions& options) {
  const RankInfo& info = all_ranks_[world_.rank()];
  const Range heads = job_.ranks[world_.rank()].shard.heads;
  const std::vector<std::string> lines = world_.AllGatherText(absl::StrFormat(
      "rank %d on %s (%s=%s): %s, %s; heads %d-%d; weights %s, KV up to %s", info.rank, info.host,
      kVisibleDevices, absl::NullSafeStringView(std::getenv(kVisibleDevices)), info.device,
      backend_->Describe(), heads.begin, heads.end - 1, FormatBytes(info.weights_bytes),
      FormatBytes(info.kv_ceiling_bytes)));
  if (world_.rank() != 0) return;
  for (const std::string& line : lines) LOG(INFO) << line;
  if (!options.max_model_len && job_.limits.max_model_len < job_.config.max_positions) {
    LOG(WARNING) << "the context is " << job_.limits.max_model_len << " tokens, the longest that "
                 << "fits in memory; the model allows " << job_.config.max_positions;
  }
}

}  // namespace lockstep
