#pragma once

#include <cstdint>

namespace lockstep {

using TokenId = int32_t;

// The half-open interval [begin, end).
struct Range {
  int begin = 0;
  int end = 0;

  int size() const { return end - begin; }
  bool contains(int index) const { return begin <= index && index < end; }
  bool operator==(const Range&) const = default;
};

// Part `index` of [0, count) cut into `num_parts`, the longer parts first.
inline Range EvenPart(int count, int num_parts, int index) {
  const auto boundary = [&](int i) {
    return i * (count / num_parts) + (i < count % num_parts ? i : count % num_parts);
  };
  return {boundary(index), boundary(index + 1)};
}

}  // namespace lockstep
