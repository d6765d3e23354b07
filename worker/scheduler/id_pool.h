#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include <glog/logging.h>

namespace lockstep {

// Hands out ids below a limit, always the lowest free one, so that the memory behind them stays
// packed at the front.
class IdPool {
 public:
  explicit IdPool(int limit) : limit_(limit) {}

  int limit() const { return limit_; }
  int num_used() const { return num_used_; }
  int num_free() const { return limit_ - (num_used_ - num_beyond_); }

  // Ids that were in use when the limit fell below them, and still are.
  int num_beyond() const { return num_beyond_; }

  void SetLimit(int limit) {
    const int sign = limit < limit_ ? 1 : -1;
    const int end = std::min(std::max(limit, limit_), kWordBits * static_cast<int>(used_.size()));
    for (int id = std::min(limit, limit_); id < end; ++id) num_beyond_ += IsUsed(id) ? sign : 0;
    limit_ = limit;
  }

  int Take() {
    CHECK_GT(num_free(), 0);
    const auto open = std::ranges::find_if(full_, [](uint64_t bits) { return ~bits != 0; });
    const int high = static_cast<int>(open - full_.begin());
    if (open == full_.end()) {
      full_.push_back(0);
      used_.resize(used_.size() + kWordBits);
    }
    const int word = high * kWordBits + std::countr_one(full_[high]);
    const int id = word * kWordBits + std::countr_one(used_[word]);
    used_[word] |= Bit(id);
    if (~used_[word] == 0) full_[high] |= Bit(word);
    ++num_used_;
    return id;
  }

  void Return(int id) {
    CHECK(IsUsed(id)) << id << " was returned twice";
    const int word = id / kWordBits;
    used_[word] &= ~Bit(id);
    full_[word / kWordBits] &= ~Bit(word);
    --num_used_;
    if (id >= limit_) --num_beyond_;
  }

 private:
  static constexpr int kWordBits = 64;

  static uint64_t Bit(int id) { return uint64_t{1} << (id % kWordBits); }
  bool IsUsed(int id) const { return (used_[id / kWordBits] & Bit(id)) != 0; }

  std::vector<uint64_t> used_;  // A bit for each id.
  std::vector<uint64_t> full_;  // A bit for each word of those.
  int limit_;
  int num_used_ = 0;
  int num_beyond_ = 0;
};

}  // namespace lockstep
