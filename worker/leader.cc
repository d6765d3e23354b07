#include "worker/leader.h"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <thread>

#include <absl/strings/match.h>
#include <glog/logging.h>
#include <nlohmann/json.hpp>

#include "worker/base/address.h"
#include "worker/base/file.h"
#include "worker/base/json.h"
#include "worker/base/status.h"
#include "worker/cluster/host.h"
#include "worker/cluster/launcher_channel.h"

namespace lockstep {
namespace {

// An address that a client can dial, even when the server listens on all of its host's.
std::string DialAddress(const JobOptions& options, int port) {
  std::string host = options.server.listen.host;
  if (IsWildcard(host))
    host = options.advertised_host.empty() ? HostName() : options.advertised_host;
  return JoinHostPort(host, port);
}

std::string EndpointJson(const Addresses& addresses, const ListenOptions& listen,
                         const std::vector<RankInfo>& ranks) {
  Json endpoint = {{"grpc", addresses.grpc}, {"http", addresses.http}, {"ranks", Json::array()}};
  if (!listen.api_keys.empty()) endpoint["api_key"] = listen.api_keys.front();
  if (!listen.tls_certificate_file.empty()) {
    endpoint["tls_certificate"] = std::filesystem::absolute(listen.tls_certificate_file);
  }
  for (const RankInfo& rank : ranks) {
    endpoint["ranks"].push_back(
        {{"rank", rank.rank}, {"host", rank.host}, {"pid", rank.pid}, {"device", rank.device}});
  }
  return ToJsonLine(endpoint) + "\n";
}

}  // namespace

bool RanksObeySignals(const JobOptions& options) {
  return !options.supervised || std::getenv("SLURM_JOB_ID") != nullptr;
}

absl::Status Leader::Prepare(const std::filesystem::path& folder) {
  const ServerOptions& server = options_.server;
  ASSIGN_OR_RETURN(auto listening, ApiServer::Listen(server.listen, server.policy));
  {
    const absl::MutexLock lock(&mutex_);
    server_ = std::move(listening);
  }
  if (const std::filesystem::path file = server.endpoint_file; !file.empty()) {
    std::error_code unreadable;
    if (const auto found = symlink_status(file, unreadable);
        exists(found) && !is_regular_file(found)) {
      return InvalidArgument("--endpoint-file ", file.string(),
                             " is not a regular file, and would be replaced; give a new name");
    }
    // One left by an earlier job would send clients to the wrong place.
    const bool absent = unlink(file.c_str()) == 0 || errno == ENOENT;
    if (!absent || access(absolute(file).parent_path().c_str(), W_OK) != 0) {
      return FileError("write the --endpoint-file", file);
    }
  }
  ASSIGN_OR_RETURN(model_, ServedModel::Load(folder, options_.model_as_typed, server.model,
                                             options_.engine.load_format != LoadFormat::kDummy));
  if (model_->tokenizer) primer_ = std::jthread(&Tokenizer::Prime, model_->tokenizer.get());
  return absl::OkStatus();
}

absl::Status Leader::Serve(Rank& rank) {
  model_->LogChatSupport();
  Coordinator coordinator(rank);
  server_->Serve(*model_, coordinator);
  Pipe done;
  std::jthread obeyer([&] { ObeyOrders(done.read_end.get(), coordinator); });

  absl::Status status = Announce(rank);
  if (!status.ok()) coordinator.Stop(absl::ZeroDuration());
  status.Update(coordinator.Run());

  rank.pulse().Enter(Phase::kStopping);
  done.write_end = UniqueFd();
  obeyer.join();
  const absl::MutexLock lock(&mutex_);
  Withdraw();
  server_.reset();  // It must not outlive the coordinator.
  return status;
}

void Leader::Abort(absl::string_view reason) {
  mutex_.Lock();
  Withdraw();
  if (server_) server_->Abort(absl::UnavailableError(reason));
}

// Only if the file lists this process: on another host, its path may name another job's.
void Leader::Withdraw() const {
  const std::filesystem::path file = options_.server.endpoint_file;
  if (std::error_code ignored; !is_regular_file(file, ignored)) return;
  const std::string own =
      absl::StrCat("\"host\":", ToJsonLine(HostName()), ",\"pid\":", getpid(), ",");
  if (absl::StrContains(ReadTextFile(file).value_or(""), own)) unlink(file.c_str());
}

absl::Status Leader::Announce(const Rank& rank) {
  const ListenOptions& listen = options_.server.listen;
  const Addresses addresses = {.grpc = DialAddress(options_, server_->grpc_port()),
                               .http = DialAddress(options_, server_->http_port())};
  if (const std::string& file = options_.server.endpoint_file; !file.empty()) {
    const absl::MutexLock lock(&mutex_);  // Not after Abort.
    RETURN_IF_ERROR(
        WriteFileAtomically(file, EndpointJson(addresses, listen, rank.all_ranks()), 0600));
  }
  if (options_.supervised) {
    std::cout << EncodeReport(addresses) << std::flush;
  } else {
    LOG(INFO) << ReadyLine(addresses);
  }
  return absl::OkStatus();
}

// Returns after an order to stop, or when `done_fd` reaches its end.
void Leader::ObeyOrders(int done_fd, Coordinator& coordinator) const {
  const int launcher_fd = options_.supervised ? STDIN_FILENO : -1;
  const int signals_fd = RanksObeySignals(options_) ? OrdersFromSignals().read_end.get() : -1;
  std::array<pollfd, 3> inputs = {{{done_fd, POLLIN}, {launcher_fd, POLLIN}, {signals_fd, POLLIN}}};
  for (Order order = Order::kDrain; order != Order::kStop;) {
    PCHECK(TEMP_FAILURE_RETRY(poll(inputs.data(), inputs.size(), -1)) > 0);
    if (inputs[0].revents != 0) return;
    order = ReceiveOrder(inputs[1].revents != 0 ? launcher_fd : signals_fd);
    server_->Drain();
    coordinator.Stop(
        absl::Seconds(order == Order::kStop ? 0 : options_.server.shutdown_timeout_seconds));
  }
}

}  // namespace lockstep
