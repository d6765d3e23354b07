#include "worker/text/jinja/loop.h"

#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/error.h"

namespace lockstep::jinja {

std::optional<Value> Loop::Advance() { return ItemAt(num_started_++); }

Value Loop::Attribute(const Value& name) {
  const absl::string_view key = name.text();
  const size_t index = num_started_ - 1;
  if (key == "index0") return Int(index);
  if (key == "index") return Int(index + 1);
  if (key == "first") return Bool(index == 0);
  if (key == "last") return Bool(!ItemAt(index + 1));
  if (key == "previtem" && index > 0) return *ItemAt(index - 1);
  if (key == "nextitem") return ItemAt(index + 1).value_or(Undefined(name));
  if (key == "length") return Int(CountItems());
  if (key == "revindex") return Int(CountItems() - index);
  if (key == "revindex0") return Int(CountItems() - index - 1);
  if (key == "depth") return Int(1);
  if (key == "depth0") return Int(0);
  if (key == "cycle") {
    return Function([index](const Arguments& arguments) {
      if (arguments.positional.empty()) Fail("loop.cycle needs items");
      return arguments.positional[index % arguments.positional.size()];
    });
  }
  return Undefined(name);
}

Value Loop::Call(const Arguments&) { Fail("recursive loops are not supported"); }

std::optional<Value> Loop::ItemAt(size_t index) {
  Spend(1);
  const Values& candidates = candidates_.items();
  if (!accepts_) return index < candidates.size() ? std::optional(candidates[index]) : std::nullopt;
  for (; accepted_.size() <= index && num_tested_ < candidates.size(); ++num_tested_) {
    if (!accepts_(candidates[num_tested_])) continue;
    accepted_memory_.Grow(sizeof(size_t));
    accepted_.push_back(num_tested_);
  }
  if (index >= accepted_.size()) return std::nullopt;
  return candidates[accepted_[index]];
}

size_t Loop::CountItems() {
  ItemAt(SIZE_MAX);
  return accepts_ ? accepted_.size() : Length(candidates_);
}

}  // namespace lockstep::jinja
