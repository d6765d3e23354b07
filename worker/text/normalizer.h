#pragma once

#include <string>
#include <variant>
#include <vector>

#include <absl/strings/string_view.h>

namespace lockstep {

// Rewrites text before it is split into words.
struct Normalizer {
  struct Nfc {};
  struct Prepend {  // To text that is not empty.
    std::string prefix;
  };
  struct Replace {
    std::string from;  // Not empty.
    std::string to;
  };

  // `text` is valid UTF-8. The result is `text` itself, or lies in `storage`.
  absl::string_view Apply(absl::string_view text, std::string& storage) const;

  // How many times shorter, in bytes, a text can come out. Deleted text does not count.
  double MaxShrinkage() const;

  std::vector<std::variant<Nfc, Prepend, Replace>> steps;
};

}  // namespace lockstep
