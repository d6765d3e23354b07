#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/base/thread_annotations.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

namespace lockstep::hub {

// Shows a download of several files on stderr: as a bar on a terminal, otherwise as a line at the
// start, one at the end and at most nine between. It shows nothing until this process receives a
// byte. Any thread may call it.
class Progress {
 public:
  Progress(std::string title, int num_files, int64_t total_bytes, bool visible);
  ~Progress();

  // File `index` now has `bytes` on disk, of which `received_bytes` have just arrived.
  void Update(int index, int64_t bytes, int64_t received_bytes = 0);

  // Says, once, why nothing moves.
  void NoteWaiting();

 private:
  std::string Figures(absl::Time now) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Show(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int percent() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string title_;
  const int64_t total_bytes_;
  const bool visible_;
  const bool terminal_;

  absl::Mutex mutex_;
  std::vector<int64_t> file_bytes_ ABSL_GUARDED_BY(mutex_);
  int64_t done_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t received_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time started_at_ ABSL_GUARDED_BY(mutex_);
  absl::Time shown_at_ ABSL_GUARDED_BY(mutex_);
  int shown_percent_ ABSL_GUARDED_BY(mutex_) = 0;
  bool noted_waiting_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lockstep::hub
