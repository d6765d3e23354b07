#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/base/status.h"

namespace lockstep {

// The ranks of one job. Every rank must make the same calls in the same order, from one thread.
// No call holds a core for long while it waits.
class World {
 public:
  virtual ~World() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Replaces `message` with rank 0's.
  virtual void Broadcast(std::vector<std::byte>& message) = 0;

  // `all` receives every rank's `own`, in the order of ranks. All are of one size.
  virtual void AllGather(std::span<const std::byte> own, std::byte* all) = 0;

  template <typename T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> AllGatherValue(const T& own) {
    std::vector<T> all(size());
    AllGather(std::as_bytes(std::span(&own, 1)), reinterpret_cast<std::byte*>(all.data()));
    return all;
  }

  std::vector<std::string> AllGatherText(absl::string_view own);

  // The first failure of any rank, on every rank, so that they go on together or stop together.
  absl::Status Agree(const absl::Status& own);

  template <typename T>
  absl::StatusOr<T> Agree(absl::StatusOr<T> own) {
    RETURN_IF_ERROR(Agree(own.status()));
    return own;
  }
};

// A world of one.
std::unique_ptr<World> SoloWorld();

}  // namespace lockstep
