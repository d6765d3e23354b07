#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "worker/api/served_model.h"
#include "worker/api/server.h"
#include "worker/engine/coordinator.h"
#include "worker/engine/rank.h"
#include "worker/flags/job_options.h"

namespace lockstep {

// What rank 0 does besides computing: it listens, announces the job, and obeys orders to end it.
class Leader {
 public:
  explicit Leader(const JobOptions& options) : options_(options) {}

  // Does all that can fail without the weights, so that such a failure comes before they load.
  absl::Status Prepare(const std::filesystem::path& folder);

  // Returns once the job has been told to end, and the followers have been dismissed.
  absl::Status Serve(Rank& rank);

 private:
  absl::Status Announce(const Rank& rank) const;
  void ObeyOrders(int orders_fd, int done_fd, Coordinator& coordinator) const;

  const JobOptions& options_;
  std::optional<ServedModel> model_;
  std::unique_ptr<ApiServer> server_;
};

}  // namespace lockstep
