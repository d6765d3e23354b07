// Ledgers as text: the one table of `lockstep plan`, the start-up log and `lockstep status`.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "worker/plan/job_plan.h"

namespace lockstep {

// A row and a bar for each rank. `measured` is by rank too, or empty before there is a server.
std::vector<std::string> LedgerTable(std::span<const Ledger> planned,
                                     std::span<const MeasuredMemory> measured);

// As --kv-cache-dtype and --dtype spell it.
const char* KvDTypeName(const KvBlockFormat& format);

std::string QuantizationLine(absl::string_view formats);
std::string CapacityLine(const KvCapacity& capacity, int max_model_len);

// All of those.
std::vector<std::string> LedgerLines(const JobPlan& job, std::span<const MeasuredMemory> measured);

// A row for each rank, with what it holds of the model.
std::vector<std::string> SharesTable(const JobPlan& job);

}  // namespace lockstep
