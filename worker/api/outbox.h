// RequestCaps::unsent_bytes: answers, in the form in which they go out, until clients take them.
//
// The engine waits for no client, so the total is kept in two ways. Output that is large and known
// in advance gets a turn before its request starts. A backlog, which only a client that does not
// keep up can have, is dropped together with its call.
//
// All of this is for one thread.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <optional>

#include <absl/status/status.h>
#include <absl/strings/cord.h>
#include <absl/time/time.h>

#include "worker/api/patience.h"

namespace lockstep {

// A call is ended once this much waits for its client to read the message before.
inline constexpr int64_t kMaxBacklogBytes = 1 << 20;

class Outbox;

// The sum of some Outboxes, and its cap. It must outlive them.
class OutputBudget {
 public:
  OutputBudget(int64_t cap_bytes, Patience patience) : cap_bytes_(cap_bytes), patience_(patience) {}

  void set_cap_bytes(int64_t bytes) { cap_bytes_ = bytes; }

  // Gives the turns that are due, and drops backlogs while the total is short. Call it after
  // anything has changed.
  void Settle();

  // Cuts off the clients that have tried our patience. Call it a few times a second while
  // `is_writing`. `queue_is_short` says that the other memory of their calls is wanted.
  void Sweep(absl::Time now, bool queue_is_short);

  // Gives `reason` to all who wait for a turn.
  void DismissLine(const absl::Status& reason);

  int64_t used_bytes() const { return held_bytes_ + backlog_bytes_; }
  int num_outboxes() const { return outboxes_.size(); }
  int num_waiting() const { return line_.size(); }
  int64_t num_backlog_messages() const { return num_backlog_messages_; }
  bool is_writing() const { return num_writing_ > 0; }

 private:
  friend class Outbox;

  // Always left for backlogs: even a client that keeps up has one for a moment.
  int64_t slack_bytes() const { return cap_bytes_ / 8; }

  int64_t cap_bytes_;
  const Patience patience_;
  std::list<Outbox*> outboxes_;
  std::list<Outbox*> line_;
  int64_t held_bytes_ = 0;     // Turns, and messages that are being made or written.
  int64_t backlog_bytes_ = 0;  // Of clients that are behind.
  int64_t num_backlog_messages_ = 0;
  int num_turns_ = 0;
  int num_writing_ = 0;
};

// One call's messages: the one being made, a backlog, and the one being written.
class Outbox {
 public:
  // Both are called with the outbox discarded.
  class Owner {
   public:
    virtual void EndAfterWrite(const absl::Status& reason) = 0;
    virtual void CutOff(const absl::Status& reason) = 0;  // In the middle of a write.

   protected:
    ~Owner() = default;
  };

  using TurnCallback = std::function<void(const absl::Status& status)>;

  // What a protocol writes at once, which decides what a backlog says about its client.
  enum class Writes : uint8_t {
    kOneMessage,  // On this thread, and before it makes more: any backlog is the client's doing.
    // On another thread, in bursts of any size: the client is behind only once a write has
    // outlasted Patience::in_the_way.
    kWholeBacklog,
  };

  Outbox(OutputBudget& budget, Owner& owner, Writes writes);
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox();

  // Calls `start` once there is room for `logprobs_bytes` in the first message that is not
  // empty, after those who asked earlier; or with the reason why there never will be. The room is
  // kept until that message is written. `start` is not called after Close.
  void AwaitTurn(int64_t logprobs_bytes, TurnCallback start);

  // The size so far of the message that will be pushed next.
  void SetDraftBytes(int64_t bytes);

  // If its client is more than kMaxBacklogBytes behind, this may end the call instead.
  void Push(absl::Cord message);

  // Nothing more will be pushed.
  void Close();

  // Closes, and drops the backlog.
  void Discard();

  bool has_backlog() const { return !sizes_.empty(); }

  // Takes the oldest message or all of them, end to end. They stay counted until EndWrite.
  absl::Cord BeginWrite();
  void EndWrite();

 private:
  friend class OutputBudget;

  bool is_behind() const { return writes_ == Writes::kOneMessage || write_is_overdue_; }
  void EndForBacklog();
  void Recount();
  void LeaveLine(const absl::Status& status);
  void EndTurn();

  OutputBudget& budget_;
  Owner& owner_;
  const Writes writes_;
  const std::list<Outbox*>::iterator place_;
  bool closed_ = false;

  std::optional<std::list<Outbox*>::iterator> place_in_line_;
  TurnCallback start_;
  int64_t wanted_bytes_ = 0;
  int64_t turn_bytes_ = 0;

  int64_t draft_bytes_ = 0;
  absl::Cord backlog_;  // End to end, so that a short message costs little more than its bytes.
  std::deque<uint32_t> sizes_;
  std::optional<int64_t> writing_bytes_;
  std::optional<absl::Time> write_first_swept_;
  bool write_is_overdue_ = false;

  // As the budget has them.
  int64_t held_bytes_ = 0;
  int64_t backlog_bytes_ = 0;
};

}  // namespace lockstep
