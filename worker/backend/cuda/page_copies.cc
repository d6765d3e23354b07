#include "worker/backend/cuda/page_copies.h"

#include <cstdlib>

#include "worker/backend/cuda/runtime.h"
#include "worker/base/status.h"

namespace lockstep::cuda {
namespace {

using enum PageCopy::Route;

// How many of the first copies one call can make. Its two sides must not overlap.
int RunLength(std::span<const PageCopy> copies) {
  const auto [route, from, to] = copies.front();
  int length = 1;
  for (const PageCopy& next : copies.subspan(1)) {
    const bool follows =
        next.route == route && next.from == from + length && next.to == to + length;
    if (!follows || (route == kWithinCache && std::abs(to - from) <= length)) break;
    ++length;
  }
  return length;
}

}  // namespace

absl::Status CopyPages(std::span<const PageCopy> copies, const PageAreas& areas,
                       cudaStream_t stream) {
  while (!copies.empty()) {
    const auto [route, from, to] = copies.front();
    const int length = RunLength(copies);
    std::byte* source = (route == kFromSwap ? areas.swap : areas.cache) + from * areas.page_bytes;
    std::byte* target = (route == kToSwap ? areas.swap : areas.cache) + to * areas.page_bytes;
    RETURN_IF_ERROR(ToStatus(
        cudaMemcpyAsync(target, source, length * areas.page_bytes, cudaMemcpyDefault, stream),
        "copy KV pages"));
    copies = copies.subspan(length);
  }
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
