#include "worker/api/http/wire.h"

#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>
#include <utility>

#include <absl/strings/match.h>
#include <absl/time/clock.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

namespace http = boost::beast::http;
using Error = boost::beast::error_code;
using Text = boost::beast::string_view;

absl::string_view View(Text text) { return {text.data(), text.size()}; }

class BeastParser final : public RequestParser, http::basic_parser<true> {
 public:
  BeastParser() {
    header_limit(kMaxHttpHeadBytes);
    body_limit(UINT64_MAX);
  }

  absl::StatusOr<size_t> Feed(absl::string_view input, std::string& body) override {
    const bool in_head = !has_head();
    eager(!in_head);
    body_ = &body;
    Error error;
    const size_t taken = put(boost::asio::const_buffer(input.data(), input.size()), error);
    if (in_head) head_bytes_ += static_cast<int64_t>(taken);

    // Beast's own limit starts afresh with each piece, and leaves out chunks' headers and trailers.
    const bool needs_more = error == http::error::need_more;
    const size_t unfinished = needs_more ? input.size() - taken : 0;
    if (error == http::error::header_limit ||
        (in_head ? head_bytes_ : 0) + unfinished > kMaxHttpHeadBytes) {
      return absl::OutOfRangeError(absl::StrCat("the request's line and headers are over ",
                                                kMaxHttpHeadBytes, " bytes; send less"));
    }
    if (error && !needs_more)
      return InvalidArgument("the request is not valid HTTP/1.1: ", error.message());
    return taken;
  }

  bool has_head() const override { return is_header_done(); }
  bool has_all() const override { return is_done(); }
  const RequestHead& head() const override { return head_; }
  int64_t head_bytes() const override { return head_bytes_; }

 private:
  void on_request_impl(http::verb, Text method, Text target, int version, Error&) override {
    head_.method = std::string(method);
    head_.target = std::string(target);
    head_.is_http_1_0 = version == 10;
  }

#if BOOST_VERSION >= 109000
  void on_trailer_field_impl(http::field, Text, Text, Error&) override {}
#endif

  void on_field_impl(http::field field, Text name, Text text, Error& error) override {
    if (is_header_done()) return;  // A trailer, in an older Boost.
    const absl::string_view value = View(text);
    switch (field) {
      case http::field::authorization:
        head_.authorization = std::string(value);
        break;
      case http::field::origin:
        head_.origin = std::string(value);
        break;
      case http::field::access_control_request_method:
        head_.asks_about_method = true;
        break;
      case http::field::expect:
        head_.expects_continue =
            !head_.is_http_1_0 && absl::EqualsIgnoreCase(value, "100-continue");
        break;
      case http::field::content_encoding:
        head_.is_compressed |= !value.empty() && !absl::EqualsIgnoreCase(value, "identity");
        break;
      case http::field::transfer_encoding:
        // Beast would take the body for the next request, where a proxy before us might not.
        if (!chunked() || head_.is_http_1_0) error = http::error::bad_transfer_encoding;
        head_.is_compressed |= !absl::EqualsIgnoreCase(value, "chunked");
        break;
      default:
        if (absl::EqualsIgnoreCase(View(name), "X-Request-Id"))
          head_.request_id = std::string(value);
    }
  }

  void on_header_impl(Error&) override {
    head_.keep_alive = keep_alive();
    if (const auto length = content_length()) head_.content_length = *length;
  }

  size_t on_body_impl(Text bytes, Error&) override {
    body_->append(bytes.data(), bytes.size());
    return bytes.size();
  }

  size_t on_chunk_body_impl(uint64_t, Text bytes, Error& error) override {
    return on_body_impl(bytes, error);
  }

  void on_response_impl(int, Text, int, Error&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, Error&) override {}
  void on_chunk_header_impl(uint64_t, Text, Error&) override {}
  void on_finish_impl(Error&) override {}

  RequestHead head_;
  int64_t head_bytes_ = 0;
  std::string* body_ = nullptr;
};

}  // namespace

std::unique_ptr<RequestParser> RequestParser::Create() { return std::make_unique<BeastParser>(); }

AnswerFramer::AnswerFramer(const RequestHead& request, std::string headers)
    : headers_(std::move(headers)),
      keeps_alive_(request.keep_alive),
      is_http_1_0_(request.is_http_1_0),
      omits_body_(request.method == "HEAD") {}

absl::Cord AnswerFramer::Head(int status, absl::string_view headers) {
  const absl::string_view connection = !keeps_alive_  ? "Connection: close\r\n"
                                       : is_http_1_0_ ? "Connection: keep-alive\r\n"
                                                      : "";
  return absl::Cord(absl::StrCat(
      "HTTP/1.1 ", status, " ", View(http::obsolete_reason(http::int_to_status(status))), "\r\n",
      absl::FormatTime("Date: %a, %d %b %Y %H:%M:%S GMT\r\n", absl::Now(), absl::UTCTimeZone()),
      headers, std::exchange(headers_, {}), connection, "\r\n"));
}

absl::Cord AnswerFramer::Whole(int status, absl::string_view content_type, absl::Cord body) {
  absl::Cord bytes = Head(status, absl::StrCat("Content-Type: ", content_type,
                                               "\r\nContent-Length: ", body.size(), "\r\n"));
  if (!omits_body_) bytes.Append(std::move(body));
  return bytes;
}

absl::Cord AnswerFramer::Events(absl::Cord events, bool are_last) {
  const bool chunked = !is_http_1_0_;
  absl::Cord bytes;
  if (!std::exchange(stream_begun_, true)) {
    if (!chunked) MakeLast();  // Closing is then what ends the stream.
    bytes = Head(200, absl::StrCat("Content-Type: text/event-stream; charset=utf-8\r\n"
                                   "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n",
                                   chunked ? "Transfer-Encoding: chunked\r\n" : ""));
  }
  if (omits_body_) return bytes;
  const bool is_chunk = chunked && !events.empty();  // An empty one would end the stream.
  if (is_chunk) bytes.Append(absl::StrCat(absl::Hex(events.size()), "\r\n"));
  bytes.Append(std::move(events));
  if (is_chunk) bytes.Append("\r\n");
  if (chunked && are_last) bytes.Append("0\r\n\r\n");
  return bytes;
}

}  // namespace lockstep
