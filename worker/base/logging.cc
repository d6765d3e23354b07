#include "worker/base/logging.h"

#include <unistd.h>

#include <atomic>
#include <cstring>

#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <absl/time/time.h>
#include <glog/logging.h>

#include "worker/base/file.h"

namespace lockstep {
namespace {

std::atomic<const char*> tag = "";

// glog's own prefix, with thread, file and line, is for developers; it stays on failed CHECKs.
class StderrSink final : public google::LogSink {
  void send(google::LogSeverity severity, const char* /*path*/, const char* /*file*/, int /*line*/,
            const google::LogMessageTime& /*time*/, const char* message, size_t size) override {
    if (severity == google::GLOG_FATAL) return;
    std::ignore =
        WriteAll(STDERR_FILENO,
                 absl::StrCat(absl::FormatTime("%H:%M:%S ", absl::Now(), absl::LocalTimeZone()),
                              tag.load(), severity == google::GLOG_INFO ? "" : "warning: ",
                              absl::string_view(message, size), "\n"));
  }
};

}  // namespace

void StartLogging(const char* program) {
  google::InitGoogleLogging(program);
  for (int severity = 0; severity < google::NUM_SEVERITIES; ++severity) {
    google::SetLogDestination(static_cast<google::LogSeverity>(severity), "");
  }
  google::SetStderrLogging(google::GLOG_FATAL);
  google::AddLogSink(new StderrSink);
}

void TagLogs(int rank, absl::string_view host) {
  tag = strdup(absl::StrCat("[rank", rank, " ", host, "] ").c_str());
}

}  // namespace lockstep
