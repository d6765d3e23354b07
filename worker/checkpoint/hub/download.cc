#include "worker/checkpoint/hub/download.h"

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <map>
#include <system_error>
#include <thread>
#include <utility>

#include <absl/time/clock.h>

#include "worker/base/pulse.h"
#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/checkpoint/hub/partial_blob.h"
#include "worker/checkpoint/hub/progress.h"

namespace lockstep::hub {
namespace {

constexpr int kMaxConnections = 4;
constexpr absl::Duration kLockPollInterval = absl::Milliseconds(20);
constexpr absl::Duration kSilentWait = absl::Seconds(1);

struct WantedFile {
  std::string name;
  BlobId blob;
};

bool HasBlob(const RepoCache& cache, const BlobId& blob) {
  return FileBytes(cache.BlobPath(blob.hash)) == blob.bytes;
}

absl::Status CheckDiskSpace(const RepoCache& cache, const std::vector<WantedFile>& files) {
  // Free space first, and a partial blob before the finished one: whatever another process
  // fetches meanwhile must not count as both used and needed.
  std::error_code error;
  const std::filesystem::space_info disk = std::filesystem::space(cache.BlobPath(""), error);
  if (error || disk.capacity == 0) return absl::OkStatus();  // Object stores report no size.
  std::map<std::string, int64_t> missing_bytes;              // Two files may share a blob.
  for (const auto& [name, blob] : files) {
    const int64_t partial_bytes = FileBytes(cache.PartialBlobPath(blob.hash)).value_or(0);
    if (HasBlob(cache, blob)) continue;
    missing_bytes[blob.hash] = std::max<int64_t>(blob.bytes - partial_bytes, 0);
  }
  int64_t needed_bytes = 0;
  for (const auto& [hash, bytes] : missing_bytes) needed_bytes += bytes;
  if (std::cmp_less_equal(needed_bytes, disk.available)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the download needs ", FormatBytes(needed_bytes), " but the disk of ",
      cache.folder().string(), " has ", FormatBytes(static_cast<int64_t>(disk.available)),
      " free; free some space, or set HF_HUB_CACHE to a larger disk"));
}

// Threads take files from one list until it ends or one of them fails.
class Batch {
 public:
  Batch(const Snapshot& snapshot, const std::vector<WantedFile>& files, Progress& progress)
      : snapshot_(snapshot), files_(files), progress_(progress) {}

  absl::Status Run(HubClient& client) {
    std::vector<std::thread> threads;
    for (int i = 1; i < std::min<int64_t>(kMaxConnections, std::ssize(files_)); ++i) {
      threads.emplace_back([&] {
        HubClient own_client(client.environment(), client.repo());
        Work(own_client);
      });
    }
    Work(client);
    for (std::thread& thread : threads) thread.join();
    return first_error_;
  }

 private:
  void Work(HubClient& client) {
    for (int index = next_++; index < std::ssize(files_) && !failed_; index = next_++) {
      const absl::Status status = Place(client, index);
      if (!status.ok() && !failed_.exchange(true)) first_error_ = status;
    }
  }

  absl::Status Place(HubClient& client, int index) {
    const auto& [name, blob] = files_[index];
    ASSIGN_OR_RETURN(const UniqueFd lock, Lock(blob.hash));
    if (!HasBlob(snapshot_.cache(), blob)) RETURN_IF_ERROR(Fetch(client, index));
    progress_.Update(index, blob.bytes);
    return snapshot_.Link(name, blob.hash);
  }

  // Has no deadline: the holder may need hours, and its lock ends when it does.
  absl::StatusOr<UniqueFd> Lock(const std::string& hash) {
    const absl::Time start = absl::Now();
    while (!failed_) {
      ASSIGN_OR_RETURN(UniqueFd lock, snapshot_.cache().TryLock(hash));
      if (lock) return lock;
      if (absl::Now() - start > kSilentWait) progress_.NoteWaiting();
      process_pulse.Beat();
      absl::SleepFor(kLockPollInterval);
    }
    return absl::CancelledError();
  }

  absl::Status Fetch(HubClient& client, int index) {
    const WantedFile& file = files_[index];
    ASSIGN_OR_RETURN(PartialBlob partial, PartialBlob::Open(snapshot_.cache(), file.blob));
    const auto on_bytes = [&](int64_t received_bytes) {
      progress_.Update(index, partial.offset(), received_bytes);
      return failed_ ? absl::CancelledError() : absl::OkStatus();
    };
    // A wrong hash may be the fault of what an earlier run left, so try once more from nothing.
    absl::Status status;
    for (int attempt = 0; attempt < 2; ++attempt) {
      status = client.Download(snapshot_.commit(), file.name, file.blob.bytes, partial, on_bytes);
      if (status.ok()) status = partial.Publish();
      if (!absl::IsDataLoss(status)) return status;
      RETURN_IF_ERROR(partial.Discard());
      progress_.Update(index, 0);
    }
    return absl::DataLossError(absl::StrCat(file.name, " arrived corrupt twice (", status.message(),
                                            "); check HF_ENDPOINT and any proxy"));
  }

  const Snapshot& snapshot_;
  const std::vector<WantedFile>& files_;
  Progress& progress_;
  std::atomic<int> next_ = 0;
  std::atomic<bool> failed_ = false;
  absl::Status first_error_;  // Written by the thread that sets `failed_`.
};

}  // namespace

absl::Status DownloadFiles(HubClient& client, const Snapshot& snapshot,
                           const std::vector<std::string>& files, DownloadOptions options) {
  std::vector<WantedFile> wanted;
  int64_t total_bytes = 0;
  for (const std::string& name : files) {
    if (!options.check_cached_sizes && snapshot.Has(name)) continue;
    ASSIGN_OR_RETURN(BlobId blob, client.Identify(snapshot.commit(), name));
    if (FileBytes(snapshot.folder() / name) == blob.bytes) continue;
    total_bytes += blob.bytes;
    wanted.push_back({name, std::move(blob)});
  }
  if (wanted.empty()) return absl::OkStatus();  // Without a write: the cache may be read-only.

  RETURN_IF_ERROR(snapshot.cache().PrepareForWriting());
  RETURN_IF_ERROR(CheckDiskSpace(snapshot.cache(), wanted));
  Progress progress(client.repo(), static_cast<int>(wanted.size()), total_bytes,
                    options.show_progress);
  return Batch(snapshot, wanted, progress).Run(client);
}

}  // namespace lockstep::hub
