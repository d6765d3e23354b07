#include "worker/base/huge_pages.h"

#include <sys/mman.h>

#include <cstddef>

namespace lockstep {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;

class HugePages final : public std::pmr::memory_resource {
  static size_t AlignmentFor(size_t bytes, size_t least) {
    return bytes < kHugePageBytes ? least : kHugePageBytes;
  }

  void* do_allocate(size_t bytes, size_t alignment) override {
    void* data = std::pmr::new_delete_resource()->allocate(bytes, AlignmentFor(bytes, alignment));
    madvise(data, bytes - bytes % kHugePageBytes, MADV_HUGEPAGE);
    return data;
  }

  void do_deallocate(void* data, size_t bytes, size_t alignment) override {
    std::pmr::new_delete_resource()->deallocate(data, bytes, AlignmentFor(bytes, alignment));
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

}  // namespace

std::pmr::memory_resource* HugePageMemory() {
  static HugePages& memory = *new HugePages;
  return &memory;
}

}  // namespace lockstep
