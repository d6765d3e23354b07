#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "launcher/batch/request.h"
#include "worker/base/file.h"

namespace lockstep::batch {

// A line of the output.
struct Result {
  static Result OfBadLine(const Request& request);
  // An error if the body is not the JSON that our server sends.
  static absl::StatusOr<Result> OfResponse(const Request& request, const Response& response);

  std::string key;
  std::string text;            // With its newline.
  std::optional<Fault> fault;  // Its message names the line.
  int64_t num_output_tokens = 0;
};

// The output of a batch, which is also its only record of what is done. It is locked for as long as
// this object or its process lives. For one thread at a time.
class ResultFile {
 public:
  using Visitor = absl::FunctionRef<void(const std::string& key, bool succeeded)>;

  // Creates the file, or visits its results and removes a torn last line. A file that holds
  // anything else is refused, and left as it is.
  static absl::StatusOr<ResultFile> Open(const std::filesystem::path& path, Visitor visit);

  // After an error from any of these, the file still ends with a whole line.
  absl::Status Append(absl::string_view text);
  absl::Status SyncIfDue();
  absl::Status Sync();

 private:
  ResultFile(UniqueFd file, std::filesystem::path path)
      : file_(std::move(file)), path_(std::move(path)) {}

  absl::Status Lock() const;
  absl::Status Recover(Visitor visit);
  absl::Status FailAndKeep(int64_t bytes);

  UniqueFd file_;
  std::filesystem::path path_;
  int64_t bytes_ = 0;
  int64_t synced_bytes_ = 0;
  absl::Time synced_at_;
};

}  // namespace lockstep::batch
