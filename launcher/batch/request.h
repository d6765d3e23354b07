// What the files of a batch and its dispatcher hand each other.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/strings/str_cat.h>

namespace lockstep::batch {

// Why a line has no answer.
struct Fault {
  std::string code;  // For programs.
  std::string message;
};

// A line of the input.
struct Request {
  int64_t line = 0;
  std::string custom_id = "null";  // As JSON.
  std::optional<Fault> fault;      // Then it is not sent.
  std::string path;
  std::string body;

  // What ties a result to its line, from one run to the next.
  std::string key() const { return custom_id == "null" ? absl::StrCat("line ", line) : custom_id; }
};

struct Response {
  int status = 0;  // HTTP's, or 0 if no whole answer came.
  std::string request_id;
  std::string body;  // With a status of 0, the reason.
};

// Of the lines of the input, in this run and earlier ones.
struct Tally {
  int64_t num_lines = 0;
  int64_t num_succeeded = 0;
  int64_t num_failed = 0;

  int64_t num_done() const { return num_succeeded + num_failed; }
  int64_t num_missing() const { return num_lines - num_done(); }
};

}  // namespace lockstep::batch
