#include "launcher/job.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <thread>
#include <utility>

#include <absl/synchronization/notification.h>
#include <glog/logging.h>

#include "launcher/client/endpoint_file.h"
#include "launcher/cluster/process.h"
#include "launcher/placement.h"
#include "launcher/supervisor.h"
#include "worker/base/clock.h"
#include "worker/base/random.h"
#include "worker/base/status.h"
#include "worker/cluster/host.h"
#include "worker/fetch_model.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr char kEveryAddress[] = "0.0.0.0";
constexpr absl::Duration kLongestPause = absl::Seconds(30);
// A client can lose its server before the launcher has heard why.
constexpr absl::Duration kTimeToExplain = absl::Seconds(5);

// Of a flag that the workers get twice, the last counts.
void SetFlag(std::vector<std::string>& flags, absl::string_view name, absl::string_view value) {
  flags.push_back(absl::StrCat(name, "=", value));
}

void UseNewKey(JobOptions& options) {
  options.server.listen.api_keys = {RandomHex(24)};
  ExportVariables(options);
}

absl::StatusOr<Layout> ChooseLayout(JobOptions options) {
  ASSIGN_OR_RETURN(const std::optional<Layout> layout, ClusterLayout(options));
  // This host says nothing about others, so their ranks judge the plan.
  if (layout && !layout->is_local()) return *layout;
  if (layout) options.num_ranks = layout->num_ranks();
  ASSIGN_OR_RETURN(const int num_ranks, CheckLaunch(options));
  return layout.value_or(LocalLayout(num_ranks));
}

// Returns whether the server had to leave loopback, which the launcher cannot reach on another
// host.
bool ListenWhereReachable(Launch& launch, const Layout& layout) {
  const Layout::Host& first = layout.hosts.front();
  if (first.name_is_public) SetFlag(launch.worker_flags, "--advertised-host", first.name);
  if (first.is_local || launch.chose_listen_host) return false;
  launch.options.server.listen.host = kEveryAddress;
  SetFlag(launch.worker_flags, "--host", kEveryAddress);
  return true;
}

// On another host, a rank starts in its user's home.
void MakePathsAbsolute(Launch& launch) {
  const auto set = [&](const char* flag, const std::string& path) {
    if (!path.empty() && fs::path(path).is_relative()) {
      SetFlag(launch.worker_flags, flag, fs::absolute(path).string());
    }
  };
  const ServerOptions& server = launch.options.server;
  set("--endpoint-file", server.endpoint_file);
  set("--ssl-certfile", server.listen.tls_certificate_file);
  set("--ssl-keyfile", server.listen.tls_key_file);
  std::error_code is_no_path;
  if (fs::exists(server.model.chat_template, is_no_path)) {
    set("--chat-template", server.model.chat_template);
  }
  if (const std::string& from = server.model.generation_config; from != "auto" && from != "vllm") {
    set("--generation-config", from);
  }
}

// The workers get the folders, so they need no network.
absl::StatusOr<Ranks> Prepare(Launch& launch, Layout layout) {
  JobOptions options = launch.options;
  if (options.cluster.dry_run) options.engine.load_format = LoadFormat::kDummy;  // No weights.
  ASSIGN_OR_RETURN(const fs::path tokenizer, FetchTokenizer(options));
  ASSIGN_OR_RETURN(const fs::path fetched, FetchModel(options, layout.num_ranks()));
  const fs::path folder = absolute(fetched);
  LogNotes(launch);
  WarnIfExposed(options.server.listen);

  if (!layout.is_local()) MakePathsAbsolute(launch);
  Ranks ranks = {.layout = std::move(layout),
                 .arguments = {folder, "--supervised", "--model-as-typed=" + options.source.model},
                 .files = {folder / "config.json"}};
  std::ranges::copy(launch.worker_flags, std::back_inserter(ranks.arguments));
  if (!tokenizer.empty()) {
    SetFlag(ranks.arguments, "--tokenizer", ranks.files.emplace_back(absolute(tokenizer)));
  }
  return ranks;
}

std::string PortOf(const std::string& address) { return address.substr(address.rfind(':') + 1); }

// Returns false if an order to end the job comes first.
bool Pause(absl::Duration time) {
  const absl::Time end = SteadyNow() + time;
  do {
    if (Process::Await({}, end, OrdersFromSignals().read_end.get())) return false;
  } while (SteadyNow() < end);
  return true;
}

bool StopsWithin(const std::stop_token& token, absl::Duration time) {
  absl::Notification stopped;
  const std::stop_callback notify(token, [&] { stopped.Notify(); });
  return stopped.WaitForNotificationWithTimeout(time);
}

// Each start of the ranks ends with `on_gone`.
absl::Status KeepRunning(Ranks ranks, const JobOptions& options,
                         const std::function<void(const Addresses&)>& on_ready,
                         const std::function<void()>& on_gone) {
  bool has_served = false;
  std::string grpc_address;
  // A hostfile's name for another host need not be that host's own.
  std::optional<std::string> first_host;
  if (ranks.layout.hosts.front().is_local) first_host = HostName();
  ranks.on_ready = [&](const Addresses& addresses) {
    on_ready(addresses);
    grpc_address = addresses.grpc;
    if (std::exchange(has_served, true)) return;
    SetFlag(ranks.arguments, "--grpc-port", PortOf(addresses.grpc));
    SetFlag(ranks.arguments, "--port", PortOf(addresses.http));
  };
  absl::Duration pause;
  for (int restart = 1;; ++restart) {
    const Outcome outcome = Supervise(ranks, options);
    on_gone();
    // Rank 0 removes it too, if it lives to.
    if (outcome.was_ready && outcome.died) {
      WithdrawEndpointFile(options.server.endpoint_file, grpc_address, first_host);
    }
    // Once the job has served, a host that is away or a port that is held may yet come back.
    const bool may_recover = ExitCode(outcome.status) == 1 && (outcome.died || has_served);
    if (!may_recover || outcome.was_told_to_end || restart > options.cluster.max_restarts) {
      return outcome.status;
    }
    LOG(WARNING) << outcome.status.message() << " (restart " << restart << " of "
                 << options.cluster.max_restarts << ")";
    pause = outcome.was_ready ? absl::ZeroDuration()
                              : std::clamp(2 * pause, absl::Seconds(1), kLongestPause);
    if (!Pause(pause)) return outcome.status;
  }
}

}  // namespace

absl::Status Serve(Launch launch) {
  JobOptions& options = launch.options;
  ASSIGN_OR_RETURN(Layout layout, ChooseLayout(options));
  // Nobody has asked for an open server, so it gets a key, and a file to tell that in.
  if (ListenWhereReachable(launch, layout) && options.server.listen.api_keys.empty()) {
    UseNewKey(options);
    std::string& file = options.server.endpoint_file;
    if (file.empty()) file = absl::StrCat("lockstep-", getpid(), ".json");
    launch.notes.push_back(absl::StrCat("rank 0 is on ", layout.hosts.front().name,
                                        ", so it listens beyond loopback, with a new key that ",
                                        file, " will hold"));
  }
  ASSIGN_OR_RETURN(Ranks ranks, Prepare(launch, std::move(layout)));
  if (options.cluster.dry_run) return PrintCommand(ranks, options);
  const auto announce = [](const Addresses& addresses) { LOG(INFO) << ReadyLine(addresses); };
  return KeepRunning(std::move(ranks), options, announce, [] {});
}

absl::Status WithPrivateJob(Launch launch,
                            const std::function<absl::Status(const PrivateServer&)>& client) {
  JobOptions& options = launch.options;
  ASSIGN_OR_RETURN(Layout layout, ChooseLayout(options));
  ListenWhereReachable(launch, layout);
  UseNewKey(options);
  SetFlag(launch.worker_flags, "--grpc-port", "0");  // And so HTTP's too.
  // SIGTERM, as from `timeout`, is about this very client, so there is nothing to drain.
  SetFlag(launch.worker_flags, "--shutdown-timeout", "0");
  options.server.shutdown_timeout_seconds = 0;
  ASSIGN_OR_RETURN(Ranks ranks, Prepare(launch, std::move(layout)));
  if (options.cluster.dry_run) return PrintCommand(ranks, options);

  absl::Status result = absl::CancelledError("interrupted");
  std::jthread thread;
  const auto start_client = [&](const Addresses& addresses) {
    thread = std::jthread([&, addresses](const std::stop_token& ended) {
      const absl::Status status =
          client({addresses, options.server.listen.api_keys.front(), ended});
      if (absl::IsUnavailable(status) && StopsWithin(ended, kTimeToExplain)) return;
      if (status.ok() && ended.stop_requested()) return;
      result = status;
      StopJob();
    });
  };
  RETURN_IF_ERROR(KeepRunning(std::move(ranks), options, start_client, [&] { thread = {}; }));
  return result;
}

}  // namespace lockstep
