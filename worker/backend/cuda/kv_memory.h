#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <absl/status/statusor.h>

#include "worker/backend/cuda/runtime.h"
#include "worker/plan/ledger.h"

namespace lockstep::cuda {

// The KV cache's memory. Its address never changes, so graphs can hold it.
//
// An elastic cache reserves addresses for the ceiling, and each growth maps one more allocation
// behind them. A fixed one is an ordinary allocation, and so works on any GPU.
//
// The thread that opened the GPU creates and destroys it; any one thread may resize it meanwhile.
// The driver may make a resize wait for queued steps, and hold up launches until then. That cannot
// deadlock the ranks: the one that has launched least waits only for collectives that all have.
class KvMemory {
 public:
  // With the floor committed.
  static absl::StatusOr<std::unique_ptr<KvMemory>> Create(const Ledger& ledger);
  ~KvMemory();

  std::byte* data() const { return fixed_ ? fixed_.get() : reinterpret_cast<std::byte*>(address_); }
  int64_t committed_bytes() const { return sizes_.back(); }

  // As in RankMemory.
  absl::Status Grow(int64_t bytes);
  void Shrink(int64_t bytes);

 private:
  explicit KvMemory(int64_t ceiling_bytes) : ceiling_bytes_(ceiling_bytes) {}

  absl::Status Reserve();
  CUresult Map(CUdeviceptr begin, size_t bytes) const;

  const int64_t ceiling_bytes_;
  DeviceMemory fixed_;
  CUcontext context_ = nullptr;
  CUmemAllocationProp properties_ = {};
  CUdeviceptr address_ = 0;
  std::vector<int64_t> sizes_ = {0};  // A mapping lies between each two; it can only go whole.
};

}  // namespace lockstep::cuda
