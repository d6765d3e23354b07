// One repository in the Hugging Face cache, which other processes and huggingface_hub share:
//
//   .locks/models--OWNER--NAME/HASH.lock   held by whoever writes that blob
//   models--OWNER--NAME/
//     refs/REVISION                        a commit
//     blobs/HASH                           a file's content; HASH.incomplete while it arrives
//     snapshots/COMMIT/FILE                a link to the blob, for each file someone asked for
//     .no_exist/COMMIT/FILE                empty; the commit has no such file
//     trees/COMMIT.json                    the commit's files
//
// We read trees/ but never write it: with a listing there, huggingface_hub refuses offline any
// snapshot that lacks a file of the repository, and ours leave out all that we do not read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "worker/base/file.h"
#include "worker/checkpoint/hub/listing.h"

namespace lockstep::hub {

// Callers check every name (names.h). Any thread may call it.
class RepoCache {
 public:
  RepoCache(const std::filesystem::path& root, const std::string& repo);

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path BlobPath(const std::string& hash) const;
  std::filesystem::path PartialBlobPath(const std::string& hash) const;

  // The commit that `revision` is, or was when it was last fetched.
  std::optional<std::string> FindCommit(const std::string& revision) const;
  absl::Status RecordCommit(const std::string& revision, const std::string& commit) const;

  // Makes the folders that TryLock and the blobs need.
  absl::Status PrepareForWriting() const;

  // The right to write a blob, held until the descriptor closes; none if another has it.
  absl::StatusOr<UniqueFd> TryLock(const std::string& hash) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

// One commit in `cache`, which must outlive it. Any thread may call it.
class Snapshot {
 public:
  Snapshot(const RepoCache& cache, std::string commit);

  const RepoCache& cache() const { return cache_; }
  const std::string& commit() const { return commit_; }
  const std::filesystem::path& folder() const { return folder_; }

  bool Has(const std::string& file) const;
  absl::Status Link(const std::string& file, const std::string& hash) const;

  // What is on record about the commit, as opposed to what was fetched of it.
  std::optional<FileNames> CachedListing() const;
  bool IsMarkedAbsent(const std::string& file) const;
  absl::Status MarkAbsent(const std::string& file) const;

 private:
  std::filesystem::path AbsenceMarker(const std::string& file) const;

  const RepoCache& cache_;
  std::string commit_;
  std::filesystem::path folder_;
};

// The size of a regular file, or of the one that a link leads to.
std::optional<int64_t> FileBytes(const std::filesystem::path& path);

// FileError for a path in the cache, with the way out.
absl::Status CacheError(absl::string_view action, const std::filesystem::path& path);

}  // namespace lockstep::hub
