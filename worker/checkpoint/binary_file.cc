#include "worker/checkpoint/binary_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "worker/base/pulse.h"
#include "worker/base/status.h"

namespace lockstep {

absl::StatusOr<BinaryFile> BinaryFile::Open(const std::filesystem::path& path) {
  BinaryFile file;
  file.path_ = path;
  file.fd_ = UniqueFd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat info{};
  if (!file.fd_ || fstat(file.fd_.get(), &info) != 0) return FileError("read", path);
  file.size_ = info.st_size;

  constexpr absl::string_view kLfsPointer = "version https://git-lfs";
  ASSIGN_OR_RETURN(const std::string start, file.ReadUpTo(0, kLfsPointer.size()));
  if (start != kLfsPointer) return file;
  return InvalidArgument(path.string(), " is a Git LFS pointer, not the file itself; run ",
                         "`git lfs pull` in its repository");
}

absl::Status BinaryFile::Read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t size = TEMP_FAILURE_RETRY(pread(fd_.get(), out.data(), out.size(), offset));
    if (size < 0) return FileError("read", path_);
    if (size == 0) {
      return absl::DataLossError(absl::StrCat(path_.string(), " was truncated while it was open"));
    }
    process_pulse.Beat();
    offset += size;
    out = out.subspan(size);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> BinaryFile::ReadUpTo(uint64_t offset, uint64_t max_bytes) const {
  offset = std::min<uint64_t>(offset, size_);
  std::string bytes(std::min(max_bytes, size_ - offset), '\0');
  RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(bytes))));
  return bytes;
}

}  // namespace lockstep
