#include "launcher/cluster/layout.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include "launcher/cluster/hostfile.h"
#include "launcher/cluster/process.h"
#include "launcher/cluster/slurm.h"
#include "worker/base/status.h"
#include "worker/cluster/host.h"

namespace lockstep {
namespace {

in_addr_t Ipv4(const sockaddr* address) {
  return ntohl(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
}

bool IsOwnAddress(in_addr_t address) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return false;
  bool found = false;
  for (const ifaddrs* own = all; own != nullptr; own = own->ifa_next) {
    found |= own->ifa_addr && own->ifa_addr->sa_family == AF_INET && Ipv4(own->ifa_addr) == address;
  }
  freeifaddrs(all);
  return found;
}

void Locate(Layout::Host& host) {
  const std::string own_name = HostName();
  host.is_local = absl::EqualsIgnoreCase(host.name, own_name) ||
                  absl::StartsWithIgnoreCase(own_name, host.name + ".");
  const addrinfo hints = {.ai_family = AF_INET};
  if (addrinfo* found = nullptr; getaddrinfo(host.name.c_str(), nullptr, &hints, &found) == 0) {
    const in_addr_t address = Ipv4(found->ai_addr);
    freeaddrinfo(found);
    host.name_is_public = address >> IN_CLASSA_NSHIFT != IN_LOOPBACKNET;
    host.is_local |= !host.name_is_public || IsOwnAddress(address);
  }
}

// Each host comes with as many ranks as it has slots, and keeps those among the first `wanted`.
absl::Status Fill(Layout& layout, std::optional<int> wanted, absl::string_view slots,
                  absl::string_view way_out) {
  const int num_slots = layout.num_ranks();
  if (wanted > num_slots) {
    return InvalidArgument("--tensor-parallel-size is ", *wanted, ", but ", slots, " only ",
                           num_slots, "; use -np ", num_slots, ", or ", way_out);
  }
  for (Layout::Host& host : layout.hosts) Locate(host);
  const auto own = std::ranges::find_if(layout.hosts, &Layout::Host::is_local);
  if (own != layout.hosts.end())
    std::rotate(layout.hosts.begin(), own, own + 1);  // As mpirun does.
  int left = wanted.value_or(num_slots);
  for (Layout::Host& host : layout.hosts) {
    host.num_ranks = std::min(host.num_ranks, left);
    left -= host.num_ranks;
  }
  std::erase_if(layout.hosts, [](const Layout::Host& host) { return host.num_ranks == 0; });
  return absl::OkStatus();
}

absl::StatusOr<Layout> ListedLayout(const JobOptions& options) {
  const ClusterOptions& cluster = options.cluster;
  ASSIGN_OR_RETURN(const std::vector<Host> hosts, cluster.hosts.empty()
                                                      ? ReadHostfile(cluster.hostfile)
                                                      : ParseHostList(cluster.hosts));
  Layout layout;
  for (const Host& host : hosts) layout.hosts.push_back({host.name, host.user, host.slots});
  RETURN_IF_ERROR(
      Fill(layout, options.num_ranks, "the hosts' slots are",
           cluster.hosts.empty() ? "give them more with slots=N" : "give them more with HOST:N"));
  return layout;
}

int NumberIn(const char* variable) {
  int number = 0;
  return absl::SimpleAtoi(absl::NullSafeStringView(std::getenv(variable)), &number) ? number : 0;
}

// A step can ask for GPUs by the node only if its job has. A total is spread without regard to
// ranks.
bool SrunCanShareGpus(const Layout& layout) {
  const auto [least, most] =
      std::ranges::minmax(layout.hosts, {}, &Layout::Host::num_allocated_gpus);
  return layout.hosts.size() == 1 ||
         (least.num_allocated_gpus == most.num_allocated_gpus && !std::getenv("SLURM_GPUS"));
}

absl::StatusOr<Layout> AllocatedLayout(const JobOptions& options) {
  const absl::Duration patience = absl::Seconds(options.cluster.launch_timeout_seconds);
  const std::string details =
      OutputOf({"scontrol", "--details", "show", "job", std::getenv("SLURM_JOB_ID")}, patience);
  ASSIGN_OR_RETURN(const std::vector<SlurmNode> nodes, ReadAllocation(std::getenv, details));
  const bool on_gpus =
      options.engine.device != Device::kCpu && std::ranges::any_of(nodes, &SlurmNode::num_gpus);
  Layout layout;
  for (const SlurmNode& node : nodes) {
    layout.hosts.push_back({.name = node.name,
                            .num_ranks = on_gpus ? node.num_gpus : node.num_tasks,
                            .num_allocated_gpus = on_gpus ? node.num_gpus : 0});
  }
  // CPU ranks can share the cores of a task.
  for (size_t i = 0; !on_gpus && layout.num_ranks() < options.num_ranks; ++i) {
    ++layout.hosts[i % nodes.size()].num_ranks;
  }
  RETURN_IF_ERROR(
      Fill(layout, options.num_ranks, "the allocation's GPUs are", "ask Slurm for more"));

  // A script may have given us a part of its GPUs, and srun would list them all again.
  const char* visible = std::getenv(kVisibleDevices);
  if (on_gpus && visible && layout.is_local() && options.cluster.starter != Starter::kSrun) {
    int& count = layout.hosts.front().num_ranks;
    while (!options.num_ranks && count > 1 && VisibleDeviceFor(visible, count - 1).empty()) --count;
    return layout;
  }
  if (options.cluster.starter == Starter::kMpirun) return layout;
  // Its variables can outlive a job, as in a tmux that was started there, and srun would refuse.
  const bool is_running = absl::StrContains(details, "JobState=RUNNING");
  if (!is_running && layout.is_local() && options.cluster.starter == Starter::kAuto) return layout;
  if (on_gpus && !SrunCanShareGpus(layout)) {
    return InvalidArgument(
        "Slurm cannot give each rank all the GPUs of its node in this ",
        "allocation; ask for --gpus-per-node rather than --gpus or --gpus-per-task");
  }
  layout.pmix_plugin = FindPmixPlugin(OutputOf({"srun", "--mpi=list"}, patience));
  if (!layout.pmix_plugin.empty()) {
    layout.starter = Starter::kSrun;
  } else if (options.cluster.starter == Starter::kSrun) {
    return InvalidArgument("--launcher srun needs PMIx, which `srun --mpi=list` does not show; ",
                           "use --launcher mpirun");
  }
  return layout;
}

// The launcher is a task of `srun`, so it stays within what that has given it.
absl::StatusOr<std::optional<Layout>> LayoutInTask(const JobOptions& options) {
  if (const int num_tasks = NumberIn("SLURM_STEP_NUM_TASKS"); num_tasks > 1) {
    return InvalidArgument("srun has started lockstep ", num_tasks, " times, and each would start ",
                           "a job of its own; leave out srun, or use `srun --mpi=pmix ",
                           "lockstep-worker`. For separate jobs, add --hosts localhost:N");
  }
  const int num_gpus = NumberIn("SLURM_GPUS_ON_NODE");
  if (num_gpus == 0 || options.num_ranks || options.engine.device == Device::kCpu) {
    return std::nullopt;
  }
  return LocalLayout(num_gpus);
}

}  // namespace

int Layout::num_ranks() const {
  return std::transform_reduce(hosts.begin(), hosts.end(), 0, std::plus(),
                               std::mem_fn(&Host::num_ranks));
}

bool Layout::is_local() const { return std::ranges::all_of(hosts, &Host::is_local); }

std::string Layout::Table() const {
  std::string table;
  int first = 0;
  for (const Host& host : hosts) {
    const int last = first + host.num_ranks - 1;
    absl::StrAppend(&table, first == last ? "rank " : absl::StrCat("ranks ", first, "-"), last,
                    " on ", host.name, "\n");
    first = last + 1;
  }
  return table;
}

Layout LocalLayout(int num_ranks) {
  return {.hosts = {{.name = HostName(), .num_ranks = num_ranks, .is_local = true}}};
}

absl::StatusOr<std::optional<Layout>> ClusterLayout(const JobOptions& options) {
  const ClusterOptions& cluster = options.cluster;
  const bool listed = !cluster.hostfile.empty() || !cluster.hosts.empty();
  const bool in_job = std::getenv("SLURM_JOB_ID") && std::getenv("SLURM_JOB_NODELIST");
  // A shell on a terminal of srun's is a task too, but one that speaks for the whole allocation.
  const bool in_task = in_job && std::getenv("SLURM_STEP_ID") && !std::getenv("SLURM_PTY_PORT");
  if (in_job && !in_task && !listed) return AllocatedLayout(options);

  if (cluster.starter == Starter::kSrun) {
    return InvalidArgument("--launcher srun takes its hosts from an allocation; ",
                           listed ? "leave out the list of hosts, or use --launcher mpirun"
                                  : "run lockstep under sbatch or salloc, and without srun");
  }
  if (listed) return ListedLayout(options);
  if (in_task) return LayoutInTask(options);
  return std::nullopt;
}

}  // namespace lockstep
