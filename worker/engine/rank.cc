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

absl::string_view VisibleDevice() { return absl::NullSafeStringView(std::getenv(kVisibleDevices)); }

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Load(World& world, const std::filesystem::path& folder,
                                                 EngineOptions options) {
  ASSIGN_OR_RETURN(const OpenModel model, world.Agree(Open(folder, options.load_format)));
  ASSIGN_OR_RETURN(const DeviceChoice device, ChooseDevice(world, options.device));
  options.device = device.gpu ? Device::kCuda : Device::kCpu;
  RankResources resources = ShareHost(world);
  if (device.gpu) {
    resources.memory_bytes = device.gpu->total_bytes();
    resources.unavailable_bytes = device.gpu->neighbours_bytes();
  }
  resources.num_threads = options.threads.value_or(resources.num_threads);
  ASSIGN_OR_RETURN(JobPlan job,
                   world.Agree(PlanJob(model.config, options, world.AllGatherValue(resources))));

  std::unique_ptr<Rank> rank(new Rank(world, std::move(job)));
  ASSIGN_OR_RETURN(rank->backend_,
                   world.Agree(device.gpu ? device.gpu->CreateBackend(rank->job_, options, world)
                                          : CreateCpuBackend(rank->job_, world)));
  rank->GatherRankInfo();
  rank->LogPlan(options, device);

  const Shard& shard = rank->job_.ranks[world.rank()].shard;
  ASSIGN_OR_RETURN(Weights weights, world.Agree(LoadWeights(model.config, shard, *model.checkpoint,
                                                            *rank->backend_)));
  rank->decoder_.emplace(rank->job_, std::move(weights), *rank->backend_);
  RETURN_IF_ERROR(rank->decoder_->WarmUp());
  return rank;
}

absl::Status Rank::Launch(const StepPlan& plan) {
  plan.Serialize(message_);
  Send(Instruction::kLaunch);
  ++num_steps_in_flight_;
  return decoder_->Launch(plan);
}

// Followers wait of their own accord when the pipeline is full. Otherwise they must be told, or
// they would sit in the next broadcast and not notice if this step failed.
absl::StatusOr<std::span<const ReadoutResult>> Rank::Wait() {
  message_.clear();
  if (num_steps_in_flight_ < pipeline_depth()) Send(Instruction::kWait);
  return WaitHere();
}

absl::Status Rank::DismissFollowers() {
  message_.clear();
  Send(Instruction::kLeave);
  return FinishSteps();
}

absl::Status Rank::Follow() {
  StepPlan plan;
  for (uint64_t next_number = 0;;) {
    const Instruction instruction = Receive();
    if (instruction == Instruction::kLeave) return FinishSteps();
    if (instruction == Instruction::kLaunch) {
      plan.Deserialize(message_);
      CHECK_EQ(plan.number, next_number++) << "this rank has fallen out of step";
      RETURN_IF_ERROR(decoder_->Launch(plan));
      if (++num_steps_in_flight_ < pipeline_depth()) continue;
    }
    RETURN_IF_ERROR(WaitHere().status());
  }
}

void Rank::Send(Instruction instruction) {
  message_.push_back(static_cast<std::byte>(instruction));
  world_.Broadcast(message_);
}

Rank::Instruction Rank::Receive() {
  world_.Broadcast(message_);
  return static_cast<Instruction>(message_.back());
}

absl::StatusOr<std::span<const ReadoutResult>> Rank::WaitHere() {
  --num_steps_in_flight_;
  return backend_->Wait();
}

// No rank may tear down its end of a collective that another has yet to finish.
absl::Status Rank::FinishSteps() {
  while (num_steps_in_flight_ > 0) RETURN_IF_ERROR(WaitHere().status());
  return world_.Agree(absl::OkStatus());
}

void Rank::GatherRankInfo() {
  const std::vector<std::string> devices =
      world_.AllGatherText(job_.device == Device::kCuda ? VisibleDevice() : "cpu");
  const std::vector<std::string> hosts = world_.AllGatherText(HostName());
  const std::vector<pid_t> pids = world_.AllGatherValue(getpid());
  for (int rank = 0; rank < world_.size(); ++rank) {
    all_ranks_.push_back({.rank = rank,
                          .host = hosts[rank],
                          .pid = pids[rank],
                          .device = devices[rank],
                          .planned = job_.ranks[rank].ledger});
  }
}

// Rank 0 writes every rank's line, so that they come in order.
void Rank::LogPlan(const EngineOptions& options, const DeviceChoice& device) {
  const RankInfo& info = all_ranks_[world_.rank()];
  const Range heads = job_.ranks[world_.rank()].shard.heads;
  const std::vector<std::string> lines = world_.AllGatherText(absl::StrFormat(
      "rank %d on %s (%s=%s): %s; heads %d-%d; weights %s, KV up to %s", info.rank, info.host,
      kVisibleDevices, VisibleDevice(), backend_->Describe(), heads.begin, heads.end - 1,
      FormatBytes(info.planned.weights_bytes), FormatBytes(info.planned.kv_ceiling_bytes)));
  if (world_.rank() != 0) return;
  if (device.passes_over_a_gpu) {
    LOG(WARNING) << device.reason;
  } else if (!device.reason.empty()) {
    LOG(INFO) << device.reason;
  }
  for (const std::string& line : lines) LOG(INFO) << line;
  if (!options.max_model_len && job_.limits.max_model_len < job_.config.max_positions) {
    LOG(WARNING) << "the context is " << job_.limits.max_model_len << " tokens, the longest that "
                 << "fits in memory; the model allows " << job_.config.max_positions;
  }
}

}  // namespace lockstep
