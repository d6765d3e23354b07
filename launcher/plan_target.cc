#include "launcher/plan_target.h"

#include <algorithm>
#include <limits>

#include <absl/strings/str_split.h>

#include "launcher/placement.h"
#include "worker/base/quote.h"
#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/plan/gpu_cards.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxGpuBytes = int64_t{1} << 50;

absl::StatusOr<HostGpu> GpuByName(absl::string_view name) {
  ASSIGN_OR_RETURN(const GpuCard card, FindGpuCard(name));
  return HostGpu{std::string(card.name), card.memory_mib << 20};
}

absl::StatusOr<HostGpu> GpuBySize(absl::string_view text) {
  const std::optional<int64_t> bytes = ParseSize(text);
  if (!bytes || *bytes < 1024 || *bytes > kMaxGpuBytes) {
    return InvalidArgument(Quoted(text), " is not a GPU's size; write it like 24GiB or 40GB");
  }
  return HostGpu{absl::StrCat("GPU of ", FormatBytes(*bytes)), *bytes};
}

absl::StatusOr<Target> HostTarget(Device device) {
  Target target;
  if (device != Device::kCpu) target.gpus = FindHostGpus();
  if (device == Device::kCuda && target.gpus.empty()) {
    return InvalidArgument(
        "--device cuda finds no GPU that it can use here; describe one with --gpu or --gpu-memory");
  }
  target.machine = HostMachine(target.gpus);
  return target;
}

}  // namespace

absl::StatusOr<Target> ChooseTarget(const PlanOptions& options, JobOptions& job) {
  const bool by_name = options.gpu_names.has_value();
  const std::optional<std::string>& list = by_name ? options.gpu_names : options.gpu_sizes;
  if (!list) return HostTarget(job.engine.device);
  const char* flag = by_name ? "--gpu" : "--gpu-memory";
  if (by_name && options.gpu_sizes) {
    return InvalidArgument("--gpu and --gpu-memory both describe the GPUs; give only one");
  }
  if (job.engine.device == Device::kCpu) {
    return InvalidArgument(flag, " describes GPUs, and --device cpu uses none; give only one");
  }

  Target target = {.flag = flag, .items = absl::StrSplit(*list, ',')};
  for (std::string& item : target.items) {
    const absl::StatusOr<HostGpu> gpu = by_name ? GpuByName(item) : GpuBySize(item);
    if (!gpu.ok()) return WithContext(flag, gpu.status());
    target.gpus.push_back(*gpu);
    target.machine.gpus.push_back({gpu->total_bytes});
    std::erase(item, ' ');  // So that a suggestion can be pasted into a shell.
  }
  const int num_gpus = static_cast<int>(target.gpus.size());
  target.machine.has_any_number = num_gpus == 1;
  if (num_gpus == 1) return target;
  if (job.num_ranks.value_or(num_gpus) != num_gpus) {
    return InvalidArgument("-np is ", *job.num_ranks, ", but ", flag, " lists ", num_gpus,
                           " GPUs, one for each rank; leave out -np, or name a single kind of GPU");
  }
  job.num_ranks = num_gpus;
  return target;
}

// To decode a token, every rank reads its weights once, and the slowest sets the pace.
std::optional<double> TokensPerSecondBound(const JobPlan& job, const Target& target) {
  double bound = std::numeric_limits<double>::infinity();
  for (int rank = 0; rank < std::ssize(job.ranks); ++rank) {
    const absl::StatusOr<GpuCard> card = FindGpuCard(target.DeviceName(rank));
    if (!card.ok()) return std::nullopt;
    bound = std::min(bound, 1e9 * card->gigabytes_per_second /
                                static_cast<double>(BytesReadPerToken(job, rank)));
  }
  return bound;
}

}  // namespace lockstep
