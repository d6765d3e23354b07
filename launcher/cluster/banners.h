#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/string_view.h>

namespace lockstep {

// Takes Open MPI's banners, the paragraphs between two rules of dashes, out of a stream of lines.
class Banners {
 public:
  // Returns whether the line was part of one.
  bool Take(absl::string_view line);

  // Each that has ended since the last call, as one line: its first sentence and its named values.
  std::vector<std::string> Summaries() { return std::exchange(summaries_, {}); }

 private:
  std::optional<std::vector<std::string>> open_;
  std::vector<std::string> summaries_;
};

}  // namespace lockstep
