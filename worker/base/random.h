#pragma once

#include <cstddef>
#include <string>

namespace lockstep {

// Twice `num_bytes` hex digits, fit for a secret. At most 256 bytes.
std::string RandomHex(size_t num_bytes);

}  // namespace lockstep
