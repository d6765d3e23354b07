#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/backend/backend.h"
#include "worker/backend/device_choice.h"
#include "worker/cluster/world.h"
#include "worker/engine/engine.h"
#include "worker/engine/memory_keeper.h"
#include "worker/model/decoder.h"
#include "worker/plan/job_plan.h"
#include "worker/profile/profiler.h"
#include "worker/profile/report_timer.h"

namespace lockstep {

// One rank's part of a loaded model. Rank 0 launches steps, and the others follow it.
class Rank {
 public:
  // Plans the job and loads this rank's shard. Collective: all succeed, or all get the same error.
  // `world` must outlive the rank.
  static absl::StatusOr<std::unique_ptr<Rank>> Load(World& world,
                                                    const std::filesystem::path& folder,
                                                    EngineOptions options);

  const JobPlan& job() const { return job_; }
  Pulse& pulse() const { return world_.pulse(); }
  const EngineOptions& options() const { return options_; }
  const std::vector<RankInfo>& all_ranks() const { return all_ranks_; }
  int pipeline_depth() const { return backend_->pipeline_depth(); }

  // After an error from any of the following, other ranks may be stuck: the process must exit.

  // On rank 0: starts a step on every rank; waits for the oldest; lets the followers return.
  absl::Status Launch(const StepPlan& plan);
  absl::StatusOr<std::span<const ReadoutResult>> Wait();
  absl::Status DismissFollowers();

  // On rank 0: has every rank start to resize its cache; asks each how its memory stands.
  void ResizeKv(int num_pages);
  void SurveyMemory();

  // By rank, as of the last survey.
  const std::vector<MemoryReport>& memory_reports() const { return memory_reports_; }
  std::vector<MeasuredMemory> measured_memory() const;

  // On rank 0: leaves the time since the last step out of every rank's profile; logs the recent
  // steps' if that is due. Without --profile they do nothing, and there is no stopwatch.
  void ForgetRest();
  void TendProfile(absl::Time now);
  Stopwatch* host_stopwatch() { return profiler_ ? &stopwatch_ : nullptr; }

  // For tests. By rank, once the followers have been dismissed. Empty without --profile.
  const std::vector<Profile>& profiles() const { return profiles_; }

  // On the others: runs rank 0's steps until it dismisses them.
  absl::Status Follow();

 private:
  // The last byte of a broadcast. Before kLaunch comes its plan, and before kResizeKv its size.
  enum class Instruction : uint8_t {
    kLaunch,
    kWait,
    kResizeKv,
    kSurveyMemory,
    kForgetRest,
    kReportProfile,
    kLeave
  };

  Rank(World& world, const EngineOptions& options, JobPlan job)
      : world_(world), options_(options), job_(std::move(job)) {}

  Stopwatch* StartProfiling(const Weights& weights);
  absl::Status StartKeepingMemory();
  void GatherRankInfo();
  void LogPlacement(const DeviceChoice& device);
  void Send(Instruction instruction);
  Instruction Receive();
  absl::Status LaunchHere(const StepPlan& plan);
  absl::StatusOr<std::span<const ReadoutResult>> WaitHere();
  absl::Status FinishSteps();
  std::vector<Profile> ReportProfile(const Profile& own, absl::string_view period);

  World& world_;
  const EngineOptions options_;
  JobPlan job_;
  std::vector<RankInfo> all_ranks_;
  HostStopwatch stopwatch_;
  std::unique_ptr<Backend> backend_;
  std::optional<Profiler> profiler_;
  ReportTimer report_timer_;
  std::vector<Profile> profiles_;
  std::optional<Decoder> decoder_;
  std::optional<MemoryKeeper> keeper_;
  std::vector<MemoryReport> memory_reports_;
  std::vector<std::byte> message_;
  int num_steps_in_flight_ = 0;
};

}  // namespace lockstep
