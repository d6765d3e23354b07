#pragma once

#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/time/time.h>

#include "launcher/cluster/layout.h"
#include "worker/flags/job_options.h"

namespace lockstep {

// Asks each of the other hosts, all at once, whether it can run the worker and read `files`, and
// names those that cannot or do not answer. mpirun would wait for a silent host for ever, and does
// not say which one has failed. kCancelled as soon as `interrupt_fd` can be read. The deadline is
// by SteadyNow.
absl::Status CheckHosts(const Layout& layout, const ClusterOptions& options,
                        const std::vector<std::string>& files, absl::Time deadline,
                        int interrupt_fd);

// Open MPI needs a folder for its session, and takes several banners to say that it has none.
absl::Status CheckTemporaryFolder();

}  // namespace lockstep
