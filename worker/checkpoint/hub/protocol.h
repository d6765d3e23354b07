#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <absl/status/statusor.h>

#include "worker/checkpoint/hub/environment.h"
#include "worker/checkpoint/hub/http.h"
#include "worker/checkpoint/hub/listing.h"
#include "worker/checkpoint/hub/partial_blob.h"

namespace lockstep::hub {

// Asks the hub about one repository. It follows redirects, shows the token to the hub alone,
// retries what may pass and words the hub's refusals. For one thread at a time.
class HubClient {
 public:
  // `environment` must outlive it.
  HubClient(const Environment& environment, std::string repo);

  const Environment& environment() const { return environment_; }
  const std::string& repo() const { return repo_; }

  // The first request of any fetch, so a hub that is out of reach gets no second try.
  absl::StatusOr<Listing> List(const std::string& revision);

  absl::StatusOr<BlobId> Identify(const std::string& commit, const std::string& file);

  // Appends to `blob` until it has `total_bytes`, and tells `on_bytes` the size of each piece.
  absl::Status Download(const std::string& commit, const std::string& file, int64_t total_bytes,
                        PartialBlob& blob, const std::function<absl::Status(int64_t)>& on_bytes);

 private:
  class Backoff;

  std::string FileUrl(const std::string& commit, const std::string& file) const;

  // One try. `subject` says what was asked for, as in "has no SUBJECT".
  absl::StatusOr<HttpResponse> Send(HttpRequest request, const std::string& subject,
                                    Backoff& backoff);
  absl::Status Refusal(const HttpResponse& response, const std::string& subject) const;
  absl::Status Malformed(const std::string& what) const;

  const Environment& environment_;
  std::string repo_;
  std::string origin_;
  HttpSession http_;
};

}  // namespace lockstep::hub
