// The options of a job, with what is known of how the user gave them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "worker/flags/job_options.h"

namespace lockstep {

struct Launch {
  JobOptions options;
  // The same options, for workers that read neither file nor variables. Secrets are left out.
  std::vector<std::string> worker_flags;
  std::vector<std::string> notes;  // About what was ignored, or taken to mean something else.
  bool chose_listen_host = false;

  // A flag that the user gave under another name.
  struct Alias {
    std::string flag;
    std::string origin;
    bool is_variable;
  };
  std::vector<Alias> aliases;
};

// As getenv.
using Environment = std::function<const char*(const char* name)>;

// Sets the variables by which this process and its workers get the hub's options, the keys, and
// the values of -x.
void ExportVariables(const JobOptions& options);

// For once the job is known to fit, so that a refusal stays a single line.
void LogNotes(const Launch& launch);
void WarnIfExposed(const ListenOptions& listen);

// Messages use our names for flags. This adds the names that the user knows them by.
absl::Status InUsersTerms(const absl::Status& status, const Launch& launch);

}  // namespace lockstep
