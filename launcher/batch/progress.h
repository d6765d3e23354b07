#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/time/time.h>

#include "launcher/batch/request.h"
#include "launcher/batch/result_file.h"

namespace lockstep::batch {

// Tells of a batch on stderr: with a bar on a terminal, and otherwise with a line now and then.
// For one thread at a time.
class Progress {
 public:
  // `tally` must outlive it.
  explicit Progress(const Tally& tally);

  // Rates count from the first call, so that they leave out loading.
  void Start();
  void Count(const Result& result);
  void ShowIfDue();
  void HideBar();

  // The closing count.
  void Finish();

 private:
  std::string Figures() const;
  double seconds() const { return absl::ToDoubleSeconds(counted_at_ - *started_at_); }

  const Tally& tally_;
  const bool terminal_;

  std::optional<absl::Time> started_at_;
  absl::Time counted_at_;
  absl::Time shown_at_;
  bool shows_bar_ = false;
  int64_t num_results_ = 0;  // Since Start.
  int64_t num_output_tokens_ = 0;
  int64_t num_failures_ = 0;
};

}  // namespace lockstep::batch
