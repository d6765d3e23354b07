// Random numbers for sampling. There is no state: a draw is a hash of the request's seed, the
// position being sampled and a token's id, so batching and preemption cannot change it.
#pragma once

#include <cstdint>

namespace lockstep {

// Element `index` of the SplitMix64 sequence that starts at `key`.
constexpr uint64_t SplitMix(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

constexpr uint64_t DrawKey(uint64_t seed, int position) {
  return SplitMix(SplitMix(seed, 0), position);
}

// Strictly between 0 and 1.
constexpr double UniformDraw(uint64_t key, int token) {
  return static_cast<double>(static_cast<int64_t>(SplitMix(key, token) >> 11 | 1)) * 0x1p-53;
}

}  // namespace lockstep
