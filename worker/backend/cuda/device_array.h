#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <vector>

#include <glog/logging.h>

namespace lockstep::cuda {

struct OutOfDeviceMemory {};

// A small array in an allocation of its own, for the checks at start-up and for tests. Each call
// waits for the device. A full one throws OutOfDeviceMemory; any other failure stops the process.
template <typename T>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<T>& values) : size_(values.size()) {
    if (size_ == 0) return;
    Check(cudaMalloc(&data_, size_ * sizeof(T)));
    Check(cudaMemcpy(data_, values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
    Check(cudaDeviceSynchronize());
  }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  T* data() const { return static_cast<T*>(data_); }
  int size() const { return static_cast<int>(size_); }

  std::vector<T> Read() const {
    Check(cudaDeviceSynchronize());
    std::vector<T> values(size_);
    Check(cudaMemcpy(values.data(), data_, size_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  static void Check(cudaError_t error) {
    if (error == cudaErrorMemoryAllocation) throw OutOfDeviceMemory();
    CHECK_EQ(error, cudaSuccess)
        << cudaGetErrorString(error)
        << "; if a fast kernel is to blame, LOCKSTEP_CUDA_KERNELS=plain avoids it";
  }

  void* data_ = nullptr;
  size_t size_;
};

}  // namespace lockstep::cuda
