#pragma once

#include <string>
#include <vector>

namespace lockstep {

using TableRow = std::vector<std::string>;

// Aligns cells to the right, and leaves out a column that has only its heading.
std::vector<std::string> AlignTable(const std::vector<TableRow>& rows);

}  // namespace lockstep
