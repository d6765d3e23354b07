// One client's connection, from its first byte to its last. All of this is for one thread.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "worker/api/http/calls.h"
#include "worker/api/http/request_reader.h"
#include "worker/api/http/socket.h"
#include "worker/api/http/wire.h"

namespace lockstep {

// What all connections share. It must outlive them.
struct ConnectionContext {
  int64_t bytes_per_connection() const;
  // Connections are never refused their memory, so there may be no more than the cap could hold.
  int connection_limit() const;

  std::shared_ptr<const Router> router;
  std::shared_ptr<QueueBudget> queue;
  std::shared_ptr<SSL_CTX> tls;  // Or null.
  Patience patience;
  int max_connections;

  absl::Time now;
  bool closing = false;
  std::vector<CallEvent> events;       // For the loop.
  std::array<char, 32 << 10> scratch;  // So that a connection needs no buffer of its own.
};

class Connection {
 public:
  // A surplus connection is past the limit: it gets one answer, a refusal unless it asks for a
  // probe.
  Connection(ConnectionContext& context, uint64_t id, UniqueFd fd, bool is_surplus);

  // Follow any of these four with Advance.
  void OnReady(bool hung_up);
  void Deliver(AnswerPart part);
  // True if it gives up on a client that has tried our patience. `in_the_way` says that others want
  // its room.
  bool Sweep(bool in_the_way);
  void CloseAfterAnswer();

  // Does a bounded part of what can be done without waiting. True if more is left.
  bool Advance();

  // Abandons its call, if it has one.
  void Close();

  bool closed() const { return state_ == State::kClosed; }

  // When Sweep is due, even if nothing else happens.
  absl::Time next_sweep() const;

 private:
  enum class State : uint8_t {
    kHandshake,
    kIdle,
    kHead,
    kBody,
    kCall,       // A handler has the request, and has not ended its answer.
    kEnding,     // The rest of the answer is in `output_`.
    kLingering,  // Closing with bytes unread would reset the connection, and lose the answer.
    kClosed,
  };

  void Enter(State state);
  absl::Duration TimeAllowed(bool in_the_way) const;

  // Each of these says whether it got anywhere.
  bool Step();
  bool Read();
  bool Write();
  bool Parse();
  bool WatchCall();

  void BeginAnswer();
  void Dispatch();
  void Answer(const HttpVerdict& verdict);
  void EndAnswer();
  void ChargeInput();
  void Tell(CallEvent::Kind kind, std::shared_ptr<HttpRequest> request = nullptr);

  ConnectionContext& context_;
  CallId id_;
  Socket socket_;
  Charge charge_;  // For the connection, and for what it has read but not yet made a request of.
  const bool is_surplus_;

  State state_ = State::kIdle;
  absl::Time since_;
  bool may_read_ = true;
  bool may_write_ = true;
  bool hung_up_ = false;

  std::string input_;
  std::unique_ptr<RequestReader> reader_;  // In kHead and kBody.

  bool has_call_ = false;
  bool call_is_probe_ = false;
  bool call_awaits_write_ = false;
  AnswerFramer framer_;
  absl::Cord output_;
};

}  // namespace lockstep
