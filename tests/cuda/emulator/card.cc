#include "tests/cuda/emulator/card.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <sstream>
#include <string>

#include <absl/strings/str_cat.h>

namespace lockstep::emulator {
namespace {

int OpenRecord(const std::string& folder, int index) {
  const std::string path = absl::StrCat(folder, "/gpu", index);
  const int file = folder.empty() ? memfd_create("card", MFD_CLOEXEC)
                                  : open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || fcntl(file, F_SETFL, O_APPEND) != 0) Fault("cannot open " + path);
  return file;
}

}  // namespace

// Shuts out other threads and processes, and catches up with what they wrote.
class Card::Lock {
 public:
  explicit Lock(Card& card) : file_(card.file_), threads_(card.mutex_) {
    while (flock(file_, LOCK_EX) != 0) continue;
    std::string text(lseek(file_, 0, SEEK_END) - card.num_bytes_read_, '\0');
    card.num_bytes_read_ += pread(file_, text.data(), text.size(), card.num_bytes_read_);
    std::istringstream lines(text);
    int pid;
    std::string kind;
    for (int64_t bytes; lines >> pid >> kind >> bytes;) card.bytes_by_process_[pid] += bytes;
    std::erase_if(card.bytes_by_process_,
                  [](const auto& held) { return held.second == 0 || kill(held.first, 0) != 0; });
  }
  ~Lock() { flock(file_, LOCK_UN); }

 private:
  int file_;
  std::lock_guard<std::mutex> threads_;
};

Card::Card(const Machine& machine, int index)
    : index_(index),
      capacity_(static_cast<int64_t>(machine.free_bytes)),
      file_(OpenRecord(machine.cards_folder, index)) {}

Card::~Card() { close(file_); }

Charge Card::Take(const char* kind, int64_t bytes) {
  const Lock lock(*this);
  if (bytes > FreeBytes(lock)) return nullptr;
  Append(kind, bytes);
  return Charge(this, [card = shared_from_this(), kind, bytes](void*) {
    const Lock lock(*card);
    card->Append(kind, -bytes);
  });
}

int64_t Card::FreeBytes() { return FreeBytes(Lock(*this)); }

std::map<int, int64_t> Card::BytesByProcess() {
  const Lock lock(*this);
  return bytes_by_process_;
}

int64_t Card::FreeBytes(const Lock&) const {
  int64_t free = capacity_;
  for (const auto& [pid, bytes] : bytes_by_process_) free -= bytes;
  return std::max<int64_t>(free, 0);
}

void Card::Append(const char* kind, int64_t bytes) const {
  const std::string line = absl::StrCat(getpid(), " ", kind, " ", bytes, "\n");
  if (write(file_, line.data(), line.size()) != std::ssize(line)) Fault("cannot keep the record");
}

}  // namespace lockstep::emulator
