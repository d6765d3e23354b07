#include "worker/api/http/connection.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>

namespace lockstep {
namespace {

// Of the heap, a connection was measured to hold 0.3 KB; with TLS 18 KB, and 48 KB in the
// handshake.
constexpr int64_t kPlainBytes = 512;
constexpr int64_t kTlsBytes = 19 << 10;
constexpr int64_t kHandshakeBytes = 30 << 10;

// Of the requests that follow one that is being answered.
constexpr size_t kMaxReadAheadBytes = 4 << 10;
// Before other connections get their turn. A step moves no more than the scratch buffer each way.
constexpr int kMaxSteps = 32;

}  // namespace

int64_t ConnectionContext::bytes_per_connection() const { return tls ? kTlsBytes : kPlainBytes; }

int ConnectionContext::connection_limit() const {
  return std::min<int64_t>(max_connections, queue->cap_bytes() / bytes_per_connection());
}

Connection::Connection(ConnectionContext& context, uint64_t id, UniqueFd fd, bool is_surplus)
    : context_(context),
      id_{.connection = id},
      socket_(std::move(fd), context.tls.get()),
      charge_(context.queue, context.bytes_per_connection()),
      is_surplus_(is_surplus) {
  Enter(context.tls ? State::kHandshake : State::kIdle);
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

void Connection::CloseAfterAnswer() {
  framer_.MakeLast();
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
  return std::min(
      usual, patience.in_the_way + TransferAllowance(reader_ ? reader_->request().body.size() : 0));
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
      if (Parse() || Read()) return true;
      if (state_ == State::kHandshake && !socket_.in_handshake()) Enter(State::kIdle);
      ChargeInput();
      return wrote || state_ == State::kEnding;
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
  // Some clients add a line end to a body.
  if (reader_ == nullptr) input_.erase(0, input_.find_first_not_of("\r\n"));
  if (input_.empty()) return false;
  if (reader_ == nullptr) {
    reader_ = std::make_unique<RequestReader>(*context_.router, context_.queue);
    Enter(State::kHead);
  }

  const size_t size_before = input_.size();
  std::optional<HttpVerdict> verdict = reader_->Feed(input_);
  const RequestParser& parser = reader_->parser();
  if (!verdict && is_surplus_ && parser.has_head() && !reader_->request().routing.route->is_probe) {
    verdict = {503,
               absl::UnavailableError(absl::StrCat("the server's ", context_.connection_limit(),
                                                   " connections are all in use; retry later"))};
  }
  if (verdict) {
    Answer(*verdict);
  } else if (parser.has_all()) {
    Dispatch();
  } else if (state_ == State::kHead && parser.has_head()) {
    if (parser.head().expects_continue) output_.Append("HTTP/1.1 100 Continue\r\n\r\n");
    Enter(State::kBody);
  }
  return verdict || input_.size() < size_before;
}

void Connection::ChargeInput() {
  if (input_.size() < input_.capacity() / 2) input_.shrink_to_fit();
  const int64_t bytes = static_cast<int64_t>(input_.capacity()) +
                        (reader_ ? reader_->parser().head_bytes() : 0) +
                        (state_ == State::kHandshake ? kHandshakeBytes : 0);
  if (reader_ == nullptr || bytes <= RequestReader::kProbeBytes) return charge_.ForceResize(bytes);
  if (const absl::Status status = charge_.Resize(bytes); !status.ok()) Answer({429, status});
}

void Connection::BeginAnswer() {
  const RequestParser& parser = reader_->parser();
  framer_ = AnswerFramer(parser.head(), std::move(reader_->request().routing.headers));
  // The next request cannot be found without reading all of this one.
  if (!parser.has_all() || is_surplus_) framer_.MakeLast();
}

void Connection::Dispatch() {
  BeginAnswer();
  ++id_.serial;
  has_call_ = true;
  call_is_probe_ = reader_->request().routing.route->is_probe;
  Tell(CallEvent::Kind::kArrived, std::make_shared<HttpRequest>(std::move(reader_->request())));
  reader_.reset();
  Enter(State::kCall);
}

bool Connection::WatchCall() {
  if (output_.empty() && std::exchange(call_awaits_write_, false)) Tell(CallEvent::Kind::kWritten);
  // A TLS client may say goodbye, and wait for ours before it closes: only reading shows that.
  const bool got_more = input_.size() < kMaxReadAheadBytes && Read();
  ChargeInput();
  // Closing one direction looks the same as closing both. Scripts that probe with netcat do it.
  if (hung_up_ && !call_is_probe_) Close();
  return got_more;
}

void Connection::Deliver(AnswerPart part) {
  if (!has_call_ || part.id.serial != id_.serial) return;
  switch (part.kind) {
    case AnswerPart::Kind::kWhole:
      // A balancer can send the retry elsewhere only if it comes on a new connection.
      if (part.status == 503) framer_.MakeLast();
      output_.Append(framer_.Whole(part.status, part.content_type, std::move(part.body)));
      return Enter(State::kEnding);
    case AnswerPart::Kind::kEvents:
      call_awaits_write_ = true;
      return output_.Append(framer_.Events(std::move(part.body), /*are_last=*/false));
    case AnswerPart::Kind::kLastEvents:
      output_.Append(framer_.Events(std::move(part.body), /*are_last=*/true));
      return Enter(State::kEnding);
    case AnswerPart::Kind::kCutOff:
      socket_.DropUnsent();
      return Close();
  }
}

void Connection::Answer(const HttpVerdict& verdict) {
  BeginAnswer();
  const ErrorFormat format = reader_->request().routing.error_format;
  HttpError answer =
      verdict.error.ok() ? HttpError{verdict.status} : format(verdict.error, verdict.status);
  output_.Append(
      framer_.Whole(answer.status, "application/json", absl::Cord(std::move(answer.json))));
  reader_.reset();
  if (!framer_.keeps_alive()) input_.clear();
  Enter(State::kEnding);
  ChargeInput();
}

void Connection::EndAnswer() {
  if (std::exchange(has_call_, false)) Tell(CallEvent::Kind::kOver);
  if (framer_.keeps_alive()) return Enter(State::kIdle);
  socket_.EndWriting();
  if (context_.closing) return Close();
  input_.clear();
  ChargeInput();
  may_read_ = true;
  Enter(State::kLingering);
}

}  // namespace lockstep
