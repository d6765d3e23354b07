#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

namespace lockstep::emulator {

// Memory full of it is NaN in every float format, and -1 as an index.
inline constexpr int kPoison = 0xff;

struct Span {
  std::byte* data = nullptr;
  size_t size = 0;

  std::byte* end() const { return data + size; }
  bool Contains(const void* begin, size_t bytes) const {
    const size_t offset = reinterpret_cast<uintptr_t>(begin) - reinterpret_cast<uintptr_t>(data);
    return offset <= size && bytes <= size - offset;
  }
};

// Both take whole pages.
void SetAccessible(Span pages, bool accessible);
// Makes them inaccessible and full of poison. Those that are never written cost nothing.
void Poison(Span pages);

// Inaccessible pages, with more on either side that stay so.
class Pages {
 public:
  explicit Pages(size_t min_bytes);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  const Span& span() const { return span_; }
  void SetAccessible(bool accessible) const { emulator::SetAccessible(span_, accessible); }

 private:
  Span span_;
};

// Poisoned memory at the very end of its pages. ASan sees any access outside it. Without ASan, an
// overrun crashes unless it stays within the alignment; then a read gives poison.
class Buffer {
 public:
  // Inaccessible at first. Pages that are never written cost nothing.
  Buffer(size_t bytes, size_t alignment);
  ~Buffer();

  const Span& span() const { return span_; }
  void SetAccessible(bool accessible) const { pages_.SetAccessible(accessible); }

  // To at most the first size. The contents are left as they are.
  void Resize(size_t bytes);

 private:
  Pages pages_;
  size_t alignment_;
  Span span_;
};

// The live allocations of one kind.
class Heap {
 public:
  Buffer& Allocate(size_t bytes);
  bool Free(const void* data);

  // Whether all of it lies within one allocation.
  bool Contains(const void* data, size_t bytes) const;
  void SetAccessible(bool accessible) const;

 private:
  std::map<const void*, std::unique_ptr<Buffer>> buffers_;
  mutable Span last_found_;
};

}  // namespace lockstep::emulator
