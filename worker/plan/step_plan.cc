#include "worker/plan/step_plan.h"

#include <algorithm>

#include <glog/logging.h>

namespace lockstep {
namespace {

// The wire format: the number, then each array's length and bytes. All ranks run the same build.
void ForEachArray(auto& plan, auto visit) {
  visit(plan.copies);
  visit(plan.restored);
  visit(plan.restored_tokens);
  visit(plan.chunks);
  visit(plan.tokens);
  visit(plan.pages);
  visit(plan.readouts);
  visit(plan.biases);
}

}  // namespace

void StepPlan::Clear() {
  ForEachArray(*this, [](auto& array) { array.clear(); });
}

void StepPlan::Serialize(std::vector<std::byte>& out) const {
  out.clear();
  const auto write = [&](auto values) {
    const auto bytes = std::as_bytes(values);
    out.resize(out.size() + bytes.size());
    std::ranges::copy_backward(bytes, out.end());
  };
  write(std::span(&number, 1));
  ForEachArray(*this, [&](const auto& array) {
    const size_t length = array.size();
    write(std::span(&length, 1));
    write(std::span(array));
  });
}

void StepPlan::Deserialize(std::span<const std::byte> bytes) {
  const auto read = [&](auto values) {
    CHECK_LE(values.size_bytes(), bytes.size()) << "a step plan was cut short";
    std::copy_n(bytes.begin(), values.size_bytes(), std::as_writable_bytes(values).begin());
    bytes = bytes.subspan(values.size_bytes());
  };
  read(std::span(&number, 1));
  ForEachArray(*this, [&](auto& array) {
    size_t length = 0;
    read(std::span(&length, 1));
    array.resize(length);
    read(std::span(array));
  });
}

}  // namespace lockstep
