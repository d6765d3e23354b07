#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>
#include <openssl/types.h>

#include "worker/base/file.h"
#include "worker/checkpoint/hub/cache.h"

namespace lockstep::hub {

// What identifies a file's content.
struct BlobId {
  std::string hash;  // SHA-256, or git's SHA-1.
  int64_t bytes = 0;
};

// A blob on its way into the cache, hashed as it arrives. The file is a prefix of the content at
// every moment, so the process may be killed at any. Each writer keeps its own offset, so two that
// no lock separates write the same bytes to the same places.
class PartialBlob {
 public:
  // Takes up what an earlier attempt left.
  static absl::StatusOr<PartialBlob> Open(const RepoCache& cache, const BlobId& id);

  int64_t offset() const { return offset_; }

  // DataLoss if that makes it too long.
  absl::Status Append(absl::string_view bytes);

  // Both go back to offset 0. Discard also empties the file, for when its content is wrong.
  absl::Status Rewind();
  absl::Status Discard();

  // Gives the file its final name, or returns DataLoss if its hash is wrong.
  absl::Status Publish();

 private:
  PartialBlob(const RepoCache& cache, BlobId id);

  absl::Status HashExistingBytes();
  void Hash(absl::string_view bytes);

  BlobId id_;
  std::filesystem::path path_;
  std::filesystem::path final_path_;
  UniqueFd file_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> digest_;
  int64_t offset_ = 0;
};

}  // namespace lockstep::hub
