#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/value.h"

namespace lockstep::jinja {

// The `loop` variable of a `for`.
//
// As in Jinja, the loop's `if` sees an item only when the loop reaches it, or when `loop.last` or
// the like looks ahead. A body that changes a namespace can tell.
class Loop : public Object {
 public:
  // `accepts` is null if the loop has no `if`.
  Loop(const Value& iterable, std::function<bool(const Value&)> accepts)
      : candidates_(Iterate(iterable)), accepts_(std::move(accepts)) {}

  // Moves to the next item; nothing at the end.
  std::optional<Value> Advance();

  Value Attribute(const Value& name) override;
  Value Call(const Arguments& arguments) override;

 private:
  // Item `index` of those that pass the `if`.
  std::optional<Value> ItemAt(size_t index);
  size_t CountItems();

  const Value candidates_;
  const std::function<bool(const Value&)> accepts_;
  size_t num_tested_ = 0;
  std::vector<size_t> accepted_;  // Indices into `candidates_`.
  Reservation accepted_memory_;
  size_t num_started_ = 0;
};

}  // namespace lockstep::jinja
