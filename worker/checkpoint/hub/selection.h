// Which of a repository's files lockstep reads, and how a snapshot comes to hold them.
#pragma once

#include <string>
#include <vector>

#include <absl/status/status.h>

#include "worker/checkpoint/hub/cache.h"
#include "worker/checkpoint/hub/download.h"
#include "worker/checkpoint/hub/hub.h"
#include "worker/checkpoint/hub/listing.h"
#include "worker/checkpoint/hub/protocol.h"

namespace lockstep::hub {

inline constexpr char kConfigFile[] = "config.json";

// The files that a snapshot lacks, less those that the commit is known not to have.
struct Gaps {
  std::vector<std::string> essential;
  std::vector<std::string> optional;  // The commit has them, but a model can run without.
  std::vector<std::string> doubtful;  // Optional, and only the hub knows if the commit has them.

  bool usable() const { return essential.empty(); }
  bool complete() const { return essential.empty() && optional.empty() && doubtful.empty(); }
};

// Looks at the cache alone.
Gaps FindGaps(const Snapshot& snapshot, ModelFiles files);

// Fetches `files` from a commit that has `listing`. Afterwards FindGaps finds none.
absl::Status FillSnapshot(HubClient& client, const Snapshot& snapshot, const FileNames& listing,
                          ModelFiles files, DownloadOptions options);

}  // namespace lockstep::hub
