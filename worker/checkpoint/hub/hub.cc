#include "worker/checkpoint/hub/hub.h"

#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include <absl/strings/str_join.h>

#include "worker/base/console.h"
#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/hub/cache.h"
#include "worker/checkpoint/hub/environment.h"
#include "worker/checkpoint/hub/names.h"
#include "worker/checkpoint/hub/protocol.h"
#include "worker/checkpoint/hub/selection.h"

namespace lockstep {
namespace hub {
namespace {

namespace fs = std::filesystem;

std::string Enumerate(const std::vector<std::string>& names) {
  constexpr int kMaxShown = 3;
  if (names.size() <= kMaxShown) return absl::StrJoin(names, ", ");
  return absl::StrCat(absl::StrJoin(names.begin(), names.begin() + kMaxShown, ", "), " and ",
                      names.size() - kMaxShown, " more");
}

// Decides between the cache and the hub, for one revision of one repository.
class Locator {
 public:
  Locator(Environment environment, const ModelSource& source, ModelFiles files)
      : environment_(std::move(environment)),
        source_(source),
        files_(files),
        cache_(environment_.cache_root, source.model) {
    if (std::optional<std::string> commit = cache_.FindCommit(source.revision)) {
      cached_.emplace(cache_, *std::move(commit));
    }
  }

  absl::StatusOr<fs::path> Locate() const {
    if (cached_ && FindGaps(*cached_, files_).complete()) return cached_->folder();
    if (environment_.offline()) return Offline();
    HubClient client(environment_, source_.model);
    if (!cached_) return Fetch(client, source_.revision);

    // Judged first: a download that fails halfway is an error, not a copy to make do with.
    const bool was_usable = CachedIsUsable();
    // Finish the commit that the cache has begun, so that successive calls agree on one.
    const absl::StatusOr<fs::path> folder = Fetch(client, cached_->commit());
    if (folder.ok()) return folder;
    if (was_usable) return MakeDo(folder.status());
    // Histories get squashed, weights get added later, and mirrors keep only the newest commit.
    const bool outdated =
        absl::IsNotFound(folder.status()) || absl::IsPermissionDenied(folder.status());
    return outdated && !IsSha1(source_.revision) ? Fetch(client, source_.revision) : folder;
  }

  absl::StatusOr<fs::path> Refresh() const {
    if (environment_.offline()) return Offline();
    HubClient client(environment_, source_.model);
    const absl::StatusOr<Listing> listing = client.List(source_.revision);
    if (listing.ok()) return Fill(client, *listing, /*check_cached_sizes=*/true);
    if (absl::IsUnavailable(listing.status()) && CachedIsUsable()) return MakeDo(listing.status());
    return listing.status();
  }

 private:
  bool CachedIsUsable() const { return cached_ && FindGaps(*cached_, files_).usable(); }

  absl::StatusOr<fs::path> Fetch(HubClient& client, const std::string& revision) const {
    ASSIGN_OR_RETURN(const Listing listing, client.List(revision));
    return Fill(client, listing, /*check_cached_sizes=*/false);
  }

  absl::StatusOr<fs::path> Fill(HubClient& client, const Listing& listing,
                                bool check_cached_sizes) const {
    const Snapshot snapshot(cache_, listing.commit);
    RETURN_IF_ERROR(FillSnapshot(
        client, snapshot, listing.files, files_,
        {.show_progress = environment_.show_progress, .check_cached_sizes = check_cached_sizes}));
    // Last, so that an update which is cut short leaves the revision at a commit that works. And
    // only if it moved: someone else may have updated it while we finished the old commit.
    if (!cached_ || cached_->commit() != listing.commit) {
      RETURN_IF_ERROR(cache_.RecordCommit(source_.revision, listing.commit));
    }
    return snapshot.folder();
  }

  absl::StatusOr<fs::path> Offline() const {
    const Gaps gaps = cached_ ? FindGaps(*cached_, files_) : Gaps();
    if (cached_ && gaps.usable()) {
      if (gaps.optional.empty()) return cached_->folder();
      return MakeDo(absl::UnavailableError(environment_.offline_variable + " is set"));
    }
    const std::string missing =
        cached_ ? Enumerate(gaps.essential) : absl::StrCat("revision ", Quoted(source_.revision));
    return absl::NotFoundError(absl::StrCat(environment_.offline_variable, " is set and the cache ",
                                            environment_.cache_root.string(), " lacks ", missing,
                                            "; unset it, or run `lockstep download ", source_.model,
                                            "` where there is a network"));
  }

  // Serves the cached snapshot as it is, and says so: a missing template changes the answers.
  fs::path MakeDo(const absl::Status& obstacle) const {
    const Gaps gaps = FindGaps(*cached_, files_);
    std::string caveat;
    if (!gaps.doubtful.empty())
      caveat = absl::StrCat(", which may lack ", Enumerate(gaps.doubtful));
    if (!gaps.optional.empty()) caveat = absl::StrCat(", which lacks ", Enumerate(gaps.optional));
    PrintNotice(
        absl::StrCat("Using the cached copy of ", source_.model, caveat, ": ", obstacle.message()));
    return cached_->folder();
  }

  const Environment environment_;
  const ModelSource& source_;
  const ModelFiles files_;
  const RepoCache cache_;
  std::optional<Snapshot> cached_;  // What the cache takes the revision to be.
};

// The folder that `model` is; none if it is a hub id.
absl::StatusOr<std::optional<fs::path>> AsFolder(const std::string& model) {
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) {
    if (fs::exists(fs::path(model) / kConfigFile, error)) return fs::path(model);
    if (error)
      return InvalidArgument("cannot read the folder ", Quoted(model), ": ", error.message());
    return absl::NotFoundError(absl::StrCat(
        "the folder ", Quoted(model),
        " has no config.json; name the folder that holds it, with the tokenizer and the weights"));
  }
  if (fs::exists(status)) {
    return InvalidArgument(Quoted(model), " is a file; name the folder that holds config.json");
  }
  if (IsRepoId(model)) return std::nullopt;
  return absl::NotFoundError(absl::StrCat("cannot open the folder ", Quoted(model), " (",
                                          error.message(),
                                          "); name a model's folder, or a hub id as OWNER/NAME"));
}

absl::StatusOr<fs::path> Find(const ModelSource& source, ModelFiles files, bool refresh) {
  ASSIGN_OR_RETURN(const std::optional<fs::path> local, AsFolder(source.model));
  if (local) return *local;
  if (!IsContainedPath(source.revision)) {
    return InvalidArgument("the revision ", Quoted(source.revision),
                           " is not valid; name a branch, a tag or a commit");
  }
  ASSIGN_OR_RETURN(Environment environment, ReadEnvironment());
  const Locator locator(std::move(environment), source, files);
  absl::StatusOr<fs::path> folder = refresh ? locator.Refresh() : locator.Locate();
  if (!folder.ok()) return WithContext(source.model, folder.status());
  return folder;
}

}  // namespace
}  // namespace hub

absl::StatusOr<std::filesystem::path> LocateModel(const ModelSource& source, ModelFiles files) {
  return hub::Find(source, files, /*refresh=*/false);
}

absl::StatusOr<std::filesystem::path> DownloadModel(const ModelSource& source) {
  return hub::Find(source, ModelFiles::kAll, /*refresh=*/true);
}

}  // namespace lockstep
