#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "worker/api/call.h"

namespace lockstep {

// What the calls of all protocols share: their memory, and the ways in which they end. `Interface`
// is Call, or a protocol's extension of it.
template <typename Interface>
class CallBase : public Interface, Outbox::Owner {
 public:
  const std::shared_ptr<Charge>& charge() const final { return charge_; }

  void AwaitTurn(int64_t logprobs_bytes, Outbox::TurnCallback start) final {
    outbox_.AwaitTurn(logprobs_bytes, std::move(start));
  }

  void SetDraftBytes(int64_t bytes) final { outbox_.SetDraftBytes(bytes); }

  void Send(absl::Cord message) final {
    if (ended_) return;
    outbox_.Push(std::move(message));
    WriteNext();
  }

  void Finish(absl::Cord last_message) final {
    if (ended_) return;
    outbox_.Push(std::move(last_message));
    End(absl::OkStatus());
  }

  void Fail(const absl::Status& error) final { End(error); }

  void Keep(std::shared_ptr<void> work) final {
    if (!ended_) work_ = std::move(work);
  }

  bool ended() const final { return ended_; }

 protected:
  CallBase(OutputBudget& output, Outbox::Writes writes) : outbox_(output, *this, writes) {}

  // The outbox or the ending has something new.
  virtual void WriteNext() = 0;

  // Gives up the write that is under way. It must not destroy the call.
  virtual void Disconnect(const absl::Status& reason) = 0;

  // Nothing more can be delivered.
  void Abandon() {
    outbox_.Discard();
    ending_.reset();
    ended_ = true;
    work_.reset();
  }

  std::shared_ptr<Charge> charge_;
  Outbox outbox_;
  std::optional<absl::Status> ending_;  // To follow the outbox. Whoever writes it takes it.

 private:
  void End(const absl::Status& status) {
    if (std::exchange(ended_, true)) return;
    work_.reset();
    outbox_.Close();
    ending_ = status;
    WriteNext();
  }

  void EndAfterWrite(const absl::Status& reason) final {
    Abandon();
    ending_ = reason;
    WriteNext();
  }

  void CutOff(const absl::Status& reason) final {
    Abandon();
    Disconnect(reason);
  }

  bool ended_ = false;
  std::shared_ptr<void> work_;
};

}  // namespace lockstep
