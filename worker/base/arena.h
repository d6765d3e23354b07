#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include <absl/status/statusor.h>

namespace lockstep {

class ThreadPool;

// Owns a range of addresses.
class Mapping {
 public:
  // The arguments are mmap's. Zero bytes map nothing.
  static absl::StatusOr<Mapping> Create(int64_t bytes, int protection, int flags, int fd = -1);

  std::byte* data() const { return memory_.get(); }
  int64_t size() const { return memory_.get_deleter().bytes; }

 private:
  struct Unmap {
    int64_t bytes;
    void operator()(std::byte* memory) const;
  };

  Mapping(std::byte* memory, int64_t bytes) : memory_(memory, Unmap{bytes}) {}

  std::unique_ptr<std::byte, Unmap> memory_;
};

// Puts memory behind fresh pages that nothing uses yet. Writing to each works on every kernel.
void MakeResident(std::byte* pages, int64_t bytes, ThreadPool& pool);

// One mapping of zeroed, resident memory, handed out front to back.
class Arena {
 public:
  // Private memory, on huge pages where the system allows them.
  static absl::StatusOr<Arena> Allocate(int64_t bytes, ThreadPool& pool);

  // The start of a file, shared with everyone else who maps it.
  static absl::StatusOr<Arena> Share(int fd, int64_t bytes);

  // What taking `bytes` uses up: every piece starts on a cache line.
  static constexpr int64_t Footprint(int64_t bytes) { return (bytes + 63) / 64 * 64; }

  // Taking more than was allocated is a bug in the plan, and stops the process.
  template <typename T>
  std::span<T> Take(int64_t count) {
    return {reinterpret_cast<T*>(TakeBytes(count * sizeof(T))), static_cast<size_t>(count)};
  }

  int64_t bytes_taken() const { return bytes_taken_; }
  int64_t bytes_left() const { return memory_.size() - bytes_taken_; }

 private:
  explicit Arena(Mapping memory) : memory_(std::move(memory)) {}
  std::byte* TakeBytes(int64_t bytes);

  Mapping memory_;
  int64_t bytes_taken_ = 0;
};

}  // namespace lockstep
