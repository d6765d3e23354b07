#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include <absl/status/statusor.h>

namespace lockstep {

// One mapping of zeroed memory, handed out front to back. It becomes resident as it is touched.
class Arena {
 public:
  // Private memory, on huge pages where the system allows them.
  static absl::StatusOr<Arena> Reserve(int64_t bytes);

  // The start of a file, shared with everyone else who maps it.
  static absl::StatusOr<Arena> Share(int fd, int64_t bytes);

  // What taking `bytes` uses up: every piece starts on a cache line.
  static constexpr int64_t Footprint(int64_t bytes) { return (bytes + 63) / 64 * 64; }

  // Taking more than was reserved is a bug in the plan, and stops the process.
  template <typename T>
  std::span<T> Take(int64_t count) {
    return {reinterpret_cast<T*>(TakeBytes(count * sizeof(T))), static_cast<size_t>(count)};
  }

  int64_t bytes_left() const { return memory_.get_deleter().bytes - bytes_taken_; }

 private:
  struct Unmap {
    int64_t bytes;
    void operator()(std::byte* memory) const;
  };

  static absl::StatusOr<Arena> Map(int flags, int fd, int64_t bytes);
  Arena(std::byte* memory, int64_t bytes) : memory_(memory, Unmap{bytes}) {}
  std::byte* TakeBytes(int64_t bytes);

  std::unique_ptr<std::byte, Unmap> memory_;
  int64_t bytes_taken_ = 0;
};

}  // namespace lockstep
