#pragma once

#include <string>
#include <vector>

#include <absl/status/status.h>

#include "worker/checkpoint/hub/cache.h"
#include "worker/checkpoint/hub/protocol.h"

namespace lockstep::hub {

struct DownloadOptions {
  bool show_progress = false;
  // Also ask the hub about files that the snapshot has, and replace those of another size.
  bool check_cached_sizes = false;
};

// Puts `files` into `snapshot`, starting them in the order given, a few at a time. It transfers
// nothing unless the hub grants every file and the disk has room for all, and it leaves to another
// process any file which that one is already fetching.
absl::Status DownloadFiles(HubClient& client, const Snapshot& snapshot,
                           const std::vector<std::string>& files, DownloadOptions options);

}  // namespace lockstep::hub
