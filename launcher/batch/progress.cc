#include "launcher/batch/progress.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <glog/logging.h>

#include "worker/base/clock.h"
#include "worker/base/console.h"

namespace lockstep::batch {
namespace {

constexpr absl::Duration kBarInterval = absl::Milliseconds(100);
constexpr absl::Duration kMinLineInterval = absl::Seconds(10);
constexpr absl::Duration kMaxLineInterval = absl::Minutes(5);
// Enough to show early that a whole file is wrong.
constexpr int kMaxFailuresShown = 3;

// A message may quote the input.
std::string Printable(std::string text) {
  std::ranges::replace_if(text, absl::ascii_iscntrl, ' ');
  return text;
}

}  // namespace

Progress::Progress(const Tally& tally) : tally_(tally), terminal_(isatty(STDERR_FILENO) != 0) {}

void Progress::Start() {
  if (!started_at_) started_at_ = counted_at_ = shown_at_ = SteadyNow();
}

void Progress::Count(const Result& result) {
  if (started_at_) {
    ++num_results_;
    num_output_tokens_ += result.num_output_tokens;
    counted_at_ = SteadyNow();
  }
  if (!result.fault || ++num_failures_ > kMaxFailuresShown) return;
  HideBar();
  LOG(WARNING) << Printable(result.fault->message)
               << (num_failures_ == kMaxFailuresShown ? " (any more are only in the results)" : "");
}

void Progress::ShowIfDue() {
  const absl::Time now = SteadyNow();
  const absl::Duration interval =
      terminal_ ? kBarInterval
                : std::clamp((now - *started_at_) / 10, kMinLineInterval, kMaxLineInterval);
  if (now - shown_at_ < interval) return;
  shown_at_ = now;
  shows_bar_ = terminal_;
  if (terminal_) {
    DrawBar(static_cast<int>(100 * tally_.num_done() / tally_.num_lines), Figures());
  } else {
    LOG(INFO) << Figures();
  }
}

void Progress::HideBar() {
  if (std::exchange(shows_bar_, false)) EraseBar();
}

std::string Progress::Figures() const {
  std::string figures = absl::StrCat(tally_.num_done(), " of ", tally_.num_lines);
  if (tally_.num_failed > 0) absl::StrAppend(&figures, ", ", tally_.num_failed, " failed");
  if (num_output_tokens_ == 0) return figures;
  const absl::Duration left = absl::Seconds(seconds() * tally_.num_missing() / num_results_);
  const absl::Duration unit = left < absl::Hours(1) ? absl::Seconds(1) : absl::Minutes(1);
  return absl::StrFormat("%s, %.0f tokens/s, %s left", figures, num_output_tokens_ / seconds(),
                         absl::FormatDuration(absl::Ceil(left, unit)));
}

void Progress::Finish() {
  HideBar();
  LOG_IF(INFO, num_results_ > 0) << absl::StrFormat(
      "this run answered %d in %.2f s, at %.0f output tokens/s", num_results_, seconds(),
      num_output_tokens_ / seconds());
  LOG(INFO) << tally_.num_succeeded << " succeeded, " << tally_.num_failed << " failed"
            << (tally_.num_missing() > 0 ? absl::StrCat(", ", tally_.num_missing(), " to do") : "");
}

}  // namespace lockstep::batch
