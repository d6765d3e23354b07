#include "launcher/doctor/findings.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "worker/backend/seating.h"
#include "worker/base/sizes.h"

namespace lockstep {
namespace {

using absl::StrCat;
using enum Finding::Severity;
using Outcome = AllReduceFacts::Outcome;

constexpr int64_t kMpiSharedBytesPerRank = 4 << 20;
constexpr int64_t kAmpleSharedBytes = 1 << 30;  // What NCCL's guide gives a container.
constexpr double kNotableShareOfGpu = 0.05;

// Our errors read "problem; way out".
std::pair<std::string, std::string> Split(absl::string_view message, absl::string_view usual_fix) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(message, absl::MaxSplits("; ", 1));
  return {parts.first, parts.second.empty() ? std::string(usual_fix) : parts.second};
}

class Judgement {
 public:
  explicit Judgement(const Examination& examination)
      : ranks_(examination.ranks), hosts_(GroupByHost(ranks_)) {
    for (const std::string& obstacle : examination.obstacles) {
      AddMessage(kError, "", obstacle, "put that right, and run lockstep doctor again");
    }
    if (const std::string& id = examination.model_to_download; !id.empty()) {
      Add(kWarning, "", id + " is not downloaded yet, so no host was searched for it",
          StrCat("run lockstep download ", id, ", with a cache that all hosts share"));
    }
    if (ranks_.empty()) return;
    JudgeVersions();
    JudgeClaims();
    for (const std::vector<RankFacts>& ranks : hosts_) JudgeLimits(ranks);
    for (const RankFacts& rank : ranks_) JudgeRank(rank);
    JudgeAllReduce();
  }

  const std::vector<Finding>& findings() const { return findings_; }

 private:
  void Add(Finding::Severity severity, const std::string& host, const std::string& problem,
           const std::string& fix) {
    auto same = std::ranges::find(findings_, problem, &Finding::problem);
    if (same == findings_.end()) {
      same = findings_.insert(std::ranges::upper_bound(findings_, severity, {}, &Finding::severity),
                              {severity, {}, problem, fix});
    }
    if (!host.empty() && std::ranges::count(same->hosts, host) == 0) same->hosts.push_back(host);
  }

  void AddMessage(Finding::Severity severity, const std::string& host, absl::string_view message,
                  absl::string_view usual_fix) {
    const auto [problem, fix] = Split(message, usual_fix);
    Add(severity, host, problem, fix);
  }

  void Compare(Finding::Severity severity, absl::string_view what, const std::string& fix,
               const std::function<std::string(const RankFacts&)>& version_of) {
    std::map<std::string, std::vector<std::string>> hosts_with;
    for (const std::vector<RankFacts>& ranks : hosts_) {
      const std::string version = version_of(ranks[0]);
      if (!version.empty()) hosts_with[version].push_back(ranks[0].host.name);
    }
    if (hosts_with.size() < 2) return;
    std::vector<std::string> parts;
    for (const auto& [version, hosts] : hosts_with) {
      parts.push_back(StrCat(version, " on ", absl::StrJoin(hosts, " and ")));
    }
    Add(severity, "", StrCat("the hosts differ in ", what, ": ", absl::StrJoin(parts, ", ")), fix);
  }

  void JudgeVersions() {
    const auto cuda = [](std::string CudaVersions::* part) {
      return [part](const RankFacts& rank) { return rank.gpu ? rank.gpu->versions.*part : ""; };
    };
    const std::string one_build = "run one build of lockstep, at one path, on every host";
    const std::string one_version = "install one version, or load the same module, on every host";
    Compare(kError, "lockstep", one_build,
            [](const RankFacts& rank) { return rank.host.lockstep_version; });
    Compare(kWarning, "MPI", one_version,
            [](const RankFacts& rank) { return rank.host.mpi_version; });
    Compare(kWarning, "the NVIDIA driver", one_version, cuda(&CudaVersions::driver));
    Compare(kWarning, "CUDA", one_build, cuda(&CudaVersions::cuda));
    Compare(kError, "NCCL", one_version, cuda(&CudaVersions::nccl));
  }

  void JudgeClaims() {
    std::vector<GpuClaim> claims(ranks_.back().rank + 1);
    for (const RankFacts& rank : ranks_) {
      if (rank.gpu) claims[rank.rank] = rank.gpu->claim;
    }
    if (const absl::Status status = CheckGpuClaims(claims); !status.ok()) {
      AddMessage(kError, "", status.message(), "");
    }
  }

  void JudgeLimits(const std::vector<RankFacts>& ranks) {
    const HostFacts& host = ranks[0].host;
    const bool has_gpus = ranks[0].gpu.has_value();
    const std::string shortage =
        StrCat("/dev/shm has ", FormatBytes(host.shared_memory_free_bytes), " free, ");
    const std::string more = "empty it or enlarge it: for Docker, --shm-size=1g or --ipc=host";
    if (ranks.size() > 1 &&
        host.shared_memory_free_bytes < std::ssize(ranks) * kMpiSharedBytesPerRank) {
      Add(kWarning, host.name, shortage + "and MPI wants 4 MiB for each rank", more);
    } else if (ranks.size() > 1 && has_gpus && host.shared_memory_free_bytes < kAmpleSharedBytes) {
      Add(kWarning, host.name, shortage + "which may be too little for NCCL", more);
    }
    if (has_gpus && hosts_.size() > 1 && host.has_infiniband && host.locked_memory_bytes) {
      Add(kWarning, host.name,
          StrCat("locked memory is limited to ", FormatBytes(*host.locked_memory_bytes),
                 ", and InfiniBand locks all of NCCL's buffers"),
          "set memlock to unlimited in /etc/security/limits.conf; for Docker, --ulimit memlock=-1; "
          "for Slurm, srun --propagate=NONE");
    }
  }

  void JudgeRank(const RankFacts& rank) {
    const std::string& host = rank.host.name;
    if (!rank.model_error.empty()) {
      AddMessage(kError, host, rank.model_error, "download or copy the model again");
    }
    if (!rank.cpu.unpinning_advice.empty()) {
      Add(kWarning, host, "ranks are pinned to one core each, though the host has more",
          rank.cpu.unpinning_advice);
    }
    if (rank.passes_over_a_gpu) {
      AddMessage(kWarning, host, rank.why_cpu,
                 "check nvidia-smi and CUDA_VISIBLE_DEVICES, or choose --device cpu");
    }
    if (rank.gpu) JudgeGpu(rank, *rank.gpu);
  }

  void JudgeGpu(const RankFacts& rank, const GpuFacts& gpu) {
    const std::string& host = rank.host.name;
    const std::string its_gpu = StrCat("rank ", rank.rank, "'s GPU");
    if (!gpu.error.empty()) {
      const bool is_missing = gpu.name.empty() && gpu.error.find("; ") == std::string::npos;
      if (is_missing && rank.rank > 0 && !gpu.claim.slurm_binding.empty()) return;  // Told above.
      AddMessage(
          kError, host, is_missing ? "a rank has no GPU: " + gpu.error : gpu.error,
          "check that nvidia-smi shows a GPU for each of the host's ranks, or use --device cpu");
      return;
    }
    if (static_cast<double>(gpu.others_bytes) >
        kNotableShareOfGpu * static_cast<double>(gpu.total_bytes)) {
      Add(kWarning, host,
          StrCat("other processes hold ", FormatBytes(gpu.others_bytes), " of ", its_gpu),
          "stop them (nvidia-smi lists them), or name other GPUs in CUDA_VISIBLE_DEVICES");
    }
    if (gpu.numa_node && rank.cpu.numa_nodes != std::vector{*gpu.numa_node} &&
        rank.host.num_numa_nodes > 1) {
      Add(kWarning, host,
          StrCat(its_gpu, " is on NUMA node ", *gpu.numa_node,
                 ", where the rank was given too few cores"),
          "leave ranks unbound (mpirun --bind-to none, srun --cpu-bind=none), on a whole node");
    }
    if (ranks_.size() == 1) return;
    if (gpu.versions.nccl.starts_with("2.26.") && !gpu.nccl_blocks) {
      Add(kWarning, host,
          StrCat("NCCL ", gpu.versions.nccl, " is reported to hang with non-blocking calls"),
          "use another version, or set NCCL_COMM_BLOCKING=1");
    }
    if (std::ranges::count(gpu.peers, PeerPath::kNone, &PeerFacts::path) > 0) {
      Add(kWarning, host, "some GPUs have no peer access, so NCCL copies through the host's memory",
          "choose GPUs that nvidia-smi topo -p2p r marks OK, if there are any");
    } else if (gpu.p2p_disabled && !gpu.peers.empty()) {
      Add(kWarning, host, "NCCL_P2P_DISABLE=1 makes NCCL copy through the host's memory",
          "unset it, if lockstep doctor passes without it");
    }
  }

  std::string AllReduceFix() const {
    const std::optional<GpuFacts>& gpu = ranks_[0].gpu;
    const bool spans_hosts = hosts_.size() > 1;
    if (!gpu) {
      return spans_hosts ? "open the firewall between the hosts, and name the interface that joins "
                           "them in OMPI_MCA_btl_tcp_if_include"
                         : "see whether a rank is stopped, or the host is out of memory";
    }
    std::vector<std::string> fixes;
    if (!gpu->claim.slurm_binding.empty()) {
      fixes.push_back("ask Slurm for --gpus-per-node=N, not " + gpu->claim.slurm_binding);
    }
    if (!gpu->p2p_disabled && hosts_.size() < ranks_.size()) {
      fixes.emplace_back(
          "set NCCL_P2P_DISABLE=1, and if that helps, have PCIe ACS or the IOMMU turned off");
    }
    if (spans_hosts) fixes.emplace_back("name the hosts' interface in NCCL_SOCKET_IFNAME");
    fixes.emplace_back("NCCL_DEBUG=INFO shows more");
    return absl::StrJoin(fixes, "; ");
  }

  // One rank's failure leaves the others unfinished, so only the first is told.
  void JudgeAllReduce() {
    const auto outcome = [](const RankFacts& rank) { return rank.all_reduce.outcome; };
    if (const auto rank = std::ranges::find(ranks_, Outcome::kFailed, outcome);
        rank != ranks_.end()) {
      Add(kError, "", "the all-reduce failed: " + Split(rank->all_reduce.error, "").first,
          AllReduceFix());
    } else if (std::ranges::count(ranks_, Outcome::kUnfinished, outcome) > 0) {
      Add(kError, "", "the all-reduce did not finish", AllReduceFix());
    } else if (hosts_.size() == 1 && ranks_[0].all_reduce.transport == "MPI") {
      Add(kWarning, ranks_[0].host.name,
          "the ranks cannot map each other's memory, so they exchange slower messages",
          "run them as one user and in one container, with /proc mounted");
    }
  }

  const std::vector<RankFacts>& ranks_;
  const std::vector<std::vector<RankFacts>> hosts_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> Judge(const Examination& examination) {
  return Judgement(examination).findings();
}

int CountErrors(std::span<const Finding> findings) {
  return static_cast<int>(std::ranges::count(findings, kError, &Finding::severity));
}

std::vector<std::vector<RankFacts>> GroupByHost(std::span<const RankFacts> ranks) {
  std::vector<std::vector<RankFacts>> hosts;
  std::map<std::string, size_t> indices;
  for (const RankFacts& rank : ranks) {
    const auto [entry, is_new] = indices.emplace(rank.host.name, hosts.size());
    if (is_new) hosts.emplace_back();
    hosts[entry->second].push_back(rank);
  }
  return hosts;
}

}  // namespace lockstep
