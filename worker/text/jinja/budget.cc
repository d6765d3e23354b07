#include "worker/text/jinja/budget.h"

#include "worker/text/jinja/error.h"

namespace lockstep::jinja {
namespace {

thread_local Budget* current_budget = nullptr;

}  // namespace

Budget::Budget(Limits limits) : limits_(std::move(limits)) { current_budget = this; }

Budget::~Budget() { current_budget = nullptr; }

void Spend(size_t steps) {
  Budget* const budget = current_budget;
  if (budget != nullptr && (budget->steps_ += steps) > budget->limits_.max_steps) {
    Fail("rendering takes more than the limit of ", budget->limits_.max_steps, " steps");
  }
}

void CheckTextSize(size_t bytes) {
  if (current_budget != nullptr && bytes > current_budget->limits_.max_text_bytes) {
    Fail("the text is longer than the limit of ", current_budget->limits_.max_text_bytes, " bytes");
  }
}

Reservation::Reservation() : budget_(current_budget) {}

Reservation::~Reservation() {
  if (budget_ != nullptr) budget_->memory_.Shrink(bytes_);
}

void Reservation::Grow(size_t bytes) {
  if (budget_ == nullptr) return;
  if (bytes > budget_->limits_.max_memory_bytes - budget_->memory_.bytes()) {
    Fail("rendering needs more than the limit of ", budget_->limits_.max_memory_bytes,
         " bytes of memory");
  }
  budget_->memory_.Grow(bytes);
  bytes_ += bytes;
  SpendOnBytes(bytes);
}

TextBuilder& TextBuilder::operator<<(absl::string_view piece) {
  CheckTextSize(text_.size() + piece.size());
  memory_.Grow(piece.size());
  text_.append(piece.data(), piece.size());
  return *this;
}

Descent::Descent(int& depth, int max_depth) : depth_(depth) {
  if (depth_ >= max_depth) Fail("nested deeper than the limit of ", max_depth, " levels");
  ++depth_;
}

}  // namespace lockstep::jinja
