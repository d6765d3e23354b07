#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "tests/cuda/emulator/emulator.h"
#include "tests/cuda/emulator/machine.h"

namespace lockstep::emulator {

// Who holds a GPU's memory. Its state is the record that emulator.h describes, so processes that
// open the same file share the card. Any thread may call it.
class Card : public std::enable_shared_from_this<Card> {
 public:
  // `index` is its place among all the host's.
  Card(const Machine& machine, int index);
  ~Card();

  int index() const { return index_; }

  // Null if less is free.
  Charge Take(const char* kind, int64_t bytes);

  int64_t FreeBytes();
  std::map<int, int64_t> BytesByProcess();

 private:
  class Lock;

  int64_t FreeBytes(const Lock&) const;
  void Append(const char* kind, int64_t bytes) const;

  const int index_;
  const int64_t capacity_;
  const int file_;

  std::mutex mutex_;
  int64_t num_bytes_read_ = 0;
  std::map<int, int64_t> bytes_by_process_;
};

}  // namespace lockstep::emulator
