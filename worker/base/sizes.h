#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/strings/string_view.h>

namespace lockstep {

// "1.5 GiB"
std::string FormatBytes(int64_t bytes);

// A number with an optional unit. kB, MB, GB and TB are powers of 1000, and KiB to TiB powers of
// 1024. A lone letter means what it does in vLLM: 1k is 1000 and 1K is 1024.
std::optional<int64_t> ParseSize(absl::string_view text);

}  // namespace lockstep
