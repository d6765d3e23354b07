#include "worker/api/http/calls.h"

#include <optional>
#include <utility>

#include <absl/strings/str_cat.h>

#include "worker/api/call_base.h"

namespace lockstep {

class HttpCalls::Exchange final : public CallBase<HttpCall>,
                                  public std::enable_shared_from_this<Exchange> {
 public:
  Exchange(HttpCalls& owner, CallId id, HttpRequest& request)
      : CallBase(owner.loop_.output(), Outbox::Writes::kWholeBacklog),
        owner_(owner),
        id_(id),
        routing_(std::move(request.routing)) {
    charge_ = std::move(request.charge);
  }

  const HttpRoute& route() const { return *routing_.route; }
  const std::string& path() const override { return routing_.path; }
  const std::string& request_id() const override { return routing_.request_id; }

  void BeginStream() override { Send({}); }

  void Written() {
    outbox_.EndWrite();
    writing_ = false;
    if (outbox_.has_backlog() || ending_) WriteNext();
  }

  void Over() {
    cut_off_ = false;
    Abandon();
    outbox_.EndWrite();
  }

  // All that has gathered since the last part.
  std::optional<AnswerPart> TakePart() {
    using enum AnswerPart::Kind;
    awaits_flush_ = false;
    if (std::exchange(cut_off_, false)) return AnswerPart{kCutOff, id_};
    if (!outbox_.has_backlog() && !ending_) return std::nullopt;

    const std::optional<absl::Status> ending = std::exchange(ending_, std::nullopt);
    AnswerPart part{!streams_ ? kWhole : ending ? kLastEvents : kEvents, id_};
    part.content_type = route().content_type;
    if (ending && !ending->ok()) {
      HttpError error = routing_.error_format(*ending, UsualHttpStatus(ending->code()));
      if (streams_) {
        error.json = absl::StrCat("data: ", error.json, "\n\n");
      } else {
        part.status = error.status;
        part.content_type = "application/json";
      }
      outbox_.Push(absl::Cord(std::move(error.json)));
    }
    part.body = outbox_.BeginWrite();
    writing_ = true;
    return part;
  }

 private:
  void WriteNext() override {
    streams_ |= !ended();
    if (!writing_) AskForFlush();
  }

  void Disconnect(const absl::Status& /*reason*/) override {
    cut_off_ = true;
    AskForFlush();
  }

  void AskForFlush() {
    if (!std::exchange(awaits_flush_, true)) owner_.FlushSoon(shared_from_this());
  }

  HttpCalls& owner_;
  const CallId id_;
  const Routing routing_;
  bool streams_ = false;
  bool writing_ = false;
  bool awaits_flush_ = false;
  bool cut_off_ = false;
};

HttpCalls::HttpCalls(EventLoop& loop, std::shared_ptr<const Router> router, Sink sink)
    : loop_(loop), router_(std::move(router)), sink_(std::move(sink)) {}

void HttpCalls::Handle(const CallEvent& event) {
  switch (event.kind) {
    case CallEvent::Kind::kArrived: {
      const auto call = std::make_shared<Exchange>(*this, event.id, *event.request);
      calls_[event.id.connection] = call;
      return call->route().handler(call, std::move(event.request->body));
    }
    case CallEvent::Kind::kWritten:
      return calls_.at(event.id.connection)->Written();
    case CallEvent::Kind::kOver:
      return calls_.extract(event.id.connection).mapped()->Over();
  }
}

void HttpCalls::FlushSoon(std::shared_ptr<Exchange> call) {
  if (to_flush_.empty()) loop_.Defer([self = shared_from_this()] { self->Flush(); });
  to_flush_.push_back(std::move(call));
}

void HttpCalls::Flush() {
  std::vector<AnswerPart> parts;
  for (const std::shared_ptr<Exchange>& call : std::exchange(to_flush_, {})) {
    if (std::optional<AnswerPart> part = call->TakePart()) parts.push_back(*std::move(part));
  }
  if (!parts.empty()) sink_(std::move(parts));
}

}  // namespace lockstep
