// The GPUs that `lockstep plan` knows by name.
#pragma once

#include <cstdint>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace lockstep {

struct GpuCard {
  absl::string_view name;
  int64_t memory_mib;        // As CUDA reports it, which is less than the name says.
  int gigabytes_per_second;  // The datasheet's memory bandwidth.
};

// Takes the driver's names too, and ignores case, spaces and dashes. Fails with kUnimplemented for
// a card that is too old, and with kNotFound and the list of cards for any other.
absl::StatusOr<GpuCard> FindGpuCard(absl::string_view name);

}  // namespace lockstep
