#pragma once

#include <cstddef>
#include <string>
#include <utility>

#include <absl/strings/string_view.h>

#include "worker/text/jinja/limits.h"

namespace lockstep::jinja {

// While it lives, the work and the values of its thread count against `limits`, and going over
// throws. It must outlive those values. Without one, as when parsing, nothing is counted.
class Budget {
 public:
  explicit Budget(Limits limits);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

 private:
  friend class Reservation;
  friend void Spend(size_t steps);
  friend void CheckTextSize(size_t bytes);

  const Limits limits_;
  size_t steps_ = 0;
  MemoryGauge memory_{limits_.check_memory};
};

void Spend(size_t steps);
inline void SpendOnBytes(size_t bytes) { Spend(1 + bytes / 64); }
void CheckTextSize(size_t bytes);

// Memory that counts against the budget until this object goes.
class Reservation {
 public:
  Reservation();
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation();

  // Also spends the steps that fill it.
  void Grow(size_t bytes);

 private:
  Budget* const budget_;
  size_t bytes_ = 0;
};

// A string that grows within the budget.
class TextBuilder {
 public:
  TextBuilder& operator<<(absl::string_view piece);
  std::string Take() { return std::move(text_); }

 private:
  std::string text_;
  Reservation memory_;
};

// One level of recursion, counted in `depth`.
class Descent {
 public:
  Descent(int& depth, int max_depth);
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;
  ~Descent() { --depth_; }

 private:
  int& depth_;
};

}  // namespace lockstep::jinja
