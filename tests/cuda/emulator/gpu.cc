#include "tests/cuda/emulator/gpu.h"

#include <chrono>
#include <memory>
#include <thread>
#include <utility>

#include "tests/cuda/emulator/emulator.h"

namespace lockstep::emulator {
namespace {

constexpr std::chrono::seconds kLongestStall(120);
constexpr size_t kCodeBytes = 64 << 10;

// Device memory must be accessible.
bool Advance(Mark mark) {
  Stream& stream = *mark.stream;
  while (!mark.is_reached()) {
    if (!stream.queue.front()()) return false;
    stream.queue.pop_front();
    ++stream.num_done;
  }
  return true;
}

Work WaitFor(Mark mark) {
  return [mark] { return Advance(mark); };
}

}  // namespace

Gpu& Gpu::OfThisThread() {
  // On the heap, since every thread of the process pays for a thread_local's size.
  thread_local const std::unique_ptr<Gpu> gpu = std::make_unique<Gpu>();
  return *gpu;
}

constinit thread_local Gpu* Gpu::current = nullptr;

cudaError_t Gpu::Open() {
  if (!context) {
    card = std::make_shared<Card>(machine, machine.visible_gpus[ordinal]);
    context = card->Take("context", static_cast<int64_t>(machine.context_bytes));
  }
  if (!context) return cudaErrorMemoryAllocation;
  current = this;
  return cudaSuccess;
}

// cudaErrorNotReady "is not actually an error" (driver_types.h), and success clears nothing.
cudaError_t Gpu::Record(cudaError_t error) {
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

Stream& Gpu::Find(cudaStream_t handle) {
  if (handle == nullptr || handle == cudaStreamLegacy) return streams.front();
  for (Stream& stream : streams) {
    if (reinterpret_cast<cudaStream_t>(&stream) == handle && !stream.is_destroyed) return stream;
  }
  Fault("the stream was destroyed, or belongs to another host thread's GPU");
}

cudaError_t Gpu::Enqueue(Stream& stream, Work work) {
  if (stream.capture_status == cudaStreamCaptureStatusInvalidated) {
    return cudaErrorStreamCaptureInvalidated;
  }
  if (stream.is_capturing()) {
    stream.captured.push_back(std::move(work));
    return cudaSuccess;
  }

  // The null stream and the blocking ones wait for each other; the rest wait for nothing
  // (cuda_runtime_api.h, cudaStreamCreateWithFlags and cudaStreamIsCapturing).
  Stream& null_stream = streams.front();
  for (Stream& other : streams) {
    if (!stream.is_blocking || !other.is_blocking) continue;
    if ((&stream == &null_stream) == (&other == &null_stream)) continue;
    if (other.is_capturing()) {
      other.capture_status = cudaStreamCaptureStatusInvalidated;
      return cudaErrorStreamCaptureImplicit;
    }
    if (!other.queue.empty()) stream.queue.push_back(WaitFor(Mark::EndOf(other)));
  }
  stream.queue.push_back([this, epoch = virtual_memory.epoch(), work = std::move(work)] {
    virtual_memory.ShowAsOf(epoch);
    return work();
  });
  return cudaSuccess;
}

cudaError_t Gpu::EnqueueWait(Stream& stream, Mark mark) { return Enqueue(stream, WaitFor(mark)); }

bool Gpu::Poll(Mark mark) {
  if (mark.is_reached()) return true;
  device_memory.SetAccessible(true);
  const bool is_reached = Advance(mark);
  device_memory.SetAccessible(false);
  virtual_memory.ShowAsOf(0);
  if (!is_reached) std::this_thread::yield();  // Ranks may outnumber the cores.
  return is_reached;
}

void Gpu::Wait(Mark mark) {
  if (mark.is_reached()) return;
  device_memory.SetAccessible(true);
  int64_t num_done = -1;
  std::chrono::steady_clock::time_point deadline;
  while (!Advance(mark)) {
    const auto now = std::chrono::steady_clock::now();
    if (mark.stream->num_done != num_done) deadline = now + kLongestStall;
    num_done = mark.stream->num_done;
    if (now > deadline) Fault("the host waits for a stream that makes no progress");
    std::this_thread::yield();
  }
  device_memory.SetAccessible(false);
  virtual_memory.ShowAsOf(0);
}

// The newest stream first, which is the wrong order for work that counts on the null stream's.
void Gpu::WaitForAll() {
  for (auto stream = streams.rbegin(); stream != streams.rend(); ++stream) {
    Poll(Mark::EndOf(*stream));
  }
  for (Stream& stream : streams) Wait(Mark::EndOf(stream));
}

cudaError_t Gpu::ForbidCapture() {
  cudaError_t error = cudaSuccess;
  for (Stream& stream : streams) {
    if (!stream.is_capturing()) continue;
    stream.capture_status = cudaStreamCaptureStatusInvalidated;
    error = cudaErrorStreamCaptureUnsupported;
  }
  return error;
}

cudaError_t Enqueue(cudaStream_t stream, std::function<bool()> work) {
  return Call([&](Gpu& gpu) { return gpu.Enqueue(gpu.Find(stream), std::move(work)); });
}

bool IsCapturing(cudaStream_t stream) { return Gpu::OfThisThread().Find(stream).is_capturing(); }

bool IsDeviceMemory(const void* data, size_t bytes) {
  Gpu& gpu = Gpu::OfThisThread();
  const std::lock_guard lock(gpu.mutex);
  return gpu.HasDeviceMemory(data, bytes);
}

Charge TakeMemory(const char* kind, size_t bytes) {
  if (Gpu::current == nullptr) Call([](Gpu&) { return cudaSuccess; });
  return Gpu::current ? Gpu::current->card->Take(kind, static_cast<int64_t>(bytes)) : nullptr;
}

bool LoadCode(const char* kind, const std::string& name) {
  Charge& code = Gpu::OfThisThread().loaded_code[name];
  if (!code) code = TakeMemory(kind, kCodeBytes);
  return code != nullptr;
}

}  // namespace lockstep::emulator
