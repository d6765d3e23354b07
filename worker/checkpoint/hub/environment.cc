#include "worker/checkpoint/hub/environment.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <system_error>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include "worker/base/file.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep::hub {
namespace {

namespace fs = std::filesystem;

// The first of the variables that is set and not blank, trimmed.
std::string Variable(std::initializer_list<const char*> names, absl::string_view fallback = "") {
  for (const char* name : names) {
    const absl::string_view value =
        absl::StripAsciiWhitespace(absl::NullSafeStringView(std::getenv(name)));
    if (!value.empty()) return std::string(value);
  }
  return std::string(fallback);
}

bool IsOn(const char* name) {
  const std::string value = absl::AsciiStrToUpper(Variable({name}));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

fs::path HomeFolder() {
  if (const std::string home = Variable({"HOME"}); !home.empty()) return home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : "/";
}

// Service files and Dockerfiles set variables with no shell to expand a tilde.
fs::path ExpandTilde(const std::string& path) {
  return absl::StartsWith(path, "~/") ? HomeFolder() / path.substr(2) : fs::path(path);
}

absl::StatusOr<absl::Duration> Timeout(const char* name) {
  const std::string value = Variable({name}, "10");
  if (double seconds = 0; absl::SimpleAtod(value, &seconds) && seconds > 0) {
    return absl::Seconds(seconds);
  }
  return InvalidArgument(name, " is ", Quoted(value), "; set it to a positive number of seconds");
}

absl::StatusOr<std::string> Token(const std::string& hf_home) {
  const fs::path file = ExpandTilde(Variable({"HF_TOKEN_PATH"}, hf_home + "/token"));
  std::string token = Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  // In a shared HF_HOME the file may be someone else's, and unreadable.
  if (token.empty()) token = ReadTextFile(file).value_or("");
  absl::StripAsciiWhitespace(&token);
  if (std::ranges::all_of(token, absl::ascii_isgraph)) return token;
  return InvalidArgument("the token in HF_TOKEN or ", file.string(),
                         " must be one word of ASCII; copy it again");
}

}  // namespace

absl::StatusOr<Environment> ReadEnvironment() {
  const std::string user_cache = Variable({"XDG_CACHE_HOME"}, "~/.cache");
  const std::string hf_home = Variable({"HF_HOME"}, user_cache + "/huggingface");
  const fs::path root =
      ExpandTilde(Variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hf_home + "/hub"));
  const char* offline_variable =
      Variable({"HF_HUB_OFFLINE"}).empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  std::error_code error;
  Environment environment{
      .cache_root = fs::absolute(root, error),
      .endpoint = Variable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .ca_bundle = Variable({"SSL_CERT_FILE", "CURL_CA_BUNDLE"}),
      .offline_variable = IsOn(offline_variable) ? offline_variable : "",
      .show_progress = !IsOn("HF_HUB_DISABLE_PROGRESS_BARS"),
  };
  if (error) return InvalidArgument("cannot find the cache ", root.string(), ": ", error.message());

  std::string& endpoint = environment.endpoint;
  while (absl::EndsWith(endpoint, "/")) endpoint.pop_back();
  if (!absl::StartsWith(endpoint, "https://") && !absl::StartsWith(endpoint, "http://")) {
    return InvalidArgument("HF_ENDPOINT is ", Quoted(endpoint),
                           "; set it to a URL such as https://huggingface.co");
  }
  ASSIGN_OR_RETURN(environment.token, Token(hf_home));
  ASSIGN_OR_RETURN(environment.metadata_timeout, Timeout("HF_HUB_ETAG_TIMEOUT"));
  ASSIGN_OR_RETURN(environment.download_timeout, Timeout("HF_HUB_DOWNLOAD_TIMEOUT"));
  return environment;
}

}  // namespace lockstep::hub
