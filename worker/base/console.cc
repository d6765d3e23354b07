#include "worker/base/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include <absl/strings/str_cat.h>

#include "worker/base/file.h"

namespace lockstep {
namespace {

constexpr int kMaxBarColumns = 40;
constexpr char kClearLine[] = "\r\033[K";

void WriteToStderr(const std::string& text) { std::fputs(text.c_str(), stderr); }

int TerminalColumns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

// Stops short of the last column: a line that wraps cannot be drawn over.
std::string BarLine(int percent, const std::string& figures) {
  constexpr int kFiguresColumns = 58;  // At their longest, so that the bar keeps one width.
  const int columns = TerminalColumns() - 1;
  const int width = std::clamp(columns - kFiguresColumns, 5, kMaxBarColumns);
  const int filled = width * percent / 100;
  return absl::StrCat("[", std::string(filled, '#'), std::string(width - filled, '-'), "] ",
                      figures)
      .substr(0, columns);
}

}  // namespace

absl::Status Print(absl::string_view text) {
  return WriteAll(STDOUT_FILENO, text) ? absl::OkStatus() : FileError("write to", "stdout");
}

void PrintNotice(absl::string_view line) { WriteToStderr(absl::StrCat(line, "\n")); }

void DrawBar(int percent, const std::string& figures) {
  WriteToStderr(absl::StrCat(kClearLine, BarLine(percent, figures)));
}

void EraseBar() { WriteToStderr(kClearLine); }

}  // namespace lockstep
