#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include <absl/status/statusor.h>

#include "worker/base/file.h"

namespace lockstep {

// An open file that any thread may read. Nothing is mapped, so a rank's memory holds only what it
// asked for, and a file that shrinks gives an error rather than a signal.
class BinaryFile {
 public:
  // Refuses a Git LFS pointer.
  static absl::StatusOr<BinaryFile> Open(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }  // When it was opened.

  absl::Status Read(int64_t offset, std::span<std::byte> out) const;

  // Fewer than `max_bytes` where the file ends first.
  absl::StatusOr<std::string> ReadUpTo(uint64_t offset, uint64_t max_bytes) const;

 private:
  BinaryFile() = default;

  std::filesystem::path path_;
  UniqueFd fd_;
  int64_t size_ = 0;
};

}  // namespace lockstep
