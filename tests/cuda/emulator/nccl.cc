// A strict stand-in for the part of NCCL that the back end calls. Comments name the functions of
// NCCL's source whose behaviour it follows.
//
// LOCKSTEP_EMULATED_FAULT, read when a communicator is made, plants a failure:
//   nccl_init      Initialization never finishes.
//   nccl_freeze    The first collective never finishes.
//   nccl_scramble  All-gather puts each rank's part in another's place, and reports nothing.
//   nccl_error:N   When its Nth collective runs, counting from 1 and counting each replay in a
//                  graph, rank 1 reports ncclRemoteError and finishes no more.
//   nccl_stall:N   The same, but nothing is reported.

#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include "kernels/types.h"
#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/emulator/machine.h"
#include "tests/cuda/emulator/nccl_fabric.h"
#include "worker/base/wait.h"

namespace lockstep::emulator {
namespace {

std::atomic<const char*> last_error = "";  // One for the process, as in ncclGetLastError.

ncclResult_t Fail(ncclResult_t result, const char* reason) {
  last_error = reason;
  return result;
}

struct PlantedFault {
  bool init = false;
  bool freeze = false;
  bool scramble = false;
  int64_t error_at = 0;
  int64_t stall_at = 0;
};

PlantedFault ReadPlantedFault() {
  absl::string_view name = absl::NullSafeStringView(std::getenv("LOCKSTEP_EMULATED_FAULT"));
  if (!absl::ConsumePrefix(&name, "nccl_")) return {};
  if (name == "init") return {.init = true};
  if (name == "freeze") return {.freeze = true};
  if (name == "scramble") return {.scramble = true};
  int64_t at = 0;
  if (absl::ConsumePrefix(&name, "error:") && absl::SimpleAtoi(name, &at) && at > 0) {
    return {.error_at = at};
  }
  if (absl::ConsumePrefix(&name, "stall:") && absl::SimpleAtoi(name, &at) && at > 0) {
    return {.stall_at = at};
  }
  Fault("LOCKSTEP_EMULATED_FAULT names no fault of NCCL's");
}

struct TypeInfo {
  const char* name;
  size_t bytes;
};

// In the order of ncclDataType_t.
constexpr TypeInfo kTypes[] = {{"int8", 1},    {"uint8", 1},    {"int32", 4},   {"uint32", 4},
                               {"int64", 8},   {"uint64", 8},   {"float16", 2}, {"float32", 4},
                               {"float64", 8}, {"bfloat16", 2}, {"e4m3", 1},    {"e5m2", 1}};

struct Collective {
  enum Kind { kAllReduce, kAllGather, kBroadcast };

  Kind kind;
  const void* send;
  void* receive;
  size_t count;
  ncclDataType_t type;
  int root = 0;
  bool captured = false;

  size_t bytes() const { return count * kTypes[type].bytes; }
  size_t send_bytes(int rank) const { return kind == kBroadcast && rank != root ? 0 : bytes(); }

  // All that the ranks must agree on. The user guide's page on CUDA graphs includes being captured.
  std::string Label() const {
    constexpr const char* kNames[] = {"ncclAllReduce", "ncclAllGather", "ncclBroadcast"};
    return absl::StrCat(kNames[kind], " of ", count, " ", kTypes[type].name,
                        kind == kBroadcast ? absl::StrCat(" from rank ", root) : "",
                        captured ? " in a graph" : "");
  }
};

float Add(float a, float b) { return a + b; }
uint16_t Add(uint16_t a, uint16_t b) {
  return FloatToBFloat16(BFloat16ToFloat(a) + BFloat16ToFloat(b));
}

// As in a ring, each chunk starts at another rank and is rounded at every hop. The real chunks
// depend on the size, so where they start does too. Every rank gets the same bits.
template <typename T>
void RingSum(const Fabric& fabric, int num_ranks, size_t count, T* sums) {
  for (int chunk = 0; chunk < num_ranks; ++chunk) {
    const Range part = EvenPart(static_cast<int>(count), num_ranks, chunk);
    for (int hop = 0; hop < num_ranks; ++hop) {
      const int rank = static_cast<int>((count % 7 + chunk + hop) % num_ranks);
      const auto* terms = reinterpret_cast<const T*>(fabric.Message(rank));
      for (int i = part.begin; i < part.end; ++i) {
        sums[i] = hop == 0 ? terms[i] : Add(sums[i], terms[i]);
      }
    }
  }
}

// Any thread may poll or abort. Collectives come from the thread that made it, whose GPU it is on.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(const Fabric::Address& address, int num_ranks, int rank, bool blocking)
      : num_ranks_(num_ranks),
        rank_(rank),
        blocking_(blocking),
        fabric_(Fabric::Join(address, num_ranks, rank)) {}

  // What a call that has started something returns.
  ncclResult_t Started() {
    if (!blocking_) return ncclInProgress;
    WaitUntil([&] { return Poll() != ncclInProgress; });
    return state_;
  }

  // ncclGroupEndInternal hands a non-blocking call to a new thread, which launches the kernel some
  // time before this reports success. Here that is as late as can be, and never the first poll.
  ncclResult_t Poll() {
    const std::lock_guard lock(poll_mutex_);
    if (state_ != ncclInProgress || ++num_polls_ == 1) return state_;
    if (!joined_) {
      if (fabric_ == nullptr) return state_ = Fail(ncclSystemError, "the unique id leads nowhere");
      if (!buffers_) return state_ = Fail(ncclUnhandledCudaError, "Cuda failure 'out of memory'");
      if (fault_.init || !fabric_->HasEveryoneJoined()) return ncclInProgress;
      joined_ = true;
      state_ = ncclSuccess;
    } else if (std::this_thread::get_id() == owner_) {
      state_ = std::exchange(launch_, nullptr)();
    }
    return state_;
  }

  ncclResult_t Submit(Collective collective, cudaStream_t stream) {
    if (std::this_thread::get_id() != owner_) Fault("a collective came from another GPU's thread");
    // ncclCommEnsureReady refuses this, but only when the caller outruns NCCL's thread.
    if (state_ == ncclInProgress) {
      Fault("a communicator was used before ncclCommGetAsyncError reported ncclSuccess");
    }
    if (state_ != ncclSuccess) return state_;
    if (collective.type < 0 || collective.type >= std::ssize(kTypes)) {  // ArgsCheck
      return Fail(ncclInvalidArgument, "invalid type");
    }
    if (collective.root < 0 || collective.root >= num_ranks_) {
      return Fail(ncclInvalidArgument, "invalid root");
    }
    if (collective.count == 0) return ncclSuccess;  // taskAppend drops it.
    CheckBuffers(collective);

    collective.captured = IsCapturing(stream);
    launch_ = [=, this] { return Launch(collective, stream); };
    num_polls_ = 0;
    state_ = ncclInProgress;
    return Started();
  }

  // commDestroySync waits for the kernels, which the flag releases, and then until every graph that
  // holds a collective has been destroyed.
  void Abort() {
    aborted_ = true;
    const auto no_graphs = [&] { return graph_token_.use_count() == 1; };
    if (std::this_thread::get_id() != owner_) return WaitUntil(no_graphs);
    cudaDeviceSynchronize();
    if (!no_graphs()) Fault("ncclCommAbort would wait for ever: a graph holds a collective");
  }

 private:
  void CheckBuffers(const Collective& c) const {
    const size_t send_bytes = c.send_bytes(rank_);
    const size_t receive_bytes = c.bytes() * (c.kind == Collective::kAllGather ? num_ranks_ : 1);
    if (!IsDeviceMemory(c.receive, receive_bytes) ||
        (send_bytes > 0 && !IsDeviceMemory(c.send, send_bytes))) {
      Fault(c.Label() + " has a buffer that is not within device memory");
    }
    const auto send = reinterpret_cast<uintptr_t>(send_bytes > 0 ? c.send : nullptr);
    const auto receive = reinterpret_cast<uintptr_t>(c.receive);
    if ((send | receive) % kTypes[c.type].bytes != 0) Fault(c.Label() + " is misaligned");
    // nccl.h gives each collective one way for its buffers to overlap.
    const bool in_place =
        send == receive + (c.kind == Collective::kAllGather ? rank_ * c.bytes() : 0);
    if (!in_place && send < receive + receive_bytes && receive < send + send_bytes) {
      Fault(c.Label() + " has buffers that overlap without being in place");
    }
  }

  ncclResult_t Launch(const Collective& collective, cudaStream_t stream) {
    if (IsCapturing(stream) != collective.captured) {
      Fault("a capture began or ended while " + collective.Label() + " was in progress");
    }
    const cudaError_t error =
        Enqueue(stream, [self = shared_from_this(), collective, posted = false,
                         token = collective.captured ? graph_token_ : nullptr]() mutable {
          if (self->aborted_) return true;
          posted = posted || self->TryToPost(collective);
          return posted && self->TryToFinish(collective);
        });
    return error == cudaSuccess ? ncclSuccess : Fail(ncclUnhandledCudaError, "the launch failed");
  }

  bool TryToPost(const Collective& collective) {
    if (running_ || fault_.freeze) return false;
    running_ = true;
    if (++num_run_ == fault_.error_at && rank_ == 1) {
      state_ = Fail(ncclRemoteError, "LOCKSTEP_EMULATED_FAULT broke the connection");
      return false;
    }
    if (num_run_ == fault_.stall_at && rank_ == 1) return false;
    CheckBuffers(collective);  // A graph can outlive them.
    fabric_->Post(collective.Label(), collective.send, collective.send_bytes(rank_));
    return true;
  }

  bool TryToFinish(const Collective& c) {
    if (!fabric_->HasEveryonePosted()) return false;
    auto* receive = static_cast<std::byte*>(c.receive);
    if (c.kind == Collective::kBroadcast) {
      std::copy_n(fabric_->Message(c.root), c.bytes(), receive);
    } else if (c.kind == Collective::kAllGather) {
      for (int rank = 0; rank < num_ranks_; ++rank) {
        const int source = fault_.scramble ? (rank + 1) % num_ranks_ : rank;
        std::copy_n(fabric_->Message(source), c.bytes(), receive + rank * c.bytes());
      }
    } else if (c.type == ncclFloat32) {
      RingSum(*fabric_, num_ranks_, c.count, static_cast<float*>(c.receive));
    } else {
      RingSum(*fabric_, num_ranks_, c.count, static_cast<uint16_t*>(c.receive));
    }
    running_ = false;
    return true;
  }

  const int num_ranks_;
  const int rank_;
  const bool blocking_;
  const PlantedFault fault_ = ReadPlantedFault();
  const std::thread::id owner_ = std::this_thread::get_id();
  const std::unique_ptr<Fabric> fabric_;
  const Charge buffers_ = TakeMemory("nccl", Machine::FromEnvironment().nccl_bytes);
  const std::shared_ptr<int> graph_token_ = std::make_shared<int>();  // Captured work shares it.

  std::atomic<ncclResult_t> state_ = ncclInProgress;
  std::atomic<int64_t> num_polls_ = 0;  // Since the last call began.
  std::atomic<bool> aborted_ = false;

  std::mutex poll_mutex_;
  bool joined_ = false;  // Guarded by poll_mutex_.

  // For the owner's thread alone.
  std::function<ncclResult_t()> launch_;
  bool running_ = false;  // A communicator runs one collective at a time, whatever their streams.
  int64_t num_run_ = 0;
};

std::mutex live_mutex;
std::map<ncclComm_t, std::shared_ptr<Communicator>> live_communicators;

std::shared_ptr<Communicator> Get(ncclComm_t comm) {
  const std::lock_guard lock(live_mutex);
  const auto found = live_communicators.find(comm);
  if (found == live_communicators.end()) Fault("NCCL was given a communicator that does not exist");
  return found->second;
}

ncclResult_t Submit(ncclComm_t comm, const Collective& collective, cudaStream_t stream) {
  if (comm == nullptr) return Fail(ncclInvalidArgument, "the communicator is null");
  return Get(comm)->Submit(collective, stream);
}

}  // namespace

// C linkage makes these the functions that nccl.h declares, whatever the namespace. The parameters
// keep its names.
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  if (version == nullptr) return ncclInvalidArgument;
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (id == nullptr) return Fail(ncclInvalidArgument, "the id is null");
  const Fabric::Address address = Fabric::Create();
  *id = {};
  std::memcpy(id->internal, &address, sizeof(address));
  return ncclSuccess;
}

// The checks are those of ncclCommInitRankDev and parseCommConfig.
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  if (comm == nullptr) return Fail(ncclInvalidArgument, "the communicator is null");
  *comm = nullptr;
  if (rank < 0 || rank >= nranks) return Fail(ncclInvalidArgument, "invalid rank");
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  const ncclConfig_t& chosen = config ? *config : defaults;
  if (chosen.magic != defaults.magic) {
    return Fail(ncclInvalidArgument, "the config did not start as NCCL_CONFIG_INITIALIZER");
  }
  if (chosen.blocking != defaults.blocking && chosen.blocking != 0 && chosen.blocking != 1) {
    return Fail(ncclInvalidArgument, "invalid value for blocking");
  }

  Fabric::Address address;
  std::memcpy(&address, commId.internal, sizeof(address));
  const auto communicator =
      std::make_shared<Communicator>(address, nranks, rank, chosen.blocking != 0);
  *comm = reinterpret_cast<ncclComm_t>(communicator.get());
  {
    const std::lock_guard lock(live_mutex);
    live_communicators[*comm] = communicator;
  }
  return communicator->Started();
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  if (comm == nullptr || asyncError == nullptr)
    return Fail(ncclInvalidArgument, "an argument is null");
  *asyncError = Get(comm)->Poll();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  Get(comm)->Abort();
  const std::lock_guard lock(live_mutex);
  live_communicators.erase(comm);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  if (op != ncclSum || (datatype != ncclFloat32 && datatype != ncclBfloat16)) {
    Fault("ncclAllReduce is emulated only for sums of float32 and bfloat16");
  }
  return Submit(comm, {Collective::kAllReduce, sendbuff, recvbuff, count, datatype}, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return Submit(comm, {Collective::kAllGather, sendbuff, recvbuff, sendcount, datatype}, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return Submit(comm, {Collective::kBroadcast, sendbuff, recvbuff, count, datatype, root}, stream);
}

const char* ncclGetErrorString(ncclResult_t result) {
  // In the order of ncclResult_t.
  constexpr const char* kMeanings[] = {
      "no error",         "unhandled cuda error", "unhandled system error", "internal error",
      "invalid argument", "invalid usage",        "remote process exited",  "in progress"};
  return result >= 0 && result < std::ssize(kMeanings) ? kMeanings[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error; }

}  // extern "C"
}  // namespace lockstep::emulator
