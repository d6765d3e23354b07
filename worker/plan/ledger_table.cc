#include "worker/plan/ledger_table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "worker/base/sizes.h"
#include "worker/base/table.h"
#include "worker/plan/quantization_choice.h"

namespace lockstep {
namespace {

constexpr int kBarWidth = 64;

TableRow PlannedRow(size_t rank, const Ledger& ledger, bool labelled) {
  return {absl::StrCat(rank),
          labelled ? "planned" : "",
          ledger.unquantized_weights_bytes > ledger.weights_bytes
              ? FormatBytes(ledger.unquantized_weights_bytes)
              : "",
          FormatBytes(ledger.weights_bytes),
          FormatBytes(ledger.workspace_bytes),
          FormatBytes(ledger.overhead_bytes),
          FormatBytes(ledger.kv_floor_bytes),
          "",
          FormatBytes(ledger.kv_ceiling_bytes),
          FormatBytes(ledger.peak_bytes()),
          FormatBytes(ledger.budget_bytes),
          ledger.swap_bytes > 0 ? FormatBytes(ledger.swap_bytes) : ""};
}

TableRow MeasuredRow(const MeasuredMemory& memory) {
  const int64_t allocated =
      memory.weights_bytes + memory.workspace_bytes + memory.kv_committed_bytes;
  const std::optional<int64_t> overhead = memory.overhead_bytes;
  return {"",
          "measured",
          "",
          FormatBytes(memory.weights_bytes),
          FormatBytes(memory.workspace_bytes),
          overhead ? FormatBytes(*overhead) : "?",
          "",
          FormatBytes(memory.kv_committed_bytes),
          "",
          overhead ? FormatBytes(allocated + *overhead) : "?",
          "",
          ""};
}

// The closing bracket stands at the budget, so a plan that does not fit runs through it.
std::string Bar(const Ledger& ledger, int64_t committed_bytes, int64_t full_width_bytes) {
  const auto cells = [&](int64_t bytes) -> size_t {
    return std::lround(kBarWidth * static_cast<double>(bytes) /
                       static_cast<double>(full_width_bytes));
  };
  const std::array<std::pair<char, int64_t>, 6> ends = {
      {{'#', ledger.weights_bytes},
       {'=', ledger.weights_bytes + ledger.workspace_bytes},
       {'+', ledger.fixed_bytes()},
       {'K', ledger.fixed_bytes() + committed_bytes},
       {'k', ledger.peak_bytes()},
       {'.', ledger.budget_bytes}}};
  std::string bar;
  for (const auto& [mark, bytes] : ends) bar.resize(std::max(bar.size(), cells(bytes)), mark);
  return "[" + bar.insert(cells(ledger.budget_bytes), "]");
}

}  // namespace

std::vector<std::string> LedgerTable(std::span<const Ledger> planned,
                                     std::span<const MeasuredMemory> measured) {
  std::vector<TableRow> rows = {{"rank", "", "as floats", "weights", "workspace", "overhead",
                                 "KV floor", "KV now", "KV ceiling", "total", "budget",
                                 "host swap"}};
  int64_t widest_bytes = 1;
  for (size_t rank = 0; rank < planned.size(); ++rank) {
    rows.push_back(PlannedRow(rank, planned[rank], !measured.empty()));
    if (!measured.empty()) rows.push_back(MeasuredRow(measured[rank]));
    widest_bytes = std::max({widest_bytes, planned[rank].budget_bytes, planned[rank].peak_bytes()});
  }
  std::vector<std::string> lines = AlignTable(rows);
  for (size_t rank = 0; rank < planned.size(); ++rank) {
    const int64_t committed_bytes =
        measured.empty() ? planned[rank].kv_floor_bytes : measured[rank].kv_committed_bytes;
    lines.push_back(
        absl::StrFormat("%4d  %s", rank, Bar(planned[rank], committed_bytes, widest_bytes)));
  }
  lines.emplace_back("      # weights  = workspace  + overhead  K KV  k KV on demand  ] budget");
  return lines;
}

const char* KvDTypeName(const KvBlockFormat& format) {
  if (format.is_quantized()) return format.codes == Codes::kInt8 ? "int8" : "fp8";
  return format.dtype == DType::kFloat32 ? "float32" : "bfloat16";
}

std::string QuantizationLine(absl::string_view formats) {
  return absl::StrCat("Weights: ", formats);
}

std::string CapacityLine(const KvCapacity& capacity, int max_model_len) {
  // Rounded down, since 1.99 requests are not two.
  return absl::StrFormat(
      "KV capacity: %d blocks, %d tokens, %.2f full-length requests of %d tokens",
      capacity.num_blocks, capacity.num_tokens, std::floor(capacity.num_full_requests * 100) / 100,
      max_model_len);
}

std::vector<std::string> LedgerLines(const JobPlan& job, std::span<const MeasuredMemory> measured) {
  std::vector<Ledger> planned;
  for (const RankPlan& rank : job.ranks) planned.push_back(rank.ledger);
  std::vector<std::string> lines = LedgerTable(planned, measured);
  if (!job.config.formats.empty()) lines.push_back(QuantizationLine(DescribeFormats(job.config)));
  if (const int64_t bytes = job.caps.queued_bytes + job.caps.unsent_bytes; bytes > 0) {
    lines.push_back(absl::StrCat(
        "Requests and unsent answers: at most ", FormatBytes(bytes), " on rank 0",
        job.device == Device::kCuda ? "'s host"
                                    : ", from its overhead and any budget that is left over"));
  }
  if (job.kv_format.is_quantized()) {
    lines.push_back(absl::StrCat("KV cache: ", KvDTypeName(job.kv_format),
                                 ", with a scale for each key and value"));
  }
  lines.push_back(CapacityLine(job.kv_capacity(), job.limits.max_model_len));
  if (job.limiting_rank && job.ranks.size() > 1) {
    absl::StrAppend(&lines.back(), "; limited by the budget of rank ", *job.limiting_rank);
  }
  return lines;
}

std::vector<std::string> SharesTable(const JobPlan& job) {
  const ModelConfig& config = job.config;
  const auto count = [](Range part, int all) { return absl::StrCat(part.size(), " of ", all); };
  const auto percent = [](Range part, int all) {
    return absl::StrFormat("%.1f%%", 100.0 * part.size() / all);
  };
  std::vector<TableRow> rows = {{"rank", "heads", "KV heads", "MLP", "vocabulary"}};
  for (size_t rank = 0; rank < job.ranks.size(); ++rank) {
    const Shard& shard = job.ranks[rank].shard;
    rows.push_back({absl::StrCat(rank), count(shard.heads, config.num_heads),
                    count(shard.kv_heads, config.num_kv_heads), percent(shard.ffn, config.ffn_size),
                    percent(shard.vocab, config.vocab_size)});
  }
  return AlignTable(rows);
}

}  // namespace lockstep
