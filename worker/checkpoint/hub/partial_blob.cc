#include "worker/checkpoint/hub/partial_blob.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <utility>

#include <absl/strings/escaping.h>
#include <glog/logging.h>
#include <openssl/evp.h>

#include "worker/base/pulse.h"
#include "worker/base/status.h"
#include "worker/checkpoint/hub/names.h"

namespace lockstep::hub {

PartialBlob::PartialBlob(const RepoCache& cache, BlobId id)
    : id_(std::move(id)),
      path_(cache.PartialBlobPath(id_.hash)),
      final_path_(cache.BlobPath(id_.hash)),
      digest_(CHECK_NOTNULL(EVP_MD_CTX_new()), EVP_MD_CTX_free) {}

absl::StatusOr<PartialBlob> PartialBlob::Open(const RepoCache& cache, const BlobId& id) {
  PartialBlob blob(cache, id);
  blob.file_ = UniqueFd(open(blob.path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!blob.file_) return CacheError("write", blob.path_);
  RETURN_IF_ERROR(blob.Rewind());
  RETURN_IF_ERROR(blob.HashExistingBytes());
  return blob;
}

absl::Status PartialBlob::HashExistingBytes() {
  const int64_t existing_bytes = FileBytes(path_).value_or(0);
  if (existing_bytes > id_.bytes) return Discard();
  std::array<char, 1 << 16> buffer;
  while (offset_ < existing_bytes) {
    const size_t wanted = std::min<int64_t>(buffer.size(), existing_bytes - offset_);
    const ssize_t size = TEMP_FAILURE_RETRY(read(file_.get(), buffer.data(), wanted));
    if (size < 0) return CacheError("read", path_);
    if (size == 0) break;
    Hash(absl::string_view(buffer.data(), size));
    process_pulse.Beat();
    offset_ += size;
  }
  return absl::OkStatus();
}

absl::Status PartialBlob::Append(absl::string_view bytes) {
  if (std::ssize(bytes) > id_.bytes - offset_) {
    return absl::DataLossError(absl::StrCat("it is longer than its ", id_.bytes, " bytes"));
  }
  if (!WriteAll(file_.get(), bytes)) return CacheError("write", path_);
  Hash(bytes);
  offset_ += std::ssize(bytes);
  return absl::OkStatus();
}

absl::Status PartialBlob::Rewind() {
  if (lseek(file_.get(), 0, SEEK_SET) != 0) return CacheError("write", path_);
  offset_ = 0;
  const bool git_object = IsSha1(id_.hash);
  CHECK(EVP_DigestInit_ex(digest_.get(), git_object ? EVP_sha1() : EVP_sha256(), nullptr));
  if (git_object) Hash(absl::StrCat("blob ", id_.bytes) + '\0');
  return absl::OkStatus();
}

absl::Status PartialBlob::Discard() {
  return ftruncate(file_.get(), 0) == 0 ? Rewind() : CacheError("write", path_);
}

absl::Status PartialBlob::Publish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest;
  unsigned size = 0;
  CHECK(EVP_DigestFinal_ex(digest_.get(), digest.data(), &size));
  const std::string hash = absl::BytesToHexString(std::string(&digest[0], &digest[0] + size));
  if (hash != id_.hash) {
    return absl::DataLossError(absl::StrCat("its hash is ", hash, ", not ", id_.hash));
  }
  // Nobody checks a blob again, so it must not be possible for the name to outlast the content.
  if (fdatasync(file_.get()) != 0) return CacheError("write", path_);
  // Where another writer finished first, `path_` is gone or belongs to a third.
  const auto published = [&] { return FileBytes(final_path_) == id_.bytes; };
  if (published() || std::rename(path_.c_str(), final_path_.c_str()) == 0) return absl::OkStatus();
  const absl::Status error = CacheError("write", final_path_);
  return published() ? absl::OkStatus() : error;
}

void PartialBlob::Hash(absl::string_view bytes) {
  CHECK(EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size()));
}

}  // namespace lockstep::hub
