#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <absl/base/thread_annotations.h>
#include <absl/synchronization/mutex.h>

#include "worker/base/file.h"
#include "worker/base/pulse.h"

namespace lockstep {

// What the watchers of rank 0 and a follower tell each other.
struct Message {
  enum class Kind : uint8_t {
    kHeartbeat,
    kRing,     // To a follower. `number` is that of a broadcast that has begun.
    kVerdict,  // To a follower. `number` is a rank to kill, or negative.
    kOrder,    // To rank 0. `number` is an Order that a signal gave.
    kFailure,  // To rank 0. `number` and the text are a Status.
    kSignal,   // Last words. `number` is the signal of which the sender is about to die.
  };

  struct Header {
    Kind kind;
    int64_t number = 0;
    Vitals vitals;
    uint32_t text_bytes = 0;
  };

  Header header;
  std::string text;
};

// Messages over a non-blocking socket. No call waits for the peer.
class Link {
 public:
  explicit Link(UniqueFd socket) : socket_(std::move(socket)) {}

  int fd() const { return socket_.get(); }

  // For any thread. What the socket has no room for goes with a later message, and heartbeats do
  // not queue behind it.
  void Send(Message message);

  // For one thread. Appends what has come, and returns false if the peer's end has closed.
  bool Receive(std::vector<Message>& messages);

 private:
  const UniqueFd socket_;
  std::string received_;
  absl::Mutex mutex_;
  std::string unsent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep
