#include "worker/api/service.h"

#include <utility>
#include <vector>

#include <absl/time/clock.h>

#include "worker/base/status.h"

namespace lockstep {

// Takes a Query through the engine. Its call owns it, so it goes as soon as the call ends, for
// whatever reason, and cancels the choices that are still under way.
class Service::OpenQuery : public std::enable_shared_from_this<OpenQuery> {
 public:
  OpenQuery(Service& service, Query query, const std::shared_ptr<Call>& call, absl::Time arrival)
      : service_(service),
        query_(std::move(query)),
        call_(call),
        choices_(query_.choices.size(), {.timeline = {.arrival = arrival}}),
        num_unfinished_(choices_.size()) {
    service_.open_queries_.insert(this);
  }

  OpenQuery(const OpenQuery&) = delete;
  OpenQuery& operator=(const OpenQuery&) = delete;

  ~OpenQuery() {
    service_.open_queries_.erase(this);
    for (const Choice& choice : choices_) {
      if (!choice.id) continue;
      service_.engine_->Cancel(*choice.id);
      service_.metrics_->CountUnfinished(failed_);
    }
  }

  int64_t logprobs_bytes() const { return query_.logprobs_bytes; }
  const std::weak_ptr<Call>& call() const { return call_; }

  // Ending the call lets go of this object, so these two hold it themselves.
  void Submit(const absl::Status& turn) {
    const auto self = shared_from_this();
    const std::shared_ptr<Call> call = call_.lock();
    if (!turn.ok()) return call->Fail(turn);
    for (int index = 0; index < std::ssize(choices_); ++index) {
      const absl::StatusOr<RequestId> id = service_.engine_->Submit(
          std::move(query_.choices[index].request), Listener(index, call->charge()));
      if (!id.ok()) return call->Fail(id.status());
      choices_[index].id = *id;
    }
    query_.reply->Begin(*choices_.front().id);
    if (query_.streams) call->BeginStream();
  }

  void Deliver(int index, const RequestUpdate& update) {
    const auto self = shared_from_this();
    const std::shared_ptr<Call> call = call_.lock();
    Choice& choice = choices_[index];
    if (!choice.id || call == nullptr || call->ended()) return;
    Charge& charge = *call->charge();
    charge.ForceResize(charge.size() + std::ssize(update.output) * Generation::kBytesPerToken);
    service_.metrics_->Observe(update, choice.timeline);

    Reply& reply = *query_.reply;
    for (const ScoredToken& token : update.prompt) reply.AddPromptScore(index, token);
    for (const AnswerChunk& chunk : query_.choices[index].transcriber.Push(update)) {
      reply.Add(index, chunk);
      if (chunk.ending) {
        if (!update.finish) service_.engine_->Cancel(update.id);
        choice.id.reset();
        service_.metrics_->Count(*chunk.ending, choice.timeline);
        if (--num_unfinished_ == 0) return call->Finish(reply.Take(/*is_last=*/true));
      }
      if (query_.streams) call->Send(reply.Take(/*is_last=*/false));
    }
    const Reply::Size draft = reply.draft_size();
    call->SetDraftBytes(draft.bytes);
    const absl::Status error = choice.id && update.finish ? update.error : CheckRoom(draft);
    failed_ = !error.ok();
    if (failed_) call->Fail(error);
  }

 private:
  struct Choice {
    std::optional<RequestId> id;  // While it is under way.
    Timeline timeline;
  };

  // It shares the charge, since the engine may hold the prompt for a step longer than the call
  // does.
  Engine::Listener Listener(int index, std::shared_ptr<Charge> charge) {
    const bool each_token_matters = query_.streams || query_.choices[index].transcriber.may_stop();
    return [loop = service_.loop_, weak = weak_from_this(), index, each_token_matters,
            charge = std::move(charge)](RequestUpdate update) {
      const bool urgent = each_token_matters || update.finish;
      const int64_t bytes = UpdateBytes(update);
      auto task = [weak, index, update = std::move(update)] {
        if (const auto query = weak.lock()) query->Deliver(index, update);
      };
      loop->PostOutput(std::move(task), bytes, urgent);
    };
  }

  absl::Status CheckRoom(const Reply::Size& draft) const {
    const int64_t cap_bytes = service_.engine_->caps().unsent_bytes;
    if (draft.logprobs_bytes <= query_.logprobs_bytes ||
        service_.loop_->output().used_bytes() <= cap_bytes) {
      return absl::OkStatus();
    }
    return absl::ResourceExhaustedError(absl::StrCat(
        "the answer's logprobs reached ", draft.logprobs_bytes, " bytes, and the server has only ",
        cap_bytes, " for all unsent answers; stream the answer, or ask for fewer"));
  }

  Service& service_;
  Query query_;
  const std::weak_ptr<Call> call_;
  std::vector<Choice> choices_;
  size_t num_unfinished_;
  bool failed_ = false;
};

namespace {

// An answer of this kind is as large as its request makes it, so it stays on the same charge.
int64_t HeldBytes(const Service::Outcome& outcome) {
  if (const auto* answer = std::get_if<absl::Cord>(&outcome)) return std::ssize(*answer);
  const auto& query = std::get<Query>(outcome);
  int64_t bytes = query.reply_bytes;
  for (const Generation& choice : query.choices) bytes += choice.held_bytes;
  return bytes;
}

}  // namespace

void Service::Serve(const ServedModel& model, Engine& engine) {
  engine_ = &engine;
  intake_.emplace(model, engine.limits(), policy_);
  metrics_.emplace(model.name);
  loop_->SetCaps(engine.caps());
  on_change_();
}

void Service::Drain() {
  refusal_.Update(absl::UnavailableError("the server is shutting down; retry on another"));
  loop_->output().DismissLine(Availability());
  on_change_();
}

void Service::Abort(const absl::Status& reason) {
  refusal_ = reason;
  Drain();
  std::vector<std::weak_ptr<Call>> calls;  // First, since a query goes when its call ends.
  for (const OpenQuery* query : open_queries_) calls.push_back(query->call());
  for (const std::weak_ptr<Call>& weak : calls) {
    if (const std::shared_ptr<Call> call = weak.lock()) call->Fail(reason);
  }
}

absl::Status Service::Availability() const {
  if (is_loaded() || !refusal_.ok()) return refusal_;
  return absl::UnavailableError("the model is still loading; retry once the server is healthy");
}

EngineLoad Service::load() const {
  EngineLoad load = engine_->load();
  load.num_waiting += loop_->output().num_waiting();
  return load;
}

void Service::Handle(const Work& work, const std::shared_ptr<Call>& call, std::string request) {
  if (const absl::Status status = Availability(); !status.ok()) return call->Fail(status);
  pool_.Submit([this, work, weak = std::weak_ptr(call), charge = call->charge(),
                request = std::move(request), arrival = absl::Now()]() mutable {
    if (weak.expired()) return;
    // Shared only because a task must be copyable.
    const auto outcome =
        std::make_shared<absl::StatusOr<Outcome>>(work(*intake_, std::move(request), *charge));
    if (outcome->ok()) {
      if (absl::Status room = charge->Resize(HeldBytes(**outcome)); !room.ok()) *outcome = room;
    }
    if (!outcome->ok()) charge->ForceResize(0);
    loop_->Post([this, weak, charge, outcome, arrival] {
      const std::shared_ptr<Call> call = weak.lock();
      if (call == nullptr || call->ended()) return;
      if (!outcome->ok()) return call->Fail(outcome->status());
      Conclude(*std::move(*outcome), call, arrival);
    });
  });
}

void Service::Conclude(Outcome outcome, const std::shared_ptr<Call>& call, absl::Time arrival) {
  if (auto* answer = std::get_if<absl::Cord>(&outcome)) return call->Finish(std::move(*answer));
  if (const absl::Status status = Availability(); !status.ok()) return call->Fail(status);
  if (const auto most = policy_.max_concurrent_requests;
      most && std::ssize(open_queries_) >= *most) {
    // `lockstep batch` retries on the word "later".
    return call->Fail(absl::ResourceExhaustedError(absl::StrCat(
        "the server has its --max-concurrent-requests, ", *most, ", already; retry later")));
  }
  const auto query =
      std::make_shared<OpenQuery>(*this, std::get<Query>(std::move(outcome)), call, arrival);
  call->Keep(query);
  call->AwaitTurn(query->logprobs_bytes(), std::bind_front(&OpenQuery::Submit, query));
}

}  // namespace lockstep
