// What each rank finds out for `lockstep doctor`. Judging it is the launcher's job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <absl/strings/string_view.h>

#include "worker/backend/gpu_facts.h"
#include "worker/base/json.h"

namespace lockstep {

struct HostFacts {
  std::string name;
  std::string lockstep_version;
  std::string mpi_version;
  int num_cores = 0;
  int num_numa_nodes = 0;
  int64_t shared_memory_free_bytes = 0;
  std::optional<int64_t> locked_memory_bytes;  // Unset if there is no limit.
  bool has_infiniband = false;
};

struct CpuFacts {
  std::string cpus;
  std::vector<int> numa_nodes;
  int num_threads = 0;
  std::string unpinning_advice;
};

struct PeerFacts {
  int rank = 0;
  PeerPath path = PeerPath::kUnknown;
};

struct GpuFacts {
  std::string error;  // Why the rank cannot use it, or has none.
  CudaVersions versions;
  std::string name;
  GpuClaim claim;
  std::optional<int> numa_node;
  int64_t total_bytes = 0;
  int64_t others_bytes = 0;
  std::vector<PeerFacts> peers;  // The other ranks of its host.
  bool p2p_disabled = false;     // NCCL_P2P_DISABLE
  bool nccl_blocks = false;      // NCCL_COMM_BLOCKING
};

struct AllReduceTime {
  int num_tokens = 0;
  int64_t bytes = 0;
  double seconds = 0;
};

struct AllReduceFacts {
  enum class Outcome : uint8_t { kSkipped, kUnfinished, kFailed, kCorrect };

  bool went_wrong() const { return outcome == Outcome::kUnfinished || outcome == Outcome::kFailed; }

  Outcome outcome = Outcome::kSkipped;
  std::string error;
  std::string transport;
  std::vector<AllReduceTime> times;
};

struct RankFacts {
  int rank = 0;
  HostFacts host;
  CpuFacts cpu;
  std::optional<GpuFacts> gpu;  // Set on every rank of a job that would use GPUs.
  std::string why_cpu;          // Empty if the user chose it.
  bool passes_over_a_gpu = false;
  std::string model_error;
  AllReduceFacts all_reduce;
};

Json ToJson(const RankFacts& facts);

// A line of a rank's stdout. It writes one before the all-reduce, which may freeze, and one after.
std::string EncodeFacts(const RankFacts& facts);

// Nothing for any other line. What another version of lockstep leaves out gets its default.
std::optional<RankFacts> DecodeFacts(absl::string_view line);

}  // namespace lockstep
