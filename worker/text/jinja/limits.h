// Templates come from the hub and their variables from clients, so both are held to limits.
#pragma once

#include <cstddef>

#include "worker/base/memory_check.h"

namespace lockstep::jinja {

inline constexpr size_t kMaxSourceBytes = 1 << 20;

// These keep the C++ stack of an optimized build under 1 MiB.
inline constexpr int kMaxSyntaxDepth = 200;       // Blocks, brackets and chained operators.
inline constexpr int kMaxValueDepth = 128;        // Lists and dicts inside each other.
inline constexpr int kMaxEvaluationDepth = 1000;  // Blocks and expressions, across macro calls.
inline constexpr size_t kMaxArguments = 128;      // map('map', 'map', ...) recurses on each.

inline constexpr size_t kMaxRangeSize = 100'000;  // As in Jinja's sandbox.

// What one rendering may use.
struct Limits {
  // A step evaluates a node, visits an item or character, or copies or searches 64 bytes.
  size_t max_steps = 50'000'000;
  size_t max_text_bytes = 64 << 20;     // The output, and any one string.
  size_t max_memory_bytes = 256 << 20;  // All values alive at once.
  MemoryCheck check_memory;             // Of those values.
};

}  // namespace lockstep::jinja
