#include "launcher/client/status_report.h"

#include <algorithm>
#include <vector>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "launcher/client/ledger_json.h"
#include "worker/plan/ledger_table.h"

namespace lockstep {
namespace {

Ledger PlannedOf(const v1::RankStatus& rank) {
  const v1::Ledger& planned = rank.planned();
  return {.budget_bytes = planned.budget_bytes(),
          .weights_bytes = planned.weights_bytes(),
          .workspace_bytes = planned.workspace_bytes(),
          .overhead_bytes = planned.overhead_bytes(),
          .kv_floor_bytes = planned.kv_floor_bytes(),
          .kv_ceiling_bytes = planned.kv_ceiling_bytes(),
          .swap_bytes = planned.swap_bytes(),
          .unquantized_weights_bytes = planned.unquantized_weights_bytes()};
}

MeasuredMemory MeasuredOf(const v1::RankStatus& rank) {
  MeasuredMemory memory = {.weights_bytes = rank.weights_bytes(),
                           .workspace_bytes = rank.workspace_bytes(),
                           .kv_committed_bytes = rank.kv_committed_bytes()};
  if (rank.has_overhead_bytes()) memory.overhead_bytes = rank.overhead_bytes();
  return memory;
}

KvCapacity CapacityOf(const v1::GetStatusResponse& status) {
  const v1::KvCapacity& capacity = status.kv_capacity();
  return {capacity.num_blocks(), capacity.num_tokens(), capacity.num_full_requests()};
}

// The keys of a rank in a plan, with what has been measured in place of what was planned.
Json ToJson(const v1::RankStatus& rank) {
  const Json planned = LedgerJson(PlannedOf(rank));
  Json json = {
      {"rank", rank.rank()}, {"host", rank.host()}, {"pid", rank.pid()}, {"device", rank.device()}};
  json.update(planned);
  json["weights_bytes"] = rank.weights_bytes();
  json["workspace_bytes"] = rank.workspace_bytes();
  if (rank.has_overhead_bytes()) json["overhead_bytes"] = rank.overhead_bytes();
  json["kv_ceiling_bytes"] = rank.kv_ceiling_bytes();
  json["kv_committed_bytes"] = rank.kv_committed_bytes();
  json["overhead_is_measured"] = rank.has_overhead_bytes();
  json["planned"] = planned;
  return json;
}

}  // namespace

std::string StatusJson(const v1::GetStatusResponse& status) {
  Json ranks = Json::array();
  for (const v1::RankStatus& rank : status.ranks()) ranks.push_back(ToJson(rank));
  return ToJsonLine(
             {{"model", status.model()},
              {"quantization", status.quantization()},
              {"kv_cache_dtype", status.kv_cache_dtype()},
              {"fits", true},
              {"max_model_len", status.max_model_len()},
              {"vocab_size", status.vocab_size()},
              {"supports_chat", status.supports_chat()},
              {"num_requests_running", status.num_requests_running()},
              {"num_requests_waiting", status.num_requests_waiting()},
              {"num_kv_pages", status.num_kv_pages()},
              {"num_kv_pages_committed", status.num_kv_pages_committed()},
              {"num_kv_pages_used", status.num_kv_pages_used()},
              {"num_kv_pages_cached", status.num_kv_pages_cached()},
              {"num_swap_pages_used", status.num_swap_pages_used()},
              {"num_steps", status.num_steps()},
              {"num_preemptions", status.num_preemptions()},
              {"num_swaps", status.num_swaps()},
              {"num_prompt_tokens", status.num_prompt_tokens()},
              {"num_cached_tokens", status.num_cached_tokens()},
              {"num_generated_tokens", status.num_generated_tokens()},
              {"kv_capacity", CapacityJson(CapacityOf(status))},
              {"caps", CapsJson({status.caps().queued_bytes(), status.caps().unsent_bytes()})},
              {"ranks", ranks}}) +
         '\n';
}

std::string StatusTable(const v1::GetStatusResponse& status) {
  std::string table = absl::StrFormat(
      "model     %s\n"
      "context   %d tokens\n"
      "requests  %d running, %d waiting\n"
      "KV cache  %d of %d pages in use, %d cached, %d committed; %d in swap space\n"
      "so far    %d steps, %d preemptions (%d to swap space)\n"
      "tokens    %d of prompts (%d cached), %d generated\n\n",
      status.model(), status.max_model_len(), status.num_requests_running(),
      status.num_requests_waiting(), status.num_kv_pages_used(), status.num_kv_pages(),
      status.num_kv_pages_cached(), status.num_kv_pages_committed(), status.num_swap_pages_used(),
      status.num_steps(), status.num_preemptions(), status.num_swaps(), status.num_prompt_tokens(),
      status.num_cached_tokens(), status.num_generated_tokens());

  std::vector<Ledger> planned;
  std::vector<MeasuredMemory> measured;
  int host_width = 4;
  for (const v1::RankStatus& rank : status.ranks()) {
    planned.push_back(PlannedOf(rank));
    measured.push_back(MeasuredOf(rank));
    host_width = std::max<int>(host_width, rank.host().size());
  }
  absl::StrAppend(&table, absl::StrJoin(LedgerTable(planned, measured), "\n"), "\n");
  if (!status.quantization().empty()) {
    absl::StrAppend(&table, QuantizationLine(status.quantization()), "\n");
  }
  absl::StrAppend(&table, "KV cache: ", status.kv_cache_dtype(), "\n");
  absl::StrAppend(&table, CapacityLine(CapacityOf(status), status.max_model_len()), "\n\n");

  absl::StrAppendFormat(&table, "rank  %-*s  %7s  device\n", host_width, "host", "pid");
  for (const v1::RankStatus& rank : status.ranks()) {
    absl::StrAppendFormat(&table, "%4d  %-*s  %7d  %s\n", rank.rank(), host_width, rank.host(),
                          rank.pid(), rank.device());
  }
  return table;
}

}  // namespace lockstep
