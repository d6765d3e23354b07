#pragma once

#include <cstdint>
#include <memory>

#include <absl/status/status.h>
#include <absl/strings/cord.h>

#include "worker/api/outbox.h"
#include "worker/api/queue_budget.h"

namespace lockstep {

// One request of any protocol, from its first byte to the last of its answer.
//
// Its transport owns it until it is over, so keep a weak pointer. Only the EventLoop's thread may
// lock and use it. Nothing here blocks, and nothing has any effect on a call that has ended.
class Call {
 public:
  virtual ~Call() = default;

  // At first its size is that of the request's bytes. Whoever holds memory for the call shares it.
  virtual const std::shared_ptr<Charge>& charge() const = 0;

  // As in Outbox.
  virtual void AwaitTurn(int64_t logprobs_bytes, Outbox::TurnCallback start) = 0;
  virtual void SetDraftBytes(int64_t bytes) = 0;

  // Says that messages will follow, in a protocol that has a way to.
  virtual void BeginStream() {}

  virtual void Send(absl::Cord message) = 0;

  // These end the call, once what was sent before has gone out.
  virtual void Finish(absl::Cord last_message) = 0;
  virtual void Fail(const absl::Status& error) = 0;

  // Owns `work` until the call ends: by one of those two, or because its client cancelled,
  // vanished, passed its deadline or stopped reading.
  virtual void Keep(std::shared_ptr<void> work) = 0;

  virtual bool ended() const = 0;
};

}  // namespace lockstep
