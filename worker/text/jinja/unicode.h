// Python's `str` operations on UTF-8. Text is checked once, with IsUtf8, as it enters the
// interpreter; the rest rely on that, and spend from the budget.
#pragma once

#include <string>

#include <absl/strings/string_view.h>

namespace lockstep::jinja {

// Removes the first character of `text`, which must have one.
char32_t TakeChar(absl::string_view& text);
std::string EncodeChar(char32_t c);
size_t CountChars(absl::string_view text);

// The byte offset of character `index`, or the size if the text is shorter.
size_t CharOffset(absl::string_view text, size_t index);

bool IsSpace(char32_t c);
bool IsLetter(char32_t c);
bool IsDigit(char32_t c);
bool IsLower(char32_t c);
bool IsUpper(char32_t c);
bool IsPrintable(char32_t c);

// \xe9, \u20ac or \U0001f600.
std::string EscapeChar(char32_t c);

std::string ToLower(absl::string_view text);
std::string ToUpper(absl::string_view text);
std::string Capitalize(absl::string_view text);

// Like string_view::find, but linear in the worst case.
size_t Find(absl::string_view text, absl::string_view part, size_t from = 0);

// Strips the characters of `chars`, or white space if it is null.
absl::string_view StripLeft(absl::string_view text, const std::string* chars = nullptr);
absl::string_view StripRight(absl::string_view text, const std::string* chars = nullptr);

// Removes the first line of `text` with its ending, and returns it without.
absl::string_view TakeLine(absl::string_view& text);

}  // namespace lockstep::jinja
