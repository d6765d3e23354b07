#include "worker/base/table.h"

#include <algorithm>
#include <span>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

namespace lockstep {

std::vector<std::string> AlignTable(const std::vector<TableRow>& rows) {
  std::vector<std::string> lines(rows.size());
  for (size_t column = 0; column < rows[0].size(); ++column) {
    int width = 0;
    for (const TableRow& row : std::span(rows).subspan(1)) {
      width = std::max<int>(width, std::ssize(row[column]));
    }
    if (width == 0) continue;
    width = std::max<int>(width, std::ssize(rows[0][column])) + (column == 0 ? 0 : 2);
    for (size_t i = 0; i < rows.size(); ++i) {
      absl::StrAppendFormat(&lines[i], "%*s", width, rows[i][column]);
    }
  }
  for (std::string& line : lines) absl::StripTrailingAsciiWhitespace(&line);
  return lines;
}

}  // namespace lockstep
