#include "worker/base/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <random>

#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <glog/logging.h>

namespace lockstep {

UniqueFd::~UniqueFd() {
  if (fd_ >= 0) close(fd_);
}

Pipe::Pipe() {
  std::array<int, 2> ends;
  PCHECK(pipe2(ends.data(), O_CLOEXEC) == 0);
  read_end = UniqueFd(ends[0]);
  write_end = UniqueFd(ends[1]);
}

int RaiseOpenFileLimit(int64_t wanted) {
  rlimit limit;
  PCHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
  const rlimit raised = {std::clamp<rlim_t>(wanted, limit.rlim_cur, limit.rlim_max),
                         limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  return static_cast<int>(std::min<rlim_t>(wanted, limit.rlim_cur));
}

absl::Status FileError(absl::string_view action, const std::filesystem::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", path.string()));
}

bool IsPresent(const std::filesystem::path& path) {
  std::error_code ignored;
  return symlink_status(path, ignored).type() != std::filesystem::file_type::not_found;
}

bool WriteAll(int fd, absl::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(fd, bytes.data(), bytes.size()));
    if (written < 0) return false;
    bytes.remove_prefix(written);
  }
  return true;
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return FileError("read", path);
  std::string text;
  std::array<char, 1 << 16> buffer;
  while (const ssize_t size = TEMP_FAILURE_RETRY(read(file.get(), buffer.data(), buffer.size()))) {
    if (size < 0) return FileError("read", path);
    text.append(buffer.data(), size);
  }
  constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (absl::StartsWith(text, kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

absl::Status WriteFileAtomically(const std::filesystem::path& path, absl::string_view contents,
                                 mode_t mode) {
  const std::string draft = absl::StrCat(path.string(), ".", absl::Hex(std::random_device()()));
  const UniqueFd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file) return FileError("write", path);
  if (WriteAll(file.get(), contents) && std::rename(draft.c_str(), path.c_str()) == 0) {
    return absl::OkStatus();
  }
  absl::Status error = FileError("write", path);
  unlink(draft.c_str());
  return error;
}

}  // namespace lockstep
