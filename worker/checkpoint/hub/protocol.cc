#include "worker/checkpoint/hub/protocol.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>
#include <absl/time/clock.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/hub/names.h"

namespace lockstep::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr int kMaxRetries = 4;
constexpr absl::Duration kFirstPause = absl::Milliseconds(250);
constexpr absl::Duration kMaxPause = absl::Seconds(30);
constexpr size_t kMaxListingBytes = 64 << 20;
constexpr int64_t kMaxFileBytes = int64_t{1} << 48;

bool IsTransient(int http_status) {
  return http_status == 408 || http_status == 429 || http_status == 500 ||
         (http_status >= 502 && http_status <= 504);
}

// The hub's own words, if it had any.
std::string Explanation(const HttpResponse& response) {
  const std::string message = response.Header("x-error-message");
  return absl::StrCat("HTTP ", response.status, message.empty() ? "" : " " + Quoted(message));
}

absl::string_view BareTag(absl::string_view etag) {
  return absl::StripSuffix(absl::StripPrefix(absl::StripPrefix(etag, "W/"), "\""), "\"");
}

}  // namespace

// Paces the tries of one request.
class HubClient::Backoff {
 public:
  // Waits and returns true if `status` deserves another try.
  bool Retry(const absl::Status& status) {
    const absl::Duration pause = std::max(std::exchange(asked_, {}), kFirstPause * (1 << retries_));
    if (!absl::IsAborted(status) && !absl::IsUnavailable(status)) return false;
    if (retries_ == kMaxRetries || pause > kMaxPause) return false;
    ++retries_;
    absl::SleepFor(pause);
    return true;
  }

  void Heed(const HttpResponse& response) {
    if (int seconds = 0; absl::SimpleAtoi(response.Header("retry-after"), &seconds)) {
      asked_ = absl::Seconds(seconds);
    }
  }

  void Reset() { retries_ = 0; }

 private:
  int retries_ = 0;
  absl::Duration asked_;
};

HubClient::HubClient(const Environment& environment, std::string repo)
    : environment_(environment),
      repo_(std::move(repo)),
      origin_(Origin(environment.endpoint)),
      http_(environment.ca_bundle) {}

absl::StatusOr<Listing> HubClient::List(const std::string& revision) {
  std::string body;
  const HttpRequest request{.url = absl::StrCat(environment_.endpoint, "/api/models/", repo_,
                                                "/revision/", EscapeUrlPart(revision)),
                            .timeout = environment_.metadata_timeout,
                            .sink = [&](int, absl::string_view bytes) {
                              body.append(bytes.data(), bytes.size());
                              return body.size() <= kMaxListingBytes ? absl::OkStatus()
                                                                     : Malformed("list of files");
                            }};
  Backoff backoff;
  absl::Status status;
  do {
    body.clear();
    status = Send(request, absl::StrCat("revision ", Quoted(revision)), backoff).status();
  } while (!absl::IsUnavailable(status) && backoff.Retry(status));
  RETURN_IF_ERROR(status);
  if (std::optional<Listing> listing = ParseListing(body)) return *std::move(listing);
  return Malformed("list of files");
}

absl::StatusOr<BlobId> HubClient::Identify(const std::string& commit, const std::string& file) {
  const HttpRequest request{.url = FileUrl(commit, file), .timeout = environment_.metadata_timeout};
  Backoff backoff;
  absl::StatusOr<HttpResponse> response;
  do {
    response = Send(request, absl::StrCat("file ", file), backoff);
  } while (backoff.Retry(response.status()));
  RETURN_IF_ERROR(response.status());

  std::string etag = response->Header("x-linked-etag");
  if (etag.empty()) etag = response->Header("etag");
  std::string size = response->Header("x-linked-size");
  if (size.empty() && response->redirect_url.empty()) size = response->Header("content-length");
  BlobId id{.hash = std::string(BareTag(etag))};
  if (!IsSha256(id.hash) && !IsSha1(id.hash)) {
    return Malformed(absl::StrCat("hash for ", file, " (", Quoted(id.hash), ")"));
  }
  if (!absl::SimpleAtoi(size, &id.bytes) || id.bytes < 0 || id.bytes > kMaxFileBytes) {
    return Malformed(absl::StrCat("size for ", file, " (", Quoted(size), ")"));
  }
  return id;
}

absl::Status HubClient::Download(const std::string& commit, const std::string& file,
                                 int64_t total_bytes, PartialBlob& blob,
                                 const std::function<absl::Status(int64_t)>& on_bytes) {
  Backoff backoff;
  int64_t furthest = blob.offset();
  while (blob.offset() < total_bytes) {
    bool first_piece = true;
    const auto sink = [&](int http_status, absl::string_view bytes) {
      // A server that ignores the range sends the whole file.
      if (std::exchange(first_piece, false) && http_status != 206) RETURN_IF_ERROR(blob.Rewind());
      RETURN_IF_ERROR(blob.Append(bytes));
      return on_bytes(std::ssize(bytes));
    };
    // Each try starts at the hub, since the signed URL that it redirects to expires.
    const HttpRequest request{.url = FileUrl(commit, file),
                              .first_byte = blob.offset(),
                              .timeout = environment_.download_timeout,
                              .sink = sink};
    absl::Status status = Send(request, absl::StrCat("file ", file), backoff).status();
    if (status.ok()) {
      if (blob.offset() == total_bytes) break;
      status = absl::AbortedError(absl::StrCat("only ", blob.offset(), " of the ", total_bytes,
                                               " bytes of ", file, " came; run again to resume"));
    }
    // A poor connection may break any number of times, as long as the file grows.
    if (blob.offset() > furthest) backoff.Reset();
    furthest = std::max(furthest, blob.offset());
    if (!backoff.Retry(status)) return status;
  }
  return absl::OkStatus();
}

std::string HubClient::FileUrl(const std::string& commit, const std::string& file) const {
  return absl::StrCat(environment_.endpoint, "/", repo_, "/resolve/", commit, "/",
                      absl::StrReplaceAll(EscapeUrlPart(file), {{"%2F", "/"}}));
}

absl::StatusOr<HttpResponse> HubClient::Send(HttpRequest request, const std::string& subject,
                                             Backoff& backoff) {
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    const std::string origin = Origin(request.url);
    request.bearer_token = origin == origin_ ? environment_.token : "";
    ASSIGN_OR_RETURN(HttpResponse response, http_.Send(request));
    if (response.status / 100 == 2) return response;
    if (!response.redirect_url.empty()) {
      // The hub describes a large file in the redirect to its storage; the storage cannot.
      if (!request.sink && Origin(response.redirect_url) != origin_) return response;
      request.url = std::move(response.redirect_url);
      continue;
    }
    if (origin == origin_ && !IsTransient(response.status)) return Refusal(response, subject);
    // What the storage refuses may be an expired signature, so that is worth a retry too.
    backoff.Heed(response);
    return absl::AbortedError(absl::StrCat(origin, " answered ", Explanation(response), " for ",
                                           subject, "; try again later"));
  }
  return absl::FailedPreconditionError(absl::StrCat(origin_, " redirects more than ", kMaxRedirects,
                                                    " times for ", subject, "; check HF_ENDPOINT"));
}

absl::Status HubClient::Refusal(const HttpResponse& response, const std::string& subject) const {
  const std::string code = response.Header("x-error-code");
  const std::string page = absl::StrCat(origin_, "/", repo_);
  const absl::string_view set_token = environment_.token.empty()
                                          ? "set HF_TOKEN to a token that may read it"
                                          : "check that the token in use (HF_TOKEN) may read it";
  if (code == "GatedRepo") {
    return absl::PermissionDeniedError(
        absl::StrCat("the model is gated; accept its licence at ", page, " and ", set_token));
  }
  if (code == "RevisionNotFound" || code == "EntryNotFound") {
    return absl::NotFoundError(absl::StrCat("the model has no ", subject, "; see ", page));
  }
  if (code == "RepoNotFound") {
    return absl::NotFoundError(absl::StrCat("no such folder, and no such model at ", origin_,
                                            "; check the name, or if it is private, ", set_token));
  }
  // Mirrors send no code.
  if (response.status == 404) {
    return absl::NotFoundError(absl::StrCat("no such folder, and ", origin_,
                                            " has no such model or no ", subject,
                                            " of it; check the names"));
  }
  if (response.status == 401 || response.status == 403) {
    return absl::PermissionDeniedError(
        absl::StrCat("access denied (", Explanation(response),
                     "); check the name, or if the model is private or ",
                     "gated, accept its licence at ", page, " and ", set_token));
  }
  return absl::FailedPreconditionError(absl::StrCat(origin_, " answered ", Explanation(response),
                                                    " for ", subject, "; check HF_ENDPOINT"));
}

absl::Status HubClient::Malformed(const std::string& what) const {
  return absl::FailedPreconditionError(
      absl::StrCat(origin_, " sent no valid ", what, "; check HF_ENDPOINT and any proxy"));
}

}  // namespace lockstep::hub
