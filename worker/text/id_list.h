#pragma once

#include <algorithm>
#include <cstddef>
#include <memory_resource>
#include <span>
#include <vector>

#include "kernels/types.h"

namespace lockstep {

inline constexpr TokenId kNoToken = -1;

// A growing list of ids. Unlike a vector it may be written past its end, so that a word's few ids
// are appended by one store of fixed width, with no branch on their number.
class IdList {
 public:
  explicit IdList(std::pmr::memory_resource* memory) : room_(memory) {}

  // Where `count` more ids can be written. Extend then takes in some of them.
  TokenId* Spare(size_t count) {
    if (size_ + count > room_.size()) [[unlikely]] {
      room_.resize(std::max(size_ + count, 2 * room_.size()));
    }
    return room_.data() + size_;
  }
  void Extend(size_t count) { size_ += count; }

  void Append(TokenId id) {
    *Spare(1) = id;
    Extend(1);
  }
  void Append(std::span<const TokenId> ids) {
    std::ranges::copy(ids, Spare(ids.size()));
    Extend(ids.size());
  }
  void Truncate(size_t size) { size_ = size; }

  size_t size() const { return size_; }
  std::span<const TokenId> From(size_t begin) const {
    return {room_.data() + begin, size_ - begin};
  }
  std::pmr::memory_resource* memory() const { return room_.get_allocator().resource(); }

 private:
  std::pmr::vector<TokenId> room_;
  size_t size_ = 0;
};

}  // namespace lockstep
