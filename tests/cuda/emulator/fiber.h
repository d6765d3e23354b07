#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <cstddef>
#include <optional>

#include "tests/cuda/emulator/memory.h"
#include "tests/cuda/emulator/sanitizer.h"

namespace lockstep::emulator {

// A stack and a place to resume on it. Boost's own fiber class cannot tell ASan of a switch.
class Fiber {
 public:
  // Stands for the host thread's stack.
  Fiber() = default;

  // `main` must never return. Fibers with different numbers start on different cache lines.
  Fiber(void (*main)(), int number) : main_(main), pages_(std::in_place, kStackBytes) {
    pages_->SetAccessible(true);
    stack_ = pages_->span().data;
    stack_bytes_ = kStackBytes;
    const size_t used_bytes = kStackBytes - number % 61 * 1088;
    context_ =
        boost::context::detail::make_fcontext(pages_->span().data + used_bytes, used_bytes, Start);
  }

  ~Fiber() {
    if (pages_) AllowAccess(pages_->span().data, pages_->span().end());
  }

  // Called on the running fiber. Returns when another switches back to it.
  void SwitchTo(Fiber& next) {
    void* asan_state = nullptr;
    next_ = &next;
    if (HasAsan()) __sanitizer_start_switch_fiber(&asan_state, next.stack_, next.stack_bytes_);
    FinishSwitch(boost::context::detail::jump_fcontext(next.context_, this), asan_state);
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10;

  static Fiber& FinishSwitch(boost::context::detail::transfer_t transfer, void* asan_state) {
    Fiber& last = *static_cast<Fiber*>(transfer.data);
    last.context_ = transfer.fctx;
    if (HasAsan()) __sanitizer_finish_switch_fiber(asan_state, &last.stack_, &last.stack_bytes_);
    return *last.next_;
  }

  static void Start(boost::context::detail::transfer_t transfer) {
    FinishSwitch(transfer, nullptr).main_();
  }

  boost::context::detail::fcontext_t context_ = nullptr;
  Fiber* next_ = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void (*main_)() = nullptr;
  std::optional<Pages> pages_;
};

}  // namespace lockstep::emulator
