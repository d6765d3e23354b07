#pragma once

#include <cstdint>

namespace lockstep {

// Each maps 0 to 0, so padding stays padding.
enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh, kSilu };

}  // namespace lockstep
