#include "worker/doctor/facts.h"

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& out, const std::optional<T>& value) {
    if (value) out = *value;
  }
  static void from_json(const json& in, std::optional<T>& value) {
    if (!in.is_null()) value = in.get<T>();
  }
};

namespace lockstep {

constexpr absl::string_view kMarker = "lockstep-facts ";

NLOHMANN_JSON_SERIALIZE_ENUM(PeerPath, {{PeerPath::kUnknown, "unknown"},
                                        {PeerPath::kNone, "none"},
                                        {PeerPath::kPcie, "pcie"},
                                        {PeerPath::kNvLink, "nvlink"}})
NLOHMANN_JSON_SERIALIZE_ENUM(AllReduceFacts::Outcome,
                             {{AllReduceFacts::Outcome::kSkipped, "skipped"},
                              {AllReduceFacts::Outcome::kUnfinished, "unfinished"},
                              {AllReduceFacts::Outcome::kFailed, "failed"},
                              {AllReduceFacts::Outcome::kCorrect, "correct"}})

#define FIELDS NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT
FIELDS(HostFacts, name, lockstep_version, mpi_version, num_cores, num_numa_nodes,
       shared_memory_free_bytes, locked_memory_bytes, has_infiniband)
FIELDS(CpuFacts, cpus, numa_nodes, num_threads, unpinning_advice)
FIELDS(CudaVersions, driver, driver_cuda, cuda, nccl)
FIELDS(GpuClaim, uuid, nccl_host_id, slurm_binding)
FIELDS(PeerFacts, rank, path)
FIELDS(GpuFacts, error, versions, name, claim, numa_node, total_bytes, others_bytes, peers,
       p2p_disabled, nccl_blocks)
FIELDS(AllReduceTime, num_tokens, bytes, seconds)
FIELDS(AllReduceFacts, outcome, error, transport, times)
FIELDS(RankFacts, rank, host, cpu, gpu, why_cpu, passes_over_a_gpu, model_error, all_reduce)

Json ToJson(const RankFacts& facts) { return nlohmann::json(facts); }

std::string EncodeFacts(const RankFacts& facts) {
  return absl::StrCat(kMarker, ToJsonLine(ToJson(facts)), "\n");
}

std::optional<RankFacts> DecodeFacts(absl::string_view line) {
  const size_t start = line.find(kMarker);  // mpirun and srun may put a tag before it.
  if (start == line.npos) return std::nullopt;
  try {
    return nlohmann::json::parse(line.substr(start + kMarker.size())).get<RankFacts>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace lockstep
