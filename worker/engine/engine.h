// What the front ends see of the ranks behind them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/plan/kv_pool.h"
#include "worker/plan/ledger.h"
#include "worker/plan/overhead.h"
#include "worker/scheduler/load.h"
#include "worker/scheduler/request.h"

namespace lockstep {

inline constexpr int kMaxWaitingRequests = 4096;

struct RankInfo {
  int rank = 0;
  std::string host;
  int pid = 0;
  std::string device;  // "cpu", or the rank's entry of CUDA_VISIBLE_DEVICES.
  Ledger planned;
};

// Any thread may call it.
class Engine {
 public:
  // Runs on the engine's thread between two steps, possibly before Submit has returned: every
  // request waits for it, so it must be quick and never wait for a client. It may call Cancel.
  using Listener = std::function<void(RequestUpdate)>;

  virtual ~Engine() = default;

  // Refuses an invalid request (kInvalidArgument), or any if the queue is full
  // (kResourceExhausted) or the engine is stopping (kUnavailable). Otherwise `listener` gets
  // updates up to a last one, whatever happens, and is then destroyed.
  virtual absl::StatusOr<RequestId> Submit(Request request, Listener listener) = 0;

  // Ends the request with kCancelled and frees what it holds, unless it has ended already.
  virtual void Cancel(RequestId id) = 0;

  virtual RequestLimits limits() const = 0;
  virtual const std::vector<RankInfo>& ranks() const = 0;
  virtual EngineLoad load() const = 0;
  virtual KvCapacity kv_capacity() const = 0;
  virtual RequestCaps caps() const = 0;
  virtual std::string quantization() const = 0;  // In words; empty for floats.
  virtual std::string kv_cache_dtype() const = 0;

  // By rank. KV is current, and the overhead at most a few seconds old.
  virtual std::vector<MeasuredMemory> memory() const = 0;
};

}  // namespace lockstep
