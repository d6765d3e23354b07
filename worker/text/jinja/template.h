// Jinja as `transformers` sets it up for chat templates: the immutable sandbox with trim_blocks,
// lstrip_blocks, loop controls, {% generation %}, raise_exception, strftime_now and its own tojson.
//
// Text goes through lexer, parser and evaluator; this is the only header for other folders.
#pragma once

#include <initializer_list>
#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/base/json.h"
#include "worker/text/jinja/limits.h"

namespace lockstep::jinja {

struct Program;

// Immutable and cheap to copy: any thread may render it. Every failure but a MemoryCheck's is
// kInvalidArgument, and starts with "line N: " where a line is to blame.
class Template {
 public:
  // Refuses an unknown filter, test, method or statement even in a branch that may never run.
  static absl::StatusOr<Template> Parse(absl::string_view source);

  // `variables` are JSON objects, of which later ones override earlier ones. They are only ever
  // data: no string in them is read as a template. A raise_exception fails with just its message.
  absl::StatusOr<std::string> Render(std::initializer_list<const Json*> variables,
                                     const Limits& limits = {}) const;

 private:
  explicit Template(std::shared_ptr<const Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const Program> program_;
};

// Whether a rendering failed by the template's own raise_exception.
bool WasRaised(const absl::Status& status);

// Valid UTF-8 without the white space that a template's `trim` takes off its end.
absl::string_view TrimEnd(absl::string_view text);

}  // namespace lockstep::jinja
