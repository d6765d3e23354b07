#pragma once

#include <memory_resource>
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

  // `text` is valid UTF-8. The result is `text` itself, or lies in `storage`, whose allocator also
  // gives the working memory.
  absl::string_view Apply(absl::string_view text, std::pmr::string& storage) const;

  // How many times shorter, in bytes, a text can come out. Deleted text does not count.
  double MaxShrinkage() const;

  // And how many times longer.
  double MaxGrowth() const;

  std::vector<std::variant<Nfc, Prepend, Replace>> steps;
};

// Appends `text` with `to` in place of each `from`, which is not empty.
void AppendReplaced(absl::string_view text, absl::string_view from, absl::string_view to,
                    std::pmr::string& out);

}  // namespace lockstep
