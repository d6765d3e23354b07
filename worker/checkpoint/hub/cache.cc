#include "worker/checkpoint/hub/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include "worker/base/status.h"
#include "worker/checkpoint/hub/names.h"

namespace lockstep::hub {
namespace {

namespace fs = std::filesystem;

absl::Status MakeFolders(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  errno = error.value();
  return error ? CacheError("create", folder) : absl::OkStatus();
}

bool IsOpenAs(const fs::path& path, const UniqueFd& file) {
  struct stat named;
  struct stat opened;
  return stat(path.c_str(), &named) == 0 && fstat(file.get(), &opened) == 0 &&
         named.st_ino == opened.st_ino;
}

}  // namespace

RepoCache::RepoCache(const fs::path& root, const std::string& repo)
    : folder_(root / absl::StrCat("models--", absl::StrReplaceAll(repo, {{"/", "--"}}))),
      locks_(root / ".locks" / folder_.filename()) {}

fs::path RepoCache::BlobPath(const std::string& hash) const { return folder_ / "blobs" / hash; }

fs::path RepoCache::PartialBlobPath(const std::string& hash) const {
  return BlobPath(hash + ".incomplete");
}

std::optional<std::string> RepoCache::FindCommit(const std::string& revision) const {
  if (IsSha1(revision)) return revision;
  std::string commit = ReadTextFile(folder_ / "refs" / revision).value_or("");
  absl::StripAsciiWhitespace(&commit);
  return IsSha1(commit) ? std::optional(commit) : std::nullopt;
}

absl::Status RepoCache::RecordCommit(const std::string& revision, const std::string& commit) const {
  if (IsSha1(revision) || FindCommit(revision) == commit) return absl::OkStatus();
  const fs::path ref = folder_ / "refs" / revision;
  RETURN_IF_ERROR(MakeFolders(ref.parent_path()));
  return WriteFileAtomically(ref, commit);
}

absl::Status RepoCache::PrepareForWriting() const {
  RETURN_IF_ERROR(MakeFolders(folder_ / "blobs"));
  return MakeFolders(locks_);
}

absl::StatusOr<UniqueFd> RepoCache::TryLock(const std::string& hash) const {
  const fs::path path = locks_ / (hash + ".lock");
  constexpr mode_t kGroupWritable = 0664;
  UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kGroupWritable));
  if (!file) return CacheError("create", path);
  fchmod(file.get(), kGroupWritable);  // Despite the umask. Only its owner can, or needs to.
  if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) {
    // A holder may delete the file as it lets go, and a lock on that one excludes nobody.
    return IsOpenAs(path, file) ? std::move(file) : UniqueFd();
  }
  if (errno == EWOULDBLOCK) return UniqueFd();
  // Some cluster file systems have no locks. That costs bandwidth only: see PartialBlob.
  if (errno == ENOSYS || errno == ENOLCK || errno == EOPNOTSUPP) return file;
  return CacheError("lock", path);
}

Snapshot::Snapshot(const RepoCache& cache, std::string commit)
    : cache_(cache), commit_(std::move(commit)), folder_(cache.folder() / "snapshots" / commit_) {}

bool Snapshot::Has(const std::string& file) const { return FileBytes(folder_ / file).has_value(); }

absl::Status Snapshot::Link(const std::string& file, const std::string& hash) const {
  const fs::path link = folder_ / file;
  const fs::path target = cache_.BlobPath(hash).lexically_relative(link.parent_path());
  std::error_code error;
  if (fs::read_symlink(link, error) == target) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFolders(link.parent_path()));
  unlink(link.c_str());
  if (symlink(target.c_str(), link.c_str()) == 0 || errno == EEXIST) return absl::OkStatus();
  return CacheError("create the link", link);
}

std::optional<FileNames> Snapshot::CachedListing() const {
  return ReadCachedListing(cache_.folder() / "trees" / (commit_ + ".json"));
}

bool Snapshot::IsMarkedAbsent(const std::string& file) const {
  return FileBytes(AbsenceMarker(file)).has_value();
}

absl::Status Snapshot::MarkAbsent(const std::string& file) const {
  const fs::path marker = AbsenceMarker(file);
  RETURN_IF_ERROR(MakeFolders(marker.parent_path()));
  const UniqueFd created(open(marker.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0666));
  return created ? absl::OkStatus() : CacheError("create", marker);
}

fs::path Snapshot::AbsenceMarker(const std::string& file) const {
  return cache_.folder() / ".no_exist" / commit_ / file;
}

std::optional<int64_t> FileBytes(const fs::path& path) {
  std::error_code error;
  const int64_t bytes = fs::file_size(path, error);
  return error ? std::nullopt : std::optional(bytes);
}

absl::Status CacheError(absl::string_view action, const fs::path& path) {
  const bool full = errno == ENOSPC || errno == EDQUOT;
  const absl::Status error = FileError(action, path);
  const absl::string_view way_out =
      full ? "free some space and run again to resume, or set HF_HUB_CACHE to a larger disk"
           : "set HF_HUB_CACHE to a folder that you can write";
  return absl::Status(full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kInternal,
                      absl::StrCat(error.message(), "; ", way_out));
}

}  // namespace lockstep::hub
