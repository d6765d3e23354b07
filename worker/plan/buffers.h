#pragma once

#include <array>
#include <cstdint>

#include "kernels/packed_matrix.h"
#include "worker/checkpoint/model_config.h"
#include "worker/plan/shard.h"

namespace lockstep {

// The activations that pass between the back end's operations; each has a row for each token.
enum class Buffer : uint8_t {
  kResidual,
  kNormed,    // The residual, normalized for the next block.
  kQkv,       // This rank's queries, keys and values; each of the three is padded.
  kAttended,  // This rank's heads.
  kFfn,       // This rank's part of the MLP's inner layer.
  kEmbedded,  // Before the projection to the residual's width, and after the one back; or empty.
};

template <typename T>
struct PerBuffer : std::array<T, 6> {
  T& operator[](Buffer buffer) { return this->at(static_cast<int>(buffer)); }
  const T& operator[](Buffer buffer) const { return this->at(static_cast<int>(buffer)); }
};

inline constexpr PerBuffer<Buffer> kBuffers = {{Buffer::kResidual, Buffer::kNormed, Buffer::kQkv,
                                                Buffer::kAttended, Buffer::kFfn,
                                                Buffer::kEmbedded}};

// In elements, padding included.
inline PerBuffer<int> BufferWidths(const ModelConfig& config, const Shard& shard) {
  const auto width = [&](Axis axis) { return Padded(shard.Slice(config, axis).size()); };
  const int hidden = width(Axis::kHidden);
  const int queries = width(Axis::kQueries);
  const int embedded = config.Find(Role::kProjectIn) ? width(Axis::kEmbedded) : 0;
  return {{hidden, hidden, queries + 2 * width(Axis::kKeys), queries, width(Axis::kFfn), embedded}};
}

}  // namespace lockstep
