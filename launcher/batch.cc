// `lockstep batch`. It is a client of a private job, so a line means what it would to a server.

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <stop_token>
#include <utility>

#include <glog/logging.h>

#include "launcher/batch/dispatcher.h"
#include "launcher/batch/progress.h"
#include "launcher/batch/request_file.h"
#include "launcher/batch/result_file.h"
#include "launcher/http/transfers.h"
#include "launcher/subcommands.h"
#include "worker/base/clock.h"
#include "worker/base/status.h"
#include "worker/engine/engine.h"

namespace lockstep {
namespace batch {
namespace {

// Takes the lines that have no result to the file of results. For one thread at a time.
class Session {
 public:
  Session(RequestFile& requests, ResultFile& results)
      : requests_(requests), results_(results), progress_(requests.tally()) {}

  absl::Status RefuseBadLines() {
    requests_.Rewind(RequestFile::State::kToRefuse);
    for (;;) {
      ASSIGN_OR_RETURN(const std::optional<Request> request, requests_.Next());
      if (!request) return results_.Sync();
      RETURN_IF_ERROR(Record(Result::OfBadLine(*request)));
    }
  }

  // Returns when every line has its result, or soon after `stop`.
  absl::Status Answer(Poster& poster, int max_in_flight, const std::stop_token& stop) {
    requests_.Rewind(RequestFile::State::kToSend);
    Dispatcher dispatcher(poster, [&] { return requests_.Next(); }, max_in_flight);
    progress_.Start();
    while (!dispatcher.done() && !stop.stop_requested()) {
      ASSIGN_OR_RETURN(const std::vector<Exchange> answered, dispatcher.Step(SteadyNow()));
      for (const Exchange& exchange : answered) {
        ASSIGN_OR_RETURN(const Result result,
                         Result::OfResponse(exchange.request, exchange.response));
        RETURN_IF_ERROR(Record(result));
      }
      RETURN_IF_ERROR(results_.SyncIfDue());
      progress_.ShowIfDue();
    }
    progress_.HideBar();
    return absl::OkStatus();
  }

  absl::Status Finish() {
    progress_.Finish();
    return results_.Sync();
  }

 private:
  absl::Status Record(const Result& result) {
    RETURN_IF_ERROR(results_.Append(result.text));
    requests_.MarkDone(result.key, /*succeeded=*/!result.fault);
    progress_.Count(result);
    return absl::OkStatus();
  }

  RequestFile& requests_;
  ResultFile& results_;
  Progress progress_;
};

// For each request that runs, another waits, already tokenized, to take its place.
int MaxInFlight(const EngineOptions& engine) {
  constexpr int kLeast = 32;
  const int wanted = std::clamp(2 * engine.max_num_seqs, kLeast, kMaxWaitingRequests);
  const int allowed = MakeRoomForConnections(wanted);
  LOG_IF(WARNING, allowed < std::min(wanted, engine.max_num_seqs))
      << "the limit on open files allows only " << allowed
      << " requests at once; raise `ulimit -Hn`";
  return allowed;
}

absl::Status AnswerWithAJob(Launch launch, Session& session) {
  const int max_in_flight = MaxInFlight(launch.options.engine);
  return WithPrivateJob(std::move(launch), [&](const PrivateServer& server) {
    return session.Answer(*Poster::Create(server.addresses.http, server.api_key, max_in_flight),
                          max_in_flight, server.ended);
  });
}

absl::StatusOr<ResultFile> OpenResults(const BatchOptions& options, RequestFile& requests) {
  if (std::error_code absent; std::filesystem::equivalent(options.input, options.output, absent)) {
    return InvalidArgument(options.output, " is also the input; give another output");
  }
  int64_t num_strays = 0;
  ASSIGN_OR_RETURN(ResultFile results,
                   ResultFile::Open(options.output, [&](const std::string& key, bool succeeded) {
                     if (!requests.MarkDone(key, succeeded)) ++num_strays;
                   }));
  const Tally& tally = requests.tally();
  LOG_IF(INFO, tally.num_done() > 0) << options.output << " has " << tally.num_done() << " of the "
                                     << tally.num_lines << " results already";
  LOG_IF(WARNING, num_strays > 0) << num_strays << " of the results in " << options.output
                                  << " match no line of the input; they stay, and are not counted";
  return results;
}

}  // namespace
}  // namespace batch

absl::Status Batch(const Launch& launch, const BatchOptions& options) {
  if (options.output == "-") {
    return InvalidArgument("the output must be a file, since it is the record of what is done");
  }
  if (launch.options.cluster.dry_run) return WithPrivateJob(launch, {});  // And touch no file.
  // Past `ulimit -f`, a write then fails as on a full disk. Unlike SIG_IGN, this ends at an exec.
  std::signal(SIGXFSZ, [](int) {});

  const ServerOptions& server = launch.options.server;
  std::vector<std::string> names = server.model.names;
  names.push_back(launch.options.model_as_typed);
  ASSIGN_OR_RETURN(batch::RequestFile requests,
                   batch::RequestFile::Open(options.input == "-" ? "/dev/stdin" : options.input,
                                            {std::move(names), server.policy.seed}));
  ASSIGN_OR_RETURN(batch::ResultFile results, batch::OpenResults(options, requests));

  batch::Session session(requests, results);
  const batch::Tally& tally = requests.tally();
  absl::Status status = session.RefuseBadLines();
  if (status.ok() && tally.num_missing() > 0) {
    status = batch::AnswerWithAJob(launch, session);
    if (ExitCode(status) > 1) return status;  // The same command would do no better.
    // A job that ends well before all is answered was told to.
    if (tally.num_missing() > 0) status.Update(absl::CancelledError("interrupted"));
  }
  status.Update(session.Finish());
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(status.message(), "; the same command does what is missing")};
}

}  // namespace lockstep
