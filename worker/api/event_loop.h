#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "worker/api/outbox.h"
#include "worker/api/queue_budget.h"
#include "worker/plan/overhead.h"

namespace lockstep {

// The one thread that owns every Call and both memory caps, whatever the protocol. Handlers and
// posted tasks run on it, and must therefore be quick. It sleeps when there is nothing to do.
class EventLoop {
 public:
  // Any thread may post. Tasks run in order, and those posted close together share a wake-up.
  virtual void Post(std::function<void()> task) = 0;

  // For a task that holds `bytes` of output. Unless `urgent`, it may wait for a later one to wake
  // the thread. This blocks while the thread, which waits for no client, is far behind.
  virtual void PostOutput(std::function<void()> task, int64_t bytes, bool urgent) = 0;

  virtual const std::shared_ptr<QueueBudget>& queue_budget() const = 0;

  // The rest is for the loop's thread.

  // Runs `task` after the tasks that share this wake-up, and before the thread sleeps again.
  virtual void Defer(std::function<void()> task) = 0;

  // Until it is told, the caps are small ones.
  virtual void SetCaps(const RequestCaps& caps) = 0;
  virtual OutputBudget& output() = 0;

 protected:
  ~EventLoop() = default;
};

}  // namespace lockstep
