#include "launcher/client/ledger_json.h"

#include <nlohmann/json.hpp>

namespace lockstep {

Json LedgerJson(const Ledger& ledger) {
  return {{"budget_bytes", ledger.budget_bytes},
          {"weights_bytes", ledger.weights_bytes},
          {"workspace_bytes", ledger.workspace_bytes},
          {"overhead_bytes", ledger.overhead_bytes},
          {"kv_floor_bytes", ledger.kv_floor_bytes},
          {"kv_ceiling_bytes", ledger.kv_ceiling_bytes},
          {"swap_bytes", ledger.swap_bytes},
          {"unquantized_weights_bytes", ledger.unquantized_weights_bytes}};
}

Json CapacityJson(const KvCapacity& capacity) {
  return {{"num_blocks", capacity.num_blocks},
          {"num_tokens", capacity.num_tokens},
          {"num_full_requests", capacity.num_full_requests}};
}

Json CapsJson(const RequestCaps& caps) {
  return {{"queued_bytes", caps.queued_bytes}, {"unsent_bytes", caps.unsent_bytes}};
}

}  // namespace lockstep
