#include "tests/cuda/emulator/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string>

#include "kernels/types.h"
#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/emulator/sanitizer.h"

namespace lockstep::emulator {
namespace {

constexpr size_t kGuardBytes = 256 << 10;
constexpr size_t kPoisonFileBytes = 16 << 20;

// All that cudaMalloc promises (the Programming Guide, "Device Memory Accesses").
constexpr size_t kAllocationAlignment = 256;

void Require(bool succeeded, const char* call) {
  if (!succeeded) Fault(std::string(call) + " failed: " + std::strerror(errno));
}

std::byte* Map(void* address, size_t bytes, int protection, int flags, int file) {
  void* data = mmap(address, bytes, protection, flags | MAP_NORESERVE, file, 0);
  Require(data != MAP_FAILED, "mmap");
  return static_cast<std::byte*>(data);
}

// Buffers are copy-on-write views of this one file.
int PoisonFile() {
  static const int file = [] {
    const int created = memfd_create("poison", MFD_CLOEXEC);
    Require(created >= 0 && ftruncate(created, kPoisonFileBytes) == 0, "memfd_create");
    std::byte* data = Map(nullptr, kPoisonFileBytes, PROT_WRITE, MAP_SHARED, created);
    std::memset(data, kPoison, kPoisonFileBytes);
    munmap(data, kPoisonFileBytes);
    return created;
  }();
  return file;
}

}  // namespace

void SetAccessible(Span pages, bool accessible) {
  const int protection = accessible ? PROT_READ | PROT_WRITE : PROT_NONE;
  Require(mprotect(pages.data, pages.size, protection) == 0, "mprotect");
}

void Poison(Span pages) {
  for (size_t offset = 0; offset < pages.size; offset += kPoisonFileBytes) {
    Map(pages.data + offset, std::min(kPoisonFileBytes, pages.size - offset), PROT_NONE,
        MAP_PRIVATE | MAP_FIXED, PoisonFile());
  }
}

Pages::Pages(size_t min_bytes) {
  const auto bytes = RoundUp<size_t>(min_bytes, getpagesize());
  std::byte* all =
      Map(nullptr, bytes + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  span_ = {all + kGuardBytes, bytes};
}

Pages::~Pages() { munmap(span_.data - kGuardBytes, span_.size + 2 * kGuardBytes); }

Buffer::Buffer(size_t bytes, size_t alignment) : pages_(bytes), alignment_(alignment) {
  span_ = pages_.span();
  Poison(span_);
  Resize(bytes);
}

Buffer::~Buffer() {
  AllowAccess(pages_.span().data, span_.data);
  AllowAccess(span_.end(), pages_.span().end());
}

void Buffer::Resize(size_t bytes) {
  const Span& all = pages_.span();
  AllowAccess(all.data, span_.data);
  AllowAccess(span_.end(), all.end());
  span_ = {all.end() - RoundUp(bytes, alignment_), bytes};
  ForbidAccess(all.data, span_.data);
  ForbidAccess(span_.end(), all.end());
}

Buffer& Heap::Allocate(size_t bytes) {
  auto buffer = std::make_unique<Buffer>(bytes, kAllocationAlignment);
  const void* data = buffer->span().data;
  return *buffers_.emplace(data, std::move(buffer)).first->second;
}

bool Heap::Free(const void* data) {
  const auto found = buffers_.find(data);
  if (found == buffers_.end()) return false;
  last_found_ = {};
  buffers_.erase(found);
  return true;
}

bool Heap::Contains(const void* data, size_t bytes) const {
  if (data == nullptr) return false;
  if (last_found_.Contains(data, bytes)) return true;
  const auto after = buffers_.upper_bound(data);
  if (after == buffers_.begin()) return false;
  last_found_ = std::prev(after)->second->span();
  return last_found_.Contains(data, bytes);
}

void Heap::SetAccessible(bool accessible) const {
  for (const auto& [data, buffer] : buffers_) buffer->SetAccessible(accessible);
}

}  // namespace lockstep::emulator
