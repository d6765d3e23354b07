// HTTP/1's syntax. Beast is behind this header, and nowhere else.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>
#include <absl/strings/string_view.h>

namespace lockstep {

// A request's line and headers together.
inline constexpr int64_t kMaxHttpHeadBytes = 32 << 10;

// What we use of a request's line and headers. The strings are as the client sent them.
struct RequestHead {
  std::string method;
  std::string target;
  bool is_http_1_0 = false;
  bool keep_alive = false;

  std::string authorization;
  std::string request_id;
  std::optional<std::string> origin;
  bool asks_about_method = false;  // As a web page's preflight does.

  std::optional<uint64_t> content_length;
  bool is_compressed = false;
  bool expects_continue = false;
};

// Reads one request, in pieces of any size.
class RequestParser {
 public:
  static std::unique_ptr<RequestParser> Create();

  virtual ~RequestParser() = default;

  // Returns how many bytes it took; offer the rest again, with what follows. It stops at the end of
  // the head, and from then on appends to `body`, never more than it takes. kOutOfRange past
  // kMaxHttpHeadBytes, and kInvalidArgument for anything but HTTP/1.
  virtual absl::StatusOr<size_t> Feed(absl::string_view input, std::string& body) = 0;

  virtual bool has_head() const = 0;
  virtual bool has_all() const = 0;

  // As much of it as has been read, and an upper bound on its strings.
  virtual const RequestHead& head() const = 0;
  virtual int64_t head_bytes() const = 0;
};

// Turns the answer to one request into bytes: one whole body, or a stream of events.
class AnswerFramer {
 public:
  AnswerFramer() = default;

  // `headers` go out with the answer, each with its line end.
  AnswerFramer(const RequestHead& request, std::string headers);

  // Whether another request may follow on the connection.
  bool keeps_alive() const { return keeps_alive_; }
  void MakeLast() { keeps_alive_ = false; }

  absl::Cord Whole(int status, absl::string_view content_type, absl::Cord body);
  absl::Cord Events(absl::Cord events, bool are_last);

 private:
  absl::Cord Head(int status, absl::string_view headers);

  std::string headers_;
  bool keeps_alive_ = false;
  bool is_http_1_0_ = false;
  bool omits_body_ = false;
  bool stream_begun_ = false;
};

}  // namespace lockstep
