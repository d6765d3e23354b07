#include "launcher/batch/line_reader.h"

#include <unistd.h>

#include <cerrno>

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include "worker/base/file.h"
#include "worker/base/status.h"

namespace lockstep::batch {
namespace {

constexpr size_t kChunkBytes = 256 << 10;
constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";

}  // namespace

absl::StatusOr<std::optional<Line>> LineReader::Next() {
  for (;;) {
    Line line = {.number = ++num_lines_, .offset = offset_};
    line_.clear();
    RETURN_IF_ERROR(ReadLine(line));
    // Files that were joined with `cat` have a mark each.
    line.text = absl::StripAsciiWhitespace(absl::StripPrefix(line_, kByteOrderMark));
    if (!line.text.empty() || line.is_cut) return line;
    if (!line.has_newline) return std::nullopt;
  }
}

absl::Status LineReader::ReadLine(Line& line) {
  while (!line.has_newline) {
    if (used_bytes_ == chunk_.size()) {
      chunk_.resize(kChunkBytes);
      const ssize_t size = TEMP_FAILURE_RETRY(pread(fd_, chunk_.data(), chunk_.size(), offset_));
      if (size < 0) return FileError("read", path_);
      chunk_.resize(size);
      used_bytes_ = 0;
      if (size == 0) break;
    }
    const absl::string_view rest = absl::string_view(chunk_).substr(used_bytes_);
    const absl::string_view piece = rest.substr(0, rest.find('\n'));
    const size_t room = max_line_bytes_ - line_.size();
    absl::StrAppend(&line_, piece.substr(0, room));
    line.is_cut |= piece.size() > room;
    line.has_newline = piece.size() < rest.size();
    const size_t size = piece.size() + (line.has_newline ? 1 : 0);
    used_bytes_ += size;
    offset_ += static_cast<int64_t>(size);
  }
  return absl::OkStatus();
}

}  // namespace lockstep::batch
