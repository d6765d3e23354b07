#include "worker/engine/rank.h"

#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include <absl/strings/str_format.h>
#include <glog/logging.h>

#include "worker/backend/cpu/cpu_backend.h"
#include "worker/base/status.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/quantizer.h"
#include "worker/cluster/host.h"
#include "worker/model/weights.h"
#include "worker/plan/draft.h"
#include "worker/plan/ledger_table.h"
#include "worker/profile/profile_table.h"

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
    AdoptStoredFormats(*model.checkpoint, model.config);
  }
  return model;
}

constexpr char kRecently[] = "since the last report";

absl::string_view VisibleDevice() { return absl::NullSafeStringView(std::getenv(kVisibleDevices)); }

}  // namespace

absl::StatusOr<std::unique_ptr<Rank>> Rank::Load(World& world, const std::filesystem::path& folder,
                                                 EngineOptions options) {
  world.pulse().Enter(Phase::kOpeningDevice);
  ASSIGN_OR_RETURN(OpenModel model, world.Agree(Open(folder, options.load_format)));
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

  std::unique_ptr<Rank> rank(new Rank(world, options, std::move(job)));
  ASSIGN_OR_RETURN(rank->backend_,
                   world.Agree(device.gpu ? device.gpu->CreateBackend(rank->job_, options, world)
                                          : CreateCpuBackend(rank->job_, world)));
  rank->LogPlacement(device);

  world.pulse().Enter(Phase::kLoading);
  const auto checkpoint = QuantizeOnLoad(std::move(model.checkpoint), rank->job_.config);
  ASSIGN_OR_RETURN(Weights weights, world.Agree(LoadWeights(rank->job_, world.rank(), *checkpoint,
                                                            *rank->backend_)));
  Stopwatch* stopwatch = options.profile ? rank->StartProfiling(weights) : nullptr;
  rank->decoder_.emplace(rank->job_, std::move(weights), *rank->backend_, stopwatch);
  world.pulse().Enter(Phase::kWarmingUp);
  RETURN_IF_ERROR(rank->decoder_->WarmUp());
  RETURN_IF_ERROR(rank->StartKeepingMemory());
  rank->GatherRankInfo();
  return rank;
}

// Returns the stopwatch of whatever computes.
Stopwatch* Rank::StartProfiling(const Weights& weights) {
  DeviceStopwatch* device = backend_->StartProfiling(stopwatch_);
  profiler_.emplace(stopwatch_, device, WorkMeter(job_, world_.rank(), weights),
                    world_.rank() == 0 ? Activity::kScheduling : Activity::kWaiting);
  if (device) return device;
  return &stopwatch_;
}

absl::Status Rank::StartKeepingMemory() {
  // Every rank comes to the same ceiling, or the same error, before any thread reads the plan.
  const int64_t planned_tokens = job_.kv_capacity().num_tokens;
  RETURN_IF_ERROR(LowerCeiling(job_, world_.AllGatherValue(backend_->memory().Measure())));
  const int64_t num_tokens = job_.kv_capacity().num_tokens;
  LOG_IF(WARNING, world_.rank() == 0 && num_tokens < planned_tokens)
      << "rank " << *job_.limiting_rank
      << " has more overhead than planned, so the KV cache can hold " << num_tokens
      << " tokens and not " << planned_tokens << "; for more, raise "
      << (options_.memory_limit_bytes ? "--memory-limit" : "--gpu-memory-utilization");
  keeper_.emplace(job_, world_.rank(), backend_->memory());
  memory_reports_ = world_.AllGatherValue(keeper_->report());
  if (world_.rank() == 0) {
    for (const std::string& line : LedgerLines(job_, measured_memory())) LOG(INFO) << line;
  }
  return absl::OkStatus();
}

absl::Status Rank::Launch(const StepPlan& plan) {
  plan.Serialize(message_);
  Send(Instruction::kLaunch);
  ++num_steps_in_flight_;
  return LaunchHere(plan);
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

void Rank::ResizeKv(int num_pages) {
  message_.resize(sizeof(num_pages));
  std::memcpy(message_.data(), &num_pages, sizeof(num_pages));
  Send(Instruction::kResizeKv);
  keeper_->Resize(num_pages);
}

void Rank::SurveyMemory() {
  message_.clear();
  Send(Instruction::kSurveyMemory);
  memory_reports_ = world_.AllGatherValue(keeper_->report());
}

std::vector<MeasuredMemory> Rank::measured_memory() const {
  std::vector<MeasuredMemory> measured;
  for (const MemoryReport& report : memory_reports_) measured.push_back(report.measured);
  return measured;
}

void Rank::ForgetRest() {
  if (!profiler_) return;
  message_.clear();
  Send(Instruction::kForgetRest);
  profiler_->ForgetRest();
}

void Rank::TendProfile(absl::Time now) {
  if (!profiler_ || !report_timer_.Tick(profiler_->whole().num_steps(), now)) return;
  message_.clear();
  Send(Instruction::kReportProfile);
  ReportProfile(profiler_->TakeRecent(), kRecently);
}

absl::Status Rank::Follow() {
  world_.pulse().Enter(Phase::kStepping);
  StepPlan plan;
  for (uint64_t next_number = 0;;) {
    switch (Receive()) {
      case Instruction::kLaunch:
        plan.Deserialize(message_);
        CHECK_EQ(plan.number, next_number++) << "this rank has fallen out of step";
        RETURN_IF_ERROR(LaunchHere(plan));
        if (++num_steps_in_flight_ < pipeline_depth()) break;
        [[fallthrough]];
      case Instruction::kWait:
        RETURN_IF_ERROR(WaitHere().status());
        break;
      case Instruction::kResizeKv: {
        int num_pages = 0;
        std::memcpy(&num_pages, message_.data(), sizeof(num_pages));
        keeper_->Resize(num_pages);
        break;
      }
      case Instruction::kSurveyMemory:
        world_.AllGatherValue(keeper_->report());
        break;
      case Instruction::kForgetRest:
        profiler_->ForgetRest();
        break;
      case Instruction::kReportProfile:
        ReportProfile(profiler_->TakeRecent(), kRecently);
        break;
      case Instruction::kLeave:
        return FinishSteps();
    }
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

absl::Status Rank::LaunchHere(const StepPlan& plan) {
  if (profiler_) profiler_->BeginLaunch(plan);
  RETURN_IF_ERROR(decoder_->Launch(plan));
  if (profiler_) profiler_->EndLaunch();
  return absl::OkStatus();
}

absl::StatusOr<std::span<const ReadoutResult>> Rank::WaitHere() {
  --num_steps_in_flight_;
  if (profiler_) profiler_->BeginWait();
  ASSIGN_OR_RETURN(const auto results, backend_->Wait());
  if (profiler_) RETURN_IF_ERROR(profiler_->EndWait());
  return results;
}

// No rank may tear down its end of a collective that another has yet to finish.
absl::Status Rank::FinishSteps() {
  while (num_steps_in_flight_ > 0) RETURN_IF_ERROR(WaitHere().status());
  if (profiler_) profiles_ = ReportProfile(profiler_->whole(), "in all");
  return world_.Agree(absl::OkStatus());
}

// Collective. Returns every rank's.
std::vector<Profile> Rank::ReportProfile(const Profile& own, absl::string_view period) {
  std::vector<Profile> all = world_.AllGatherValue(own);
  if (world_.rank() == 0) {
    for (const std::string& line : ProfileTables(all, period)) LOG(INFO) << line;
  }
  return all;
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
void Rank::LogPlacement(const DeviceChoice& device) {
  const Range heads = job_.ranks[world_.rank()].shard.heads;
  const std::vector<std::string> lines = world_.AllGatherText(absl::StrFormat(
      "rank %d on %s (%s=%s): %s; heads %d-%d", world_.rank(), HostName(), kVisibleDevices,
      VisibleDevice(), backend_->Describe(), heads.begin, heads.end - 1));
  if (world_.rank() != 0) return;
  if (device.passes_over_a_gpu) {
    LOG(WARNING) << device.reason;
  } else if (!device.reason.empty()) {
    LOG(INFO) << device.reason;
  }
  for (const std::string& line : lines) LOG(INFO) << line;
  if (!IsCutEvenly(job_)) {
    LOG(INFO) << "the shares are uneven, following "
              << (options_.tensor_split.empty() ? "the GPUs' memory; --tensor-split chooses others"
                                                : "--tensor-split");
    for (const std::string& line : SharesTable(job_)) LOG(INFO) << line;
  }
  LOG_IF(INFO, job_.deterministic)
      << "deterministic: answers depend on neither the ranks nor the batch";
  if (!options_.max_model_len && job_.limits.max_model_len < job_.config.max_positions) {
    LOG(WARNING) << "the context is " << job_.limits.max_model_len << " tokens, the longest that "
                 << "fits in memory; the model allows " << job_.config.max_positions
                 << "; `lockstep plan` with a longer --max-model-len lists ways to make that fit";
  }
}

}  // namespace lockstep
