// The side of HTTP that lives on the EventLoop's thread, and what passes between it and the thread
// of the connections. Both directions go in batches, so a step costs each thread a wake-up or two
// however many streams there are.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/strings/cord.h>

#include "worker/api/event_loop.h"
#include "worker/api/http/request_reader.h"

namespace lockstep {

struct CallId {
  uint64_t connection;  // It has one call at a time.
  uint64_t serial;      // Within the connection.
};

// From a connection to its call.
struct CallEvent {
  enum class Kind : uint8_t {
    kArrived,
    kWritten,  // The kernel has the last part, and the next may come.
    kOver,     // The whole answer was written, or never will be.
  };

  Kind kind;
  CallId id;
  std::shared_ptr<HttpRequest> request;  // On arrival.
};

// From a call to its connection.
struct AnswerPart {
  enum class Kind : uint8_t { kWhole, kEvents, kLastEvents, kCutOff };

  Kind kind;
  CallId id;
  int status = 200;
  absl::string_view content_type;  // Of a whole answer.
  absl::Cord body;
};

// Owns the calls. But for its constructor, it is for the loop's thread.
class HttpCalls : public std::enable_shared_from_this<HttpCalls> {
 public:
  using Sink = std::function<void(std::vector<AnswerPart> parts)>;

  HttpCalls(EventLoop& loop, std::shared_ptr<const Router> router, Sink sink);

  void Handle(const CallEvent& event);

 private:
  class Exchange;

  void FlushSoon(std::shared_ptr<Exchange> call);
  void Flush();

  EventLoop& loop_;
  const std::shared_ptr<const Router> router_;  // Requests point into it.
  const Sink sink_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Exchange>> calls_;  // By connection.
  std::vector<std::shared_ptr<Exchange>> to_flush_;
};

}  // namespace lockstep
