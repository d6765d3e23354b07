// Ids, revisions, hashes and file names become paths in the cache, so each is checked on arrival.
#pragma once

#include <absl/strings/string_view.h>

namespace lockstep::hub {

// NAME or OWNER/NAME.
bool IsRepoId(absl::string_view text);

// Lower-case hex digits: 40 and 64 of them.
bool IsSha1(absl::string_view text);
bool IsSha256(absl::string_view text);

// A printable relative path that stays inside the folder it is joined to.
bool IsContainedPath(absl::string_view text);

}  // namespace lockstep::hub
