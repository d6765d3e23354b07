// Output that is not the log.
#pragma once

#include <string>

#include <absl/status/status.h>
#include <absl/strings/string_view.h>

namespace lockstep {

// To stdout, unbuffered.
absl::Status Print(absl::string_view text);

// Writes a line to stderr in one piece, since ranks share it.
void PrintNotice(absl::string_view line);

// For a terminal. Each replaces the last line of stderr, and leaves the cursor on it.
void DrawBar(int percent, const std::string& figures);
void EraseBar();

}  // namespace lockstep
