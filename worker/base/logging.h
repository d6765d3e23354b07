#pragma once

namespace lockstep {

// Sends glog's messages to stderr, with the time in front, and to no file.
void StartLogging(const char* program);

}  // namespace lockstep
