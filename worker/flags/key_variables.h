// The variables that hold API keys, one on each line. The first that is set counts.
#pragma once

namespace lockstep {

inline constexpr char kKeysVariable[] = "LOCKSTEP_API_KEY";
inline constexpr char kVllmKeysVariable[] = "VLLM_API_KEY";
// Only a server reads this one: on a client it may well be another service's secret.
inline constexpr char kTgiKeysVariable[] = "API_KEY";

}  // namespace lockstep
