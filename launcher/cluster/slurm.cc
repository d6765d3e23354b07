#include "launcher/cluster/slurm.h"

#include <algorithm>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr size_t kMaxNodes = 1 << 16;

// Splits at the commas that are outside any brackets.
std::vector<std::string> SplitItems(absl::string_view list) {
  std::vector<std::string> items(1);
  int depth = 0;
  for (const char c : list) {
    if (c == '[' || c == '(') ++depth;
    if (c == ']' || c == ')') --depth;
    if (c == ',' && depth == 0) {
      items.emplace_back();
    } else {
      items.back() += c;
    }
  }
  return items;
}

// A pattern may have several pairs of brackets, as in rack[1-2]n[1-4].
bool Expand(absl::string_view pattern, std::vector<std::string>& names) {
  const size_t open = pattern.find('[');
  const size_t close = pattern.find(']');
  if (open == pattern.npos && close == pattern.npos) {
    names.emplace_back(pattern);
    return !pattern.empty() && names.size() <= kMaxNodes;
  }
  if (close == pattern.npos || close < open) return false;
  for (const auto range : absl::StrSplit(pattern.substr(open + 1, close - open - 1), ',')) {
    const std::vector<absl::string_view> ends = absl::StrSplit(range, absl::MaxSplits('-', 1));
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last) ||
        last < first) {
      return false;
    }
    for (int64_t number = first; number <= last; ++number) {
      const std::string name =
          absl::StrFormat("%s%0*d%s", pattern.substr(0, open), ends.front().size(), number,
                          pattern.substr(close + 1));
      if (!Expand(name, names)) return false;
    }
  }
  return true;
}

// Turns 2(x3),1 into 2, 2, 2, 1. Empty if it cannot be read.
std::vector<int> ExpandCounts(absl::string_view list) {
  std::vector<int> counts;
  for (const absl::string_view item : absl::StrSplit(list, ',')) {
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(absl::StripSuffix(item, ")"), "(x");
    int count = 0;
    size_t times = 1;
    if (!absl::SimpleAtoi(parts.first, &count) ||
        (!parts.second.empty() && !absl::SimpleAtoi(parts.second, &times)) || times > kMaxNodes) {
      return {};
    }
    counts.insert(counts.end(), times, count);
  }
  return counts;
}

// Of gpu:a100:2(IDX:0,3),nic:1. Older versions leave out the number: gpu(IDX:0,3).
int CountGpus(absl::string_view resources) {
  int total = 0;
  for (const std::string& item : SplitItems(resources)) {
    const std::pair<absl::string_view, absl::string_view> parts =
        absl::StrSplit(absl::StripSuffix(item, ")"), "(IDX:");
    if (parts.first != "gpu" && !absl::StartsWith(parts.first, "gpu:")) continue;
    std::vector<std::string> indices;
    int count = 0;
    if (Expand(absl::StrCat("[", parts.second, "]"), indices)) {
      total += static_cast<int>(indices.size());
    } else if (absl::SimpleAtoi(parts.first.substr(parts.first.rfind(':') + 1), &count)) {
      total += count;
    }
  }
  return total;
}

// From lines like "Nodes=gpu[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:4(IDX:0-3)". False if there are none.
bool ReadGpus(absl::string_view details, std::vector<SlurmNode>& nodes) {
  bool found = false;
  for (const absl::string_view line : absl::StrSplit(details, '\n')) {
    std::vector<absl::string_view> fields = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (fields.empty() || !absl::ConsumePrefix(&fields.front(), "Nodes=") ||
        !absl::ConsumePrefix(&fields.back(), "GRES=")) {
      continue;
    }
    found = true;
    for (const auto& name : ExpandNodeList(fields.front()).value_or(std::vector<std::string>())) {
      const auto node = std::ranges::find(nodes, name, &SlurmNode::name);
      if (node != nodes.end()) node->num_gpus = CountGpus(fields.back());
    }
  }
  return found;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandNodeList(absl::string_view list) {
  std::vector<std::string> names;
  for (const std::string& pattern : SplitItems(list)) {
    if (!Expand(pattern, names)) return InvalidArgument(Quoted(list), " is not a list of nodes");
  }
  return names;
}

absl::StatusOr<std::vector<SlurmNode>> ReadAllocation(const Environment& environment,
                                                      absl::string_view details) {
  const auto variable = [&](const char* name) {
    return absl::NullSafeStringView(environment(name));
  };
  const auto names = ExpandNodeList(variable("SLURM_JOB_NODELIST"));
  if (!names.ok()) return WithContext("SLURM_JOB_NODELIST", names.status());

  // If no tasks were asked for, Slurm counts one for each CPU, and yet srun starts one a node.
  std::vector<int> tasks;
  if (environment("SLURM_NTASKS") || environment("SLURM_NTASKS_PER_NODE")) {
    tasks = ExpandCounts(variable("SLURM_TASKS_PER_NODE"));
  }
  if (tasks.size() != names->size()) tasks.assign(names->size(), 1);

  std::vector<SlurmNode> nodes;
  for (size_t i = 0; i < names->size(); ++i) nodes.push_back({(*names)[i], tasks[i]});
  if (ReadGpus(details, nodes)) return nodes;
  for (const char* name : {"SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"}) {
    const int num_gpus = CountGpus(absl::StrCat("gpu:", variable(name)));
    for (SlurmNode& node : nodes) node.num_gpus = num_gpus;
    if (num_gpus > 0) break;
  }
  return nodes;
}

std::string FindPmixPlugin(absl::string_view list) {
  for (const absl::string_view word : absl::StrSplit(list, absl::ByAnyChar(" \t\n,"))) {
    if (word == "pmix" || absl::StartsWith(word, "pmix_v")) return std::string(word);
  }
  return "";
}

}  // namespace lockstep
