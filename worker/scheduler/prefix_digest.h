#pragma once

#include <span>
#include <vector>

#include <absl/numeric/int128.h>

#include "kernels/types.h"

namespace lockstep {

// Names a block by its tokens and all those before it. It is half of a SHA-256, so that no client
// can craft a prompt that passes for another's.
using PrefixDigest = absl::uint128;

// Appends the digests of the whole blocks of `tokens` that `digests` does not have yet.
void ExtendDigests(std::span<const TokenId> tokens, std::vector<PrefixDigest>& digests);

}  // namespace lockstep
