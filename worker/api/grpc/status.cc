#include "worker/api/grpc/status.h"

#include <vector>

namespace lockstep {
namespace {

void WriteRank(const RankInfo& rank, const MeasuredMemory& memory, v1::RankStatus& out) {
  out.set_rank(rank.rank);
  out.set_host(rank.host);
  out.set_pid(rank.pid);
  out.set_device(rank.device);
  out.set_weights_bytes(memory.weights_bytes);
  out.set_workspace_bytes(memory.workspace_bytes);
  out.set_kv_committed_bytes(memory.kv_committed_bytes);
  out.set_kv_ceiling_bytes(rank.planned.kv_ceiling_bytes);
  if (memory.overhead_bytes) out.set_overhead_bytes(*memory.overhead_bytes);

  v1::Ledger& planned = *out.mutable_planned();
  planned.set_budget_bytes(rank.planned.budget_bytes);
  planned.set_weights_bytes(rank.planned.weights_bytes);
  planned.set_workspace_bytes(rank.planned.workspace_bytes);
  planned.set_overhead_bytes(rank.planned.overhead_bytes);
  planned.set_kv_floor_bytes(rank.planned.kv_floor_bytes);
  planned.set_kv_ceiling_bytes(rank.planned.kv_ceiling_bytes);
  planned.set_swap_bytes(rank.planned.swap_bytes);
  planned.set_unquantized_weights_bytes(rank.planned.unquantized_weights_bytes);
}

}  // namespace

v1::GetStatusResponse DescribeServer(const ServedModel& model, const Engine& engine,
                                     const EngineLoad& load) {
  v1::GetStatusResponse status;
  status.set_model(model.name);
  status.set_max_model_len(engine.limits().max_model_len);
  status.set_vocab_size(engine.limits().vocab_size);
  status.set_quantization(engine.quantization());
  status.set_kv_cache_dtype(engine.kv_cache_dtype());
  status.set_supports_chat(model.chat_template.ok());
  const std::vector<MeasuredMemory> memory = engine.memory();
  for (const RankInfo& rank : engine.ranks())
    WriteRank(rank, memory[rank.rank], *status.add_ranks());

  const KvCapacity capacity = engine.kv_capacity();
  status.mutable_kv_capacity()->set_num_blocks(capacity.num_blocks);
  status.mutable_kv_capacity()->set_num_tokens(capacity.num_tokens);
  status.mutable_kv_capacity()->set_num_full_requests(capacity.num_full_requests);
  status.mutable_caps()->set_queued_bytes(engine.caps().queued_bytes);
  status.mutable_caps()->set_unsent_bytes(engine.caps().unsent_bytes);

  status.set_num_requests_running(load.num_running);
  status.set_num_requests_waiting(load.num_waiting);
  status.set_num_kv_pages(load.num_kv_pages);
  status.set_num_kv_pages_used(load.num_kv_pages_used);
  status.set_num_kv_pages_committed(load.num_kv_pages_committed);
  status.set_num_kv_pages_cached(load.num_kv_pages_cached);
  status.set_num_swap_pages_used(load.num_swap_pages_used);
  status.set_num_steps(load.num_steps);
  status.set_num_preemptions(load.num_preemptions);
  status.set_num_swaps(load.num_swaps);
  status.set_num_prompt_tokens(load.num_prompt_tokens);
  status.set_num_cached_tokens(load.num_cached_tokens);
  status.set_num_generated_tokens(load.num_generated_tokens);
  return status;
}

}  // namespace lockstep
