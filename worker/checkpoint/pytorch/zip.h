// Where the members of a zip archive lie, so that they can be read in place, by many threads and a
// slice at a time. Libraries keep that to themselves.
#pragma once

#include <cstdint>
#include <string>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "worker/checkpoint/tensor_file.h"

namespace lockstep::pytorch {

inline constexpr absl::string_view kZipSignature = "PK\3\4";

// Errors are as PickleReader's.
class ZipDirectory {
 public:
  // `file` must outlive the result.
  static absl::StatusOr<ZipDirectory> Read(const BinaryFile& file);

  // torch.save puts everything in one folder of any name. Names here are relative to that.
  bool Has(absl::string_view name) const { return members_.contains(name); }
  absl::StatusOr<Interval> Locate(absl::string_view name) const;

 private:
  struct Member {
    bool is_plain;  // Neither compressed nor encrypted.
    uint64_t num_bytes;
    uint64_t header_offset;
  };

  explicit ZipDirectory(const BinaryFile& file) : file_(&file) {}

  // Consumes the first record.
  absl::Status AddMember(absl::string_view& records);

  const BinaryFile* file_;
  absl::flat_hash_map<std::string, Member> members_;
};

}  // namespace lockstep::pytorch
