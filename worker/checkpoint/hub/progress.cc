#include "worker/checkpoint/hub/progress.h"

#include <unistd.h>

#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "worker/base/console.h"
#include "worker/base/sizes.h"

namespace lockstep::hub {
namespace {

constexpr absl::Duration kBarInterval = absl::Milliseconds(100);
constexpr absl::Duration kLineInterval = absl::Seconds(5);

}  // namespace

Progress::Progress(std::string title, int num_files, int64_t total_bytes, bool visible)
    : title_(std::move(title)),
      total_bytes_(total_bytes),
      visible_(visible),
      terminal_(isatty(STDERR_FILENO) != 0),
      file_bytes_(num_files) {}

Progress::~Progress() {
  const absl::MutexLock lock(&mutex_);
  if (!visible_ || received_bytes_ == 0) return;
  if (terminal_ || done_bytes_ == total_bytes_) Show(absl::Now());
  if (terminal_) PrintNotice("");
}

void Progress::Update(int index, int64_t bytes, int64_t received_bytes) {
  const absl::MutexLock lock(&mutex_);
  done_bytes_ += bytes - std::exchange(file_bytes_[index], bytes);
  if (!visible_ || received_bytes == 0) return;
  const absl::Time now = absl::Now();
  if (received_bytes_ == 0) {
    started_at_ = shown_at_ = now;
    PrintNotice(absl::StrCat("Downloading ", title_, " (", FormatBytes(total_bytes_), ")"));
  }
  received_bytes_ += received_bytes;
  const bool due = terminal_ ? now - shown_at_ >= kBarInterval
                             : now - shown_at_ >= kLineInterval && percent() < 100 &&
                                   percent() / 10 > shown_percent_ / 10;
  if (due) Show(now);
}

void Progress::NoteWaiting() {
  const absl::MutexLock lock(&mutex_);
  if (std::exchange(noted_waiting_, true)) return;
  if (terminal_) EraseBar();
  PrintNotice(absl::StrCat("Waiting for another process that is downloading ", title_));
}

int Progress::percent() const {
  return static_cast<int>(100 * static_cast<double>(done_bytes_) /
                          static_cast<double>(total_bytes_));
}

std::string Progress::Figures(absl::Time now) const {
  std::string figures = absl::StrFormat("%d%%, %s of %s", percent(), FormatBytes(done_bytes_),
                                        FormatBytes(total_bytes_));
  const double seconds = absl::ToDoubleSeconds(now - started_at_);
  if (seconds < 0.5) return figures;  // Too soon for a rate.
  const double rate = static_cast<double>(received_bytes_) / seconds;
  absl::StrAppend(&figures, ", ", FormatBytes(static_cast<int64_t>(rate)), "/s");
  if (done_bytes_ < total_bytes_) {
    const absl::Duration left =
        absl::Seconds(static_cast<double>(total_bytes_ - done_bytes_) / rate);
    absl::StrAppend(&figures, ", ", absl::FormatDuration(absl::Ceil(left, absl::Seconds(1))),
                    " left");
  }
  return figures;
}

void Progress::Show(absl::Time now) {
  shown_at_ = now;
  shown_percent_ = percent();
  if (terminal_) {
    DrawBar(percent(), Figures(now));
  } else {
    PrintNotice(absl::StrCat(title_, ": ", Figures(now)));
  }
}

}  // namespace lockstep::hub
