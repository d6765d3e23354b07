#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace lockstep::batch {

struct Line {
  int64_t number;          // From 1, blank lines included.
  int64_t offset;          // Of its first byte.
  absl::string_view text;  // Less a byte order mark and white space, until the next line is read.
  bool is_cut;             // `text` is only the start of a line that is too long.
  bool has_newline;
};

// The lines of a regular file that are not blank. It holds one at a time.
class LineReader {
 public:
  // `fd` must outlive it. `path` is for errors.
  LineReader(int fd, std::filesystem::path path, size_t max_line_bytes)
      : fd_(fd), path_(std::move(path)), max_line_bytes_(max_line_bytes) {}

  // Nothing at the end of the file.
  absl::StatusOr<std::optional<Line>> Next();

 private:
  // Appends to `line_` up to a newline or the end of the file.
  absl::Status ReadLine(Line& line);

  int fd_;
  std::filesystem::path path_;
  size_t max_line_bytes_;

  std::string chunk_;
  size_t used_bytes_ = 0;  // Of `chunk_`.
  int64_t offset_ = 0;
  int64_t num_lines_ = 0;
  std::string line_;
};

}  // namespace lockstep::batch
