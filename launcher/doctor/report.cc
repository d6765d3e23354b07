#include "launcher/doctor/report.h"

#include <algorithm>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "worker/base/sizes.h"

namespace lockstep {
namespace {

using absl::StrCat;
using Row = std::vector<std::string>;
using Ranks = std::span<const RankFacts>;

std::string Table(const std::vector<Row>& rows) {
  std::vector<int> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
    }
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      absl::StrAppendFormat(&line, "  %-*s", widths[i], row[i]);
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return text;
}

std::string Count(int64_t count, absl::string_view noun) {
  return StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string OrDash(const std::string& text) { return text.empty() ? "-" : text; }

const char* Name(Finding::Severity severity) {
  return severity == Finding::Severity::kError ? "error" : "warning";
}

std::string HostSummary(const RankFacts& rank, const std::string& model_folder) {
  const HostFacts& host = rank.host;
  std::vector<Row> rows = {{"lockstep", host.lockstep_version}, {"MPI", host.mpi_version}};
  if (!rank.gpu) {
    rows.push_back({"device", rank.why_cpu.empty() ? "the CPU, as asked" : rank.why_cpu});
  } else if (const CudaVersions& versions = rank.gpu->versions; !versions.cuda.empty()) {
    rows.push_back({"driver", StrCat(OrDash(versions.driver), ", for CUDA up to ",
                                     OrDash(versions.driver_cuda))});
    rows.push_back({"CUDA", versions.cuda});
    rows.push_back({"NCCL", versions.nccl});
  }
  rows.push_back({"cores", StrCat(host.num_cores, ", on ",
                                  Count(std::max(host.num_numa_nodes, 1), "NUMA node"))});
  rows.push_back({"/dev/shm", FormatBytes(host.shared_memory_free_bytes) + " free"});
  if (rank.gpu && host.has_infiniband) {
    rows.push_back({"locked memory", host.locked_memory_bytes
                                         ? "up to " + FormatBytes(*host.locked_memory_bytes)
                                         : "unlimited"});
  }
  if (!model_folder.empty()) {
    rows.push_back({"model", model_folder + (rank.model_error.empty() ? "" : " (see below)")});
  }
  return Table(rows);
}

std::string RankTable(Ranks ranks) {
  std::vector<Row> rows = {{"rank", "CPUs", "node", "threads"}};
  if (ranks[0].gpu) {
    rows[0].insert(rows[0].end(), {"GPU", "node", "memory", "others hold", "UUID"});
  }
  for (const RankFacts& rank : ranks) {
    Row& row = rows.emplace_back(Row{StrCat(rank.rank), rank.cpu.cpus,
                                     OrDash(absl::StrJoin(rank.cpu.numa_nodes, ",")),
                                     StrCat(rank.cpu.num_threads)});
    if (!rank.gpu) continue;
    const GpuFacts& gpu = *rank.gpu;
    const auto size = [&](int64_t bytes) { return gpu.error.empty() ? FormatBytes(bytes) : "-"; };
    row.insert(row.end(), {OrDash(gpu.name), gpu.numa_node ? StrCat(*gpu.numa_node) : "-",
                           size(gpu.total_bytes), size(gpu.others_bytes), OrDash(gpu.claim.uuid)});
  }
  return Table(rows);
}

std::string PeerTable(Ranks ranks) {
  constexpr const char* kPaths[] = {"?", "none", "PCIe", "NVLink"};
  std::vector<Row> rows = {{"peer access"}};
  for (const RankFacts& from : ranks) {
    if (!from.gpu || from.gpu->peers.empty()) return "";
    rows[0].push_back(StrCat("to ", from.rank));
    Row& row = rows.emplace_back(Row{StrCat("from ", from.rank)});
    for (const RankFacts& to : ranks) {
      const auto peer = std::ranges::find(from.gpu->peers, to.rank, &PeerFacts::rank);
      row.emplace_back(peer == from.gpu->peers.end() ? "-" : kPaths[static_cast<int>(peer->path)]);
    }
  }
  return Table(rows) + "\n";
}

std::string AllReduceSummary(const Examination& examination) {
  const Ranks ranks = examination.ranks;
  const AllReduceFacts& first = ranks[0].all_reduce;
  if (first.outcome == AllReduceFacts::Outcome::kSkipped) {
    return ranks.size() == 1 && examination.obstacles.empty()
               ? "All-reduce: one rank needs none; try -np 2\n"
               : "All-reduce: not tried\n";
  }
  if (std::ranges::any_of(ranks, [](auto& rank) { return rank.all_reduce.went_wrong(); })) {
    return "All-reduce: failed\n";
  }
  std::vector<Row> rows;
  for (const auto& [num_tokens, bytes, seconds] : first.times) {
    rows.push_back({Count(num_tokens, "token"), FormatBytes(bytes),
                    seconds < 1e-3 ? absl::StrFormat("%5.1f us", seconds * 1e6)
                                   : absl::StrFormat("%5.1f ms", seconds * 1e3)});
    if (num_tokens == 1) continue;  // Its time is all latency.
    rows.back().push_back(absl::StrFormat("%.2f GB/s", static_cast<double>(bytes) / seconds / 1e9));
  }
  return StrCat("All-reduce: correct on ", ranks.size(), " ranks, over ", first.transport, "\n",
                Table(rows));
}

std::string Verdict(std::span<const Finding> findings) {
  const int num_errors = CountErrors(findings);
  if (num_errors > 0) return Count(num_errors, "error") + " would stop a job.\n";
  if (findings.empty()) return "All is well.\n";
  return StrCat("A job would run, with ", Count(std::ssize(findings), "warning"), ".\n");
}

}  // namespace

std::string TextReport(const Examination& examination, std::span<const Finding> findings) {
  std::string text;
  for (const std::vector<RankFacts>& ranks : GroupByHost(examination.ranks)) {
    absl::StrAppend(&text, "Host ", ranks[0].host.name, "\n",
                    HostSummary(ranks[0], examination.model_folder), "\n", RankTable(ranks), "\n",
                    PeerTable(ranks));
  }
  if (!examination.ranks.empty()) text += AllReduceSummary(examination) + "\n";
  for (const Finding& finding : findings) {
    absl::StrAppend(&text, Name(finding.severity), finding.hosts.empty() ? "" : " on ",
                    absl::StrJoin(finding.hosts, ", "), ": ", finding.problem,
                    "\n  fix: ", finding.fix, "\n\n");
  }
  return text + Verdict(findings);
}

std::string JsonReport(const Examination& examination, std::span<const Finding> findings) {
  Json report = {{"ok", CountErrors(findings) == 0},
                 {"findings", Json::array()},
                 {"model", nullptr},
                 {"ranks", Json::array()}};
  for (const Finding& finding : findings) {
    report["findings"].push_back({{"severity", Name(finding.severity)},
                                  {"hosts", finding.hosts},
                                  {"problem", finding.problem},
                                  {"fix", finding.fix}});
  }
  if (!examination.model_folder.empty()) report["model"] = examination.model_folder;
  for (const RankFacts& rank : examination.ranks) report["ranks"].push_back(ToJson(rank));
  return ToJsonLine(report) + "\n";
}

}  // namespace lockstep
