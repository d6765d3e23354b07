#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/string_view.h>
#include <glog/logging.h>

#include "worker/base/file.h"
#include "worker/base/status.h"

namespace lockstep {

inline absl::string_view AsText(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

// Bytes with a path, for readers that take one. They never reach a disk.
class MemoryFile {
 public:
  explicit MemoryFile(absl::string_view contents) : fd_(memfd_create("input", MFD_CLOEXEC)) {
    PCHECK(fd_ && WriteAll(fd_.get(), contents));
  }

  std::filesystem::path path() const { return absl::StrCat("/proc/self/fd/", fd_.get()); }

 private:
  UniqueFd fd_;
};

// Bad input must be reported as that, in one line.
inline void CheckRefusal(const absl::Status& status) {
  CHECK_EQ(ExitCode(status), 2) << status;
  CHECK(!absl::StrContains(status.message(), '\n')) << status;
}

}  // namespace lockstep
