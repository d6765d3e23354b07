#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace lockstep {

// Owns a file descriptor; -1 is none.
class UniqueFd {
 public:
  explicit UniqueFd(int fd = -1) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_;
};

// Both ends close on exec.
struct Pipe {
  Pipe();

  UniqueFd read_end;
  UniqueFd write_end;
};

// Raises the limit on open files towards `wanted`, and returns how many of those it allows.
int RaiseOpenFileLimit(int64_t wanted);

// "cannot ACTION PATH: reason", from errno.
absl::Status FileError(absl::string_view action, const std::filesystem::path& path);

// A broken link counts, as does a path that cannot be reached, so that reading it says why.
bool IsPresent(const std::filesystem::path& path);

// Writes all of `bytes`. False leaves the reason in errno.
[[nodiscard]] bool WriteAll(int fd, absl::string_view bytes);

// The whole file, less a UTF-8 byte order mark.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

// Readers see the old file or the new one, never a part.
absl::Status WriteFileAtomically(const std::filesystem::path& path, absl::string_view contents,
                                 mode_t mode = 0666);

}  // namespace lockstep
