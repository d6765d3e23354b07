#pragma once

namespace lockstep {

const char* Release();  // Such as "0.1.0".

// Twelve digits, with "-dirty" if the tree had changes; or "unknown".
const char* Commit();

}  // namespace lockstep
