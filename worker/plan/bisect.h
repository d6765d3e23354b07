#pragma once

#include <numeric>

namespace lockstep {

// The largest number from `first` to `last` of which `holds`, given that it holds up to some number
// and not beyond. `first` is never tried: it is the answer if nothing above it holds.
template <typename Number, typename Predicate>
Number LastWhere(Number first, Number last, Predicate holds) {
  while (first < last) {
    const Number middle = std::midpoint(last, first);  // Rounds towards `last`.
    if (holds(middle)) {
      first = middle;
    } else {
      last = middle - 1;
    }
  }
  return first;
}

}  // namespace lockstep
