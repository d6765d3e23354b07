#pragma once

#include <filesystem>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

namespace lockstep::hub {

// The settings of the Hugging Face tools, from the variables that they read.
struct Environment {
  std::filesystem::path cache_root;  // Absolute.
  std::string endpoint;              // Without a trailing slash.
  std::string token;                 // Empty if there is none.
  std::string ca_bundle;             // Empty for the system's.
  std::string offline_variable;      // The one that forbids the network, or empty.
  bool show_progress = true;
  // How long the server may stay silent.
  absl::Duration metadata_timeout;
  absl::Duration download_timeout;

  bool offline() const { return !offline_variable.empty(); }
};

absl::StatusOr<Environment> ReadEnvironment();

}  // namespace lockstep::hub
