// Lists of hosts, in Open MPI's syntax.
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace lockstep {

// Neither `name` nor `user` can be taken for an option, or mean anything to a shell.
struct Host {
  std::string name;
  std::string user;  // For ssh. Empty: ssh's choice.
  int slots = 1;

  bool operator==(const Host&) const = default;
};

// A host without a count has one slot. One that is repeated keeps its first place, and its slots
// add up. One with no slots is left out, and at least one is left.

// Lines of `[USER@]HOST[:N] [slots=N] [max_slots=N]`.
absl::StatusOr<std::vector<Host>> ReadHostfile(const std::string& path);

// `[USER@]HOST[:N]`, between commas.
absl::StatusOr<std::vector<Host>> ParseHostList(absl::string_view list);

}  // namespace lockstep
