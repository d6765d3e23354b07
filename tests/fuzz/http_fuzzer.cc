// A request reads the same whole and in pieces, within its charge, and puts no line of its own into
// the answer's head.
#include <algorithm>
#include <memory>
#include <optional>
#include <string>

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include "tests/fuzz/support.h"
#include "worker/api/http/request_reader.h"

namespace lockstep {
namespace {

void CheckPrintable(absl::string_view text) {
  CHECK(std::ranges::all_of(text, absl::ascii_isprint)) << text;
}

// What a handler would get, and the bytes that follow; nothing if no handler would be called.
std::optional<std::string> Read(absl::string_view bytes, size_t piece_bytes) {
  static const Router router({.api_keys = {"key"}, .max_request_bytes = 500},
                             {{.method = "POST", .path = "/*", .needs_key = false}, {"GET", "/a"}},
                             nullptr);
  RequestReader reader(router, std::make_shared<QueueBudget>(1 << 20));
  const HttpRequest& request = reader.request();
  std::string input;
  for (bool needs_more = true; !reader.parser().has_all();) {
    if (needs_more) {
      if (bytes.empty()) return std::nullopt;
      absl::StrAppend(&input, bytes.substr(0, piece_bytes));
      bytes = absl::ClippedSubstr(bytes, piece_bytes);
    }
    const size_t size_before = input.size();
    const std::optional<HttpVerdict> verdict = reader.Feed(input);
    for (const absl::string_view line : absl::StrSplit(request.routing.headers, "\r\n"))
      CheckPrintable(line);
    if (verdict) {
      CheckPrintable(verdict->error.message());
      return std::nullopt;
    }
    if (request.body.size() > sizeof(std::string))
      CHECK_GE(request.charge->size(), std::ssize(request.body));
    needs_more = input.empty() || input.size() == size_before;
  }
  return absl::StrCat(request.routing.path, "|", request.body, "|", input, bytes);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::optional<std::string> whole = Read(AsText(data, size), size);
  for (const size_t piece_bytes : {1, 7})
    CHECK(Read(AsText(data, size), piece_bytes) == whole) << piece_bytes;
  return 0;
}

}  // namespace lockstep
