#include "worker/api/http/connection.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

// What each holds of the heap, as measured, with some to spare.
constexpr int64_t kConnectionBytes = 512;
constexpr int64_t kTlsBytes = 16 << 10;
constexpr int64_t kCallBytes = 2 << 10;

// A probe fits in this much, so it is never refused for want of memory.
constexpr int64_t kSmallBytes = 4 << 10;
// Before other connections get their turn. A step moves no more than the scratch buffer each way.
constexpr int kMaxSteps = 32;

Verdict Refusal(const absl::Status& error) { return {UsualHttpStatus(error.code()), error}; }

}  // namespace

Connection::Connection(ConnectionContext& context, uint64_t id, Socket socket, bool is_surplus)
    : context_(context),
      id_{.connection = id},
      socket_(std::move(socket)),
      charge_(context.queue, kConnectionBytes + (socket_.in_handshake() ? kTlsBytes : 0)),
      is_surplus_(is_surplus) {
  Enter(socket_.in_handshake() ? State::kHandshake : State::kIdle);
}

void Connection::Enter(State state) {
  if (closed()) return;
  state_ = state;
  since_ = context_.now;
}

void Connection::Close() {
  if (std::exchange(has_call_, false)) Tell(CallEvent::Kind::kOver);
  state_ = State::kClosed;
}

void Connection::CloseUnlessAnswering() {
  if (state_ != State::kCall && state_ != State::kEnding) Close();
}

void Connection::Tell(CallEvent::Kind kind, std::shared_ptr<HttpRequest> request) {
  context_.events.push_back({kind, id_, std::move(request)});
}

absl::Duration Connection::TimeAllowed(bool in_the_way) const {
  const Patience& patience = context_.patience;
  if (has_call_) return absl::InfiniteDuration();  // Its Outbox keeps the time.
  const absl::Duration usual = state_ == State::kIdle   ? patience.between_requests
                               : state_ == State::kBody ? patience.otherwise
                                                        : patience.for_headers;
  if (!in_the_way) return usual;
  return std::min(usual,
                  patience.in_the_way + TransferAllowance(request_ ? request_->body.size() : 0));
}

absl::Time Connection::next_sweep() const {
  // A body can hold much, and nothing tells this thread when others come to want it.
  if (state_ == State::kBody) return context_.now + kSweepInterval;
  return since_ + TimeAllowed(/*in_the_way=*/false);
}

bool Connection::Sweep(bool in_the_way) {
  const absl::Duration allowed = TimeAllowed(in_the_way);
  if (context_.now - since_ <= allowed) return false;
  if (state_ != State::kHead && state_ != State::kBody) {
    Close();
    return true;
  }
  Answer({408, absl::DeadlineExceededError(absl::StrCat(
                   "the request's ", state_ == State::kHead ? "headers" : "body", " took over ",
                   absl::FormatDuration(absl::Trunc(allowed, absl::Milliseconds(1))), " to arrive",
                   in_the_way ? " while others waited" : "", "; send it again"))});
  return true;
}

void Connection::OnReady(bool hung_up) {
  may_read_ = may_write_ = true;  // With TLS, either may have been waiting for the other.
  hung_up_ |= hung_up;
}

bool Connection::Advance() {
  int steps = 0;
  while (steps < kMaxSteps && !closed() && Step()) ++steps;
  return steps == kMaxSteps;
}

bool Connection::Step() {
  const bool wrote = Write();
  switch (state_) {
    case State::kHandshake:
    case State::kIdle:
    case State::kHead:
    case State::kBody:
      if (Parse()) return true;
      ChargeInput();
      if (state_ == State::kEnding || Read()) return true;
      if (state_ == State::kHandshake && !socket_.in_handshake()) Enter(State::kIdle);
      return wrote;
    case State::kCall:
      return WatchCall() || wrote;
    case State::kEnding:
      if (!output_.empty()) return wrote;
      EndAnswer();
      return true;
    case State::kLingering:
      return Read();
    case State::kClosed:
      break;
  }
  return false;
}

bool Connection::Read() {
  if (!may_read_) return false;
  const Socket::Progress count = socket_.Read(context_.scratch);
  if (!count) {
    hung_up_ = true;
    if (!has_call_) Close();
  }
  if (count.value_or(0) == 0) return may_read_ = false;
  if (state_ != State::kLingering) input_.append(context_.scratch.data(), *count);
  return true;
}

bool Connection::Write() {
  if (output_.empty() || !may_write_) return false;
  size_t size = 0;
  for (const absl::string_view chunk : output_.Chunks()) {
    size += chunk.copy(&context_.scratch[size], context_.scratch.size() - size);
    if (size == context_.scratch.size()) break;
  }
  const Socket::Progress count = socket_.Write({context_.scratch.data(), size});
  if (!count) Close();
  if (count.value_or(0) == 0) return may_write_ = false;
  output_.RemovePrefix(*count);
  return true;
}

bool Connection::Parse() {
  if (parser_ == nullptr) {
    input_.erase(0, input_.find_first_not_of("\r\n"));  // Some clients add them to a body.
    if (input_.empty()) return false;
    parser_ = RequestParser::Create();
    framing_ = {};
    Enter(State::kHead);
  }
  if (input_.empty()) return false;

  if (state_ == State::kBody) {
    if (const absl::Status status = MakeRoomInBody(input_.size()); !status.ok()) {
      Answer(Refusal(status));
      return true;
    }
  }
  std::string no_body;
  const absl::StatusOr<size_t> taken = parser_->Feed(input_, request_ ? request_->body : no_body);
  if (!taken.ok()) {
    Answer({absl::IsOutOfRange(taken.status()) ? 431 : 400, taken.status()});
    return true;
  }
  input_.erase(0, *taken);

  if (state_ == State::kHead) {
    if (parser_->has_head()) Admit();
  } else if (const auto verdict = context_.router->CheckBodySize(request_->body.size())) {
    Answer(*verdict);
  }
  if (state_ == State::kBody && parser_->has_all()) Dispatch();
  return *taken > 0;
}

void Connection::Admit() {
  const RequestHead& head = parser_->head();
  request_ = std::make_shared<HttpRequest>(context_.router->Route(head));
  Routing& routing = request_->routing;
  framing_ = {.headers = std::move(routing.headers),
              .keep_alive = head.keep_alive && !is_surplus_,
              .is_http_1_0 = head.is_http_1_0,
              .omits_body = head.method == "HEAD"};
  if (routing.verdict) return Answer(*std::exchange(routing.verdict, std::nullopt));
  if (is_surplus_ && !routing.route->is_probe) {
    return Answer(Refusal(absl::UnavailableError(absl::StrCat(
        "the server's ", context_.max_connections, " connections are all in use; retry later"))));
  }

  const int64_t base_bytes = kCallBytes + std::ssize(routing.path) + std::ssize(framing_.headers);
  request_->charge = std::make_shared<Charge>(context_.queue, base_bytes);
  if (routing.route->is_probe) request_->charge->ForceResize(kSmallBytes);
  // Only growth is ever refused. A body that could never fit is asked for in full, to hear so now.
  const auto declared = static_cast<int64_t>(head.content_length.value_or(0));
  const bool can_fit = declared <= context_.queue->cap_bytes();
  if (const absl::Status status = request_->charge->Resize(can_fit ? 1 : declared); !status.ok()) {
    return Answer({can_fit ? 429 : 413, status});
  }
  if (head.expects_continue && !parser_->has_all()) output_.Append("HTTP/1.1 100 Continue\r\n\r\n");
  Enter(State::kBody);
}

absl::Status Connection::MakeRoomInBody(size_t bytes) {
  std::string& body = request_->body;
  const uint64_t most = parser_->head().content_length.value_or(UINT64_MAX);
  const uint64_t needed = std::min(body.size() + bytes, most);
  if (needed <= body.capacity()) return absl::OkStatus();

  const auto capacity = static_cast<int64_t>(std::min(std::max(needed, 2 * body.capacity()), most));
  Charge& charge = *request_->charge;
  if (request_->routing.route->is_probe && capacity <= kSmallBytes)
    charge.ForceResize(2 * kSmallBytes);
  RETURN_IF_ERROR(charge.Resize(std::ssize(body) + capacity));
  std::string larger;  // Growing `body` itself would round up to twice its size.
  larger.reserve(capacity);
  body.swap(larger.append(body));
  charge.ForceResize(capacity);
  return absl::OkStatus();
}

void Connection::Dispatch() {
  parser_.reset();
  request_->body.shrink_to_fit();
  request_->charge->ForceResize(std::ssize(request_->body));
  ++id_.serial;
  has_call_ = true;
  call_is_probe_ = request_->routing.route->is_probe;
  Tell(CallEvent::Kind::kArrived, std::exchange(request_, nullptr));
  Enter(State::kCall);
}

void Connection::ChargeInput() {
  if (input_.size() < input_.capacity() / 2) input_.shrink_to_fit();
  const int64_t bytes =
      static_cast<int64_t>(input_.capacity()) + (parser_ ? parser_->head_bytes() : 0);
  if (parser_ == nullptr || bytes <= kSmallBytes) return charge_.ForceResize(bytes);
  if (const absl::Status status = charge_.Resize(bytes); !status.ok()) Answer(Refusal(status));
}

bool Connection::WatchCall() {
  if (output_.empty() && std::exchange(call_awaits_write_, false)) Tell(CallEvent::Kind::kWritten);
  // A TLS client may say goodbye, and wait for ours before it closes: only reading shows that.
  const bool got_more = std::ssize(input_) < kSmallBytes && Read();
  ChargeInput();
  // Closing one direction looks the same as closing both. Scripts that probe with netcat do it.
  if (hung_up_ && !call_is_probe_) Close();
  return got_more;
}

void Connection::Deliver(AnswerPart part) {
  if (!has_call_ || part.id.serial != id_.serial) return;
  switch (part.kind) {
    case AnswerPart::Kind::kWhole:
      AppendWhole(part.status, part.content_type, std::move(part.body));
      return Enter(State::kEnding);
    case AnswerPart::Kind::kEvents:
      call_awaits_write_ = true;
      return AppendEvents(std::move(part.body), /*are_last=*/false);
    case AnswerPart::Kind::kLastEvents:
      AppendEvents(std::move(part.body), /*are_last=*/true);
      return Enter(State::kEnding);
    case AnswerPart::Kind::kCutOff:
      socket_.DropUnsent();
      return Close();
  }
}

void Connection::Answer(const Verdict& verdict) {
  // The next request cannot be found without reading all of this one.
  if (!parser_->has_all()) framing_.keep_alive = false;
  if (!framing_.keep_alive) input_.clear();
  const ErrorFormat format =
      request_ ? request_->routing.error_format : context_.router->error_format();
  HttpError answer =
      verdict.error.ok() ? HttpError{verdict.status} : format(verdict.error, verdict.status);
  AppendWhole(answer.status, "application/json", absl::Cord(std::move(answer.json)));
  parser_.reset();
  request_.reset();
  ChargeInput();
  Enter(State::kEnding);
}

void Connection::AppendHead(int status, absl::string_view headers) {
  if (context_.closing) framing_.keep_alive = false;
  const absl::string_view connection = !framing_.keep_alive   ? "Connection: close\r\n"
                                       : framing_.is_http_1_0 ? "Connection: keep-alive\r\n"
                                                              : "";
  output_.Append(absl::StrCat(BeginResponseHead(status), headers,
                              std::exchange(framing_.headers, {}), connection, "\r\n"));
}

void Connection::AppendWhole(int status, absl::string_view content_type, absl::Cord body) {
  AppendHead(status, absl::StrCat("Content-Type: ", content_type,
                                  "\r\nContent-Length: ", body.size(), "\r\n"));
  if (!framing_.omits_body) output_.Append(std::move(body));
}

void Connection::AppendEvents(absl::Cord events, bool are_last) {
  const bool chunked = !framing_.is_http_1_0;
  if (!std::exchange(framing_.stream_begun, true)) {
    if (!chunked) framing_.keep_alive = false;  // Closing is then what ends the stream.
    AppendHead(200, absl::StrCat("Content-Type: text/event-stream; charset=utf-8\r\n"
                                 "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n",
                                 chunked ? "Transfer-Encoding: chunked\r\n" : ""));
  }
  if (framing_.omits_body) return;
  if (!chunked) return output_.Append(std::move(events));
  if (!events.empty()) {
    output_.Append(absl::StrCat(absl::Hex(events.size()), "\r\n"));
    output_.Append(std::move(events));
    output_.Append("\r\n");
  }
  if (are_last) output_.Append("0\r\n\r\n");
}

void Connection::EndAnswer() {
  if (std::exchange(has_call_, false)) Tell(CallEvent::Kind::kOver);
  if (framing_.keep_alive && !context_.closing) return Enter(State::kIdle);
  socket_.EndWriting();
  if (context_.closing) return Close();
  input_.clear();
  ChargeInput();
  may_read_ = true;
  Enter(State::kLingering);
}

}  // namespace lockstep
