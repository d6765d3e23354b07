#include "worker/flags/launch.h"

#include <cstdlib>

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <glog/logging.h>

#include "worker/base/address.h"
#include "worker/base/status.h"
#include "worker/flags/key_variables.h"

namespace lockstep {

void ExportVariables(const JobOptions& options) {
  for (const std::string& variable : options.cluster.forwarded_variables) {
    const size_t sign = variable.find('=');
    if (sign != variable.npos) setenv(variable.substr(0, sign).c_str(), &variable[sign + 1], 1);
  }
  if (!options.hub_cache.empty()) setenv("HF_HUB_CACHE", options.hub_cache.c_str(), 1);
  if (!options.hub_token.empty()) setenv("HF_TOKEN", options.hub_token.c_str(), 1);
  setenv(kKeysVariable, absl::StrJoin(options.server.listen.api_keys, "\n").c_str(), 1);
}

void LogNotes(const Launch& launch) {
  std::vector<std::string> variables;
  for (const Launch::Alias& alias : launch.aliases) {
    if (alias.is_variable) variables.push_back(alias.origin);
  }
  LOG_IF(INFO, !variables.empty()) << "from the environment: " << absl::StrJoin(variables, ", ");
  for (const std::string& note : launch.notes) LOG(INFO) << note;
}

void WarnIfExposed(const ListenOptions& listen) {
  LOG_IF(WARNING, listen.api_keys.empty() && !IsLoopback(listen.host))
      << "anyone who can reach " << listen.host << " may use this server; set --api-key or "
      << kKeysVariable;
}

absl::Status InUsersTerms(const absl::Status& status, const Launch& launch) {
  std::vector<std::string> terms;
  for (const auto& [flag, origin, is_variable] : launch.aliases) {
    // A variable is easily forgotten, so it is named whenever it may be the cause.
    const bool suspect = is_variable && ExitCode(status) >= 2;
    if (origin != "MODEL" && (suspect || absl::StrContains(status.message(), flag + " "))) {
      terms.push_back(absl::StrCat(origin, " sets ", flag));
    }
  }
  if (terms.empty()) return status;
  return {status.code(), absl::StrCat(status.message(), " (", absl::StrJoin(terms, "; "), ")")};
}

}  // namespace lockstep
