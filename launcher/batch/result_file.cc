#include "launcher/batch/result_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <glog/logging.h>
#include <nlohmann/json.hpp>

#include "launcher/batch/line_reader.h"
#include "worker/base/clock.h"
#include "worker/base/json.h"
#include "worker/base/random.h"
#include "worker/base/status.h"

namespace lockstep::batch {
namespace {

constexpr absl::string_view kLineStart = R"({"id":"batch_req_)";
// What a crash of the host can cost. A killed process loses nothing that it has written.
constexpr absl::Duration kSyncInterval = absl::Seconds(1);
// A server holds at most 1 GiB of an answer's logprobs.
constexpr size_t kMaxLineBytes = size_t{2} << 30;

// `response` is JSON.
Result MakeResult(const Request& request, absl::string_view response, std::optional<Fault> fault) {
  Json error;
  if (fault) error = {{"code", fault->code}, {"message", fault->message}, {"line", request.line}};
  return {
      .key = request.key(),
      .text = absl::StrCat(kLineStart, RandomHex(16), R"(","custom_id":)", request.custom_id,
                           R"(,"response":)", response, R"(,"error":)", ToJsonLine(error), "}\n"),
      .fault = std::move(fault)};
}

// False if `value` is no result.
bool VisitResult(const Json& value, ResultFile::Visitor visit) {
  for (const char* name : {"id", "custom_id", "response", "error"}) {
    if (!value.contains(name)) return false;
  }
  const Json& error = value["error"];
  Request request = {.custom_id = ToJsonLine(value["custom_id"])};
  if (error.contains("line") && error["line"].is_number_integer()) request.line = error["line"];
  visit(request.key(), error.is_null());
  return true;
}

// Whether a line that is not JSON may be one of ours that was cut short. A host that crashes can
// also leave zeros.
bool LooksTorn(absl::string_view text, bool follows_a_result) {
  if (follows_a_result) return text.front() == '{' || text.front() == '\0';
  return absl::StartsWith(kLineStart, text.substr(0, kLineStart.size()));
}

}  // namespace

Result Result::OfBadLine(const Request& request) {
  return MakeResult(request, "null", request.fault);
}

absl::StatusOr<Result> Result::OfResponse(const Request& request, const Response& response) {
  ASSIGN_OR_RETURN(const Json body, ParseClientJson(response.body, "the server's answer"));
  try {
    std::optional<Fault> fault;
    if (response.status != 200) {
      const Json& error = body.at("error");
      fault = {error.at("type"),
               absl::StrCat("line ", request.line, ": ", error.at("message").get<std::string>())};
    }
    // The body goes in as it came, so that no number is rounded again.
    Result result =
        MakeResult(request,
                   absl::StrCat(R"({"status_code":)", response.status, R"(,"request_id":)",
                                ToJsonLine(response.request_id), R"(,"body":)", response.body, "}"),
                   std::move(fault));
    if (!result.fault) result.num_output_tokens = body.at("usage").at("completion_tokens");
    return result;
  } catch (const Json::exception& error) {
    return absl::InternalError(absl::StrCat("the server's answer is not OpenAI's: ", error.what()));
  }
}

absl::StatusOr<ResultFile> ResultFile::Open(const std::filesystem::path& path, Visitor visit) {
  if (std::error_code absent; exists(path, absent) && !is_regular_file(path, absent)) {
    return InvalidArgument(path.string(), " is not a regular file; the results need one, since ",
                           "it is the record of what is done");
  }
  UniqueFd file(open(path.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
  if (!file) return FileError("write", path);
  ResultFile results(std::move(file), path);
  RETURN_IF_ERROR(results.Lock());
  RETURN_IF_ERROR(results.Recover(visit));
  return results;
}

absl::Status ResultFile::Lock() const {
  // Unlike flock's, this kind is seen by other hosts on every file system that has locks at all.
  struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
  if (fcntl(file_.get(), F_OFD_SETLK, &whole) == 0) return absl::OkStatus();
  if (errno == EAGAIN || errno == EACCES) {
    return absl::AbortedError(absl::StrCat("another job is writing ", path_.string(),
                                           "; wait for it to end, or give another output"));
  }
  const char* reason = std::strerror(errno);
  LOG(WARNING) << "cannot lock " << path_.string() << " (" << reason
               << "), so see to it that no other job writes it";
  return absl::OkStatus();
}

absl::Status ResultFile::Recover(Visitor visit) {
  synced_bytes_ = bytes_ = lseek(file_.get(), 0, SEEK_END);
  if (bytes_ < 0) return FileError("read", path_);
  LineReader reader(file_.get(), path_, kMaxLineBytes);
  for (bool has_results = false;; has_results = true) {
    ASSIGN_OR_RETURN(const std::optional<Line> line, reader.Next());
    if (!line) return absl::OkStatus();
    absl::StatusOr<Json> value = ParseClientJson(line->text, "");
    if (absl::StrContains(line->text, '\0')) value = InvalidArgument("the parser stops at a NUL");
    if (value.ok() && VisitResult(*value, visit)) {
      if (!line->has_newline) return Append("\n");
      continue;
    }

    const bool looks_torn = !value.ok() && LooksTorn(line->text, has_results);
    if (looks_torn && !line->has_newline) {
      LOG(INFO) << "removing line " << line->number << " of " << path_.string()
                << ", which was cut short";
      synced_bytes_ = bytes_ = line->offset;
      return ftruncate(file_.get(), bytes_) == 0 ? absl::OkStatus() : FileError("write", path_);
    }
    if (!has_results && !looks_torn) {
      return InvalidArgument(path_.string(), " holds something other than a batch's results, and ",
                             "is left as it is; give another output");
    }
    return InvalidArgument(
        "line ", line->number, " of ", path_.string(),
        " is not a whole result; delete that line, and its request is done again");
  }
}

absl::Status ResultFile::Append(absl::string_view text) {
  if (!WriteAll(file_.get(), text)) return FailAndKeep(bytes_);
  bytes_ += std::ssize(text);
  return absl::OkStatus();
}

absl::Status ResultFile::SyncIfDue() {
  return SteadyNow() - synced_at_ >= kSyncInterval ? Sync() : absl::OkStatus();
}

absl::Status ResultFile::Sync() {
  if (synced_bytes_ == bytes_) return absl::OkStatus();
  // NFS reports a full disk only now, and what was written since the last time may have holes.
  if (fdatasync(file_.get()) != 0) return FailAndKeep(synced_bytes_);
  synced_bytes_ = bytes_;
  synced_at_ = SteadyNow();
  return absl::OkStatus();
}

absl::Status ResultFile::FailAndKeep(int64_t bytes) {
  // Whatever errno says, this is a failure at run time, and not bad usage.
  const absl::Status error = absl::InternalError(FileError("write", path_).message());
  std::ignore = ftruncate(file_.get(), bytes);  // If it fails, the next run does it.
  bytes_ = bytes;
  return error;
}

}  // namespace lockstep::batch
