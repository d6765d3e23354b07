// What `plan --json` and `status --json` have in common.
#pragma once

#include "worker/base/json.h"
#include "worker/plan/kv_pool.h"
#include "worker/plan/ledger.h"
#include "worker/plan/overhead.h"

namespace lockstep {

Json LedgerJson(const Ledger& ledger);
Json CapacityJson(const KvCapacity& capacity);
Json CapsJson(const RequestCaps& caps);

}  // namespace lockstep
