#pragma once

#include <absl/strings/string_view.h>

namespace lockstep {

// Sends glog's messages to stderr, with the time in front, and to no file.
void StartLogging(const char* program);

// From now on, each message names its rank after the time.
void TagLogs(int rank, absl::string_view host);

}  // namespace lockstep
