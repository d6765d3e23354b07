// Inside this folder a failure is an exception, so that the interpreter reads like the language it
// runs. Template turns it into a Status.
#pragma once

#include <string>

#include <absl/strings/str_cat.h>

namespace lockstep::jinja {

struct Error {
  std::string message;
  int line = 0;         // Left at 0, it becomes the line of the code that was running.
  bool raised = false;  // By the template itself, through raise_exception.
};

template <typename... Pieces>
[[noreturn]] void FailAt(int line, const Pieces&... pieces) {
  throw Error{absl::StrCat(pieces...), line};
}

template <typename... Pieces>
[[noreturn]] void Fail(const Pieces&... pieces) {
  FailAt(0, pieces...);
}

}  // namespace lockstep::jinja
