#include "launcher/batch/request_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <random>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <glog/logging.h>
#include <nlohmann/json.hpp>

#include "worker/api/options.h"
#include "worker/base/json.h"
#include "worker/base/quote.h"
#include "worker/base/sizes.h"
#include "worker/base/status.h"

namespace lockstep::batch {
namespace {

constexpr char kChatPath[] = "/v1/chat/completions";
constexpr char kCompletionPath[] = "/v1/completions";

std::string Shown(const Json& value) {
  return value.is_string() ? Quoted(value.get_ref<const std::string&>()) : value.type_name();
}

// Sets all of `request` but its body, which it leaves in `body`. The server judges what is inside.
std::optional<Fault> ReadEnvelope(const Line& line, Request& request, Json& body) {
  request.line = line.number;
  const std::string name = absl::StrCat("line ", line.number);
  const auto fault = [&](const char* code, const auto&... pieces) {
    return Fault{code, absl::StrCat(name, pieces...)};
  };
  if (line.is_cut) return fault("line_too_long", " is longer than ", FormatBytes(kMaxRequestBytes));
  // The parser would take one for the end of the text.
  if (absl::StrContains(line.text, '\0')) return fault("invalid_json_line", " has a NUL byte");
  absl::StatusOr<Json> parsed = ParseClientJson(line.text, name);
  if (!parsed.ok()) {
    // To the parser, every line is the first.
    return Fault{"invalid_json_line",
                 absl::StrReplaceAll(parsed.status().message(), {{"at line 1, ", "at "}})};
  }
  Json& envelope = *parsed;
  if (!envelope.is_object()) return fault("invalid_json_line", " is not a JSON object");

  const Json& id = Member(envelope, "custom_id");
  if (!id.is_string() && !id.is_number_integer()) {
    return fault("missing_custom_id", " needs a custom_id that is a string or a whole number");
  }
  request.custom_id = ToJsonLine(id);

  const Json& method = Member(envelope, "method");
  if (!method.is_null() && method != "POST" && method != "post") {
    return fault("invalid_method", ": method must be POST, not ", Shown(method));
  }
  const Json& url = Member(envelope, "url");
  if (url != kChatPath && url != kCompletionPath) {
    return fault("invalid_url", ": url must be ", kChatPath, " or ", kCompletionPath, ", not ",
                 Shown(url));
  }
  request.path = url;

  body = std::move(envelope["body"]);
  if (!body.is_object())
    return fault("invalid_body", ": body must be an object, not ", Shown(body));
  if (Member(body, "stream") == true) {
    return fault("invalid_body", ": a batch cannot stream; leave out stream");
  }
  return std::nullopt;
}

// The standard fixes the algorithm, so this is the same in every build.
uint64_t SeedFor(uint64_t seed, const std::string& custom_id) {
  std::vector<uint32_t> words = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)};
  for (const unsigned char byte : custom_id) words.push_back(byte);
  std::array<uint32_t, 2> halves;
  std::seed_seq(words.begin(), words.end()).generate(halves.begin(), halves.end());
  return uint64_t{halves[0]} << 31 ^ halves[1];
}

}  // namespace

RequestFile::RequestFile(UniqueFd file, const std::filesystem::path& path, Options options)
    : file_(std::move(file)),
      path_(path),
      options_(std::move(options)),
      reader_(file_.get(), path, kMaxRequestBytes) {}

absl::StatusOr<RequestFile> RequestFile::Open(const std::filesystem::path& path, Options options) {
  // Without blocking, since a FIFO would wait for a writer.
  UniqueFd file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status;
  if (!file || fstat(file.get(), &status) != 0) return FileError("read", path);
  if (!S_ISREG(status.st_mode)) {
    return InvalidArgument(path.string(), " is not a regular file; the requests are read more ",
                           "than once, so save them to one");
  }
  RequestFile requests(std::move(file), path, std::move(options));
  RETURN_IF_ERROR(requests.Index());
  return requests;
}

absl::Status RequestFile::Index() {
  const std::string name = path_.string();
  std::optional<Fault> first_fault;
  bool has_id = false;
  bool opens_array = false;
  bool closes_array = false;
  std::string other_model;

  for (;;) {
    ASSIGN_OR_RETURN(const std::optional<Line> line, reader_.Next());
    if (!line) break;
    if (tally_.num_lines++ == 0) {
      if (absl::StrContains(line->text.substr(0, 8), '\0')) {
        return InvalidArgument(name, " is UTF-16, compressed or not text; save it as UTF-8");
      }
      opens_array = absl::StartsWith(line->text, "[");
    }
    closes_array = line->is_cut || absl::EndsWith(line->text, "]");

    Request request;
    Json body;
    const std::optional<Fault> fault = ReadEnvelope(*line, request, body);
    if (fault && !first_fault) {
      first_fault = fault;
      if (absl::StrContains(line->text, "}\r{")) first_fault->message = "they end in CR, not LF";
    }
    has_id |= request.custom_id != "null";
    if (const auto [earlier, is_new] = lines_by_key_.emplace(request.key(), line->number);
        !is_new) {
      const Json id = Json::parse(request.custom_id);
      return InvalidArgument("lines ", earlier->second, " and ", line->number, " of ", name,
                             " both have the custom_id ",
                             id.is_string() ? Shown(id) : request.custom_id, "; give each its own");
    }
    states_.resize(line->number, State::kBlank);
    states_.push_back(fault ? State::kToRefuse : State::kToSend);

    const Json& model = Member(body, "model");
    if (!fault && other_model.empty() && model.is_string() &&
        std::ranges::count(options_.model_names, model.get_ref<const std::string&>()) == 0) {
      other_model = absl::StrCat("line ", line->number, " asks for the model ", Shown(model));
    }
  }

  if (opens_array && closes_array) {
    return InvalidArgument(name, " is a JSON array; write a request on each line, as ",
                           "`jq -c '.[]'` does");
  }
  if (first_fault && !has_id) {
    return InvalidArgument("no line of ", name,
                           " is a JSON object with a custom_id: ", first_fault->message);
  }
  LOG_IF(WARNING, !other_model.empty())
      << other_model << ", but " << options_.model_names.front() << " answers every line";
  return absl::OkStatus();
}

void RequestFile::Rewind(State wanted) {
  reader_ = LineReader(file_.get(), path_, kMaxRequestBytes);
  wanted_ = wanted;
  num_ahead_ = std::ranges::count(states_, wanted);
}

absl::StatusOr<std::optional<Request>> RequestFile::Next() {
  if (num_ahead_ == 0) return std::nullopt;
  const auto changed = [&] {
    return absl::AbortedError(absl::StrCat(path_.string(), " changed while it was being read"));
  };
  std::optional<Line> line;
  do {
    ASSIGN_OR_RETURN(line, reader_.Next());
    if (!line || line->number >= std::ssize(states_)) return changed();
  } while (states_[line->number] != wanted_);
  --num_ahead_;

  Request request;
  Json body;
  request.fault = ReadEnvelope(*line, request, body);
  const auto indexed = lines_by_key_.find(request.key());
  if (indexed == lines_by_key_.end() || indexed->second != line->number ||
      request.fault.has_value() != (wanted_ == State::kToRefuse)) {
    return changed();
  }
  if (request.fault) return request;

  body.erase("model");
  if (const Json& seed = Member(body, "seed"); options_.seed && (seed.is_null() || seed == -1)) {
    body["seed"] = SeedFor(*options_.seed, request.custom_id);
  }
  request.body = ToJsonLine(body);
  return request;
}

bool RequestFile::MarkDone(const std::string& key, bool succeeded) {
  const auto found = lines_by_key_.find(key);
  if (found == lines_by_key_.end()) return false;
  if (std::exchange(states_[found->second], State::kDone) != State::kDone) {
    ++(succeeded ? tally_.num_succeeded : tally_.num_failed);
  }
  return true;
}

}  // namespace lockstep::batch
