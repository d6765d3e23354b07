#include "worker/checkpoint/pytorch/zip.h"

#include <algorithm>
#include <utility>

#include <absl/strings/match.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"
#include "worker/checkpoint/pytorch/little_endian.h"

namespace lockstep::pytorch {
namespace {

constexpr uint64_t kMaxDirectoryBytes = 16 << 20;
constexpr uint64_t kMaxCommentBytes = 0xffff;
constexpr uint64_t kSeeZip64 = 0xffff'ffff;

struct Field {
  size_t offset;
  size_t size;

  uint64_t Of(absl::string_view record) const {
    return LittleEndian(absl::ClippedSubstr(record, offset, size));
  }
};

// The fixed part of a kind of record.
struct Record {
  absl::string_view signature;
  size_t size;

  bool Starts(absl::string_view bytes) const {
    return bytes.size() >= size && absl::StartsWith(bytes, signature);
  }
};

// In the order of the file: one before each member, one for each in the directory, and the end.
constexpr struct : Record {
  Field name_bytes{26, 2}, extra_bytes{28, 2};
} kLocalHeader{{kZipSignature, 30}};

constexpr struct : Record {
  Field flags{8, 2}, method{10, 2}, compressed_bytes{20, 4}, num_bytes{24, 4}, name_bytes{28, 2},
      extra_bytes{30, 2}, comment_bytes{32, 2}, header_offset{42, 4};
} kEntry{{"PK\1\2", 46}};

constexpr struct : Record {
  Field directory_bytes{40, 8}, directory_offset{48, 8};
} kEnd64{{"PK\6\6", 56}};

constexpr struct : Record {
  Field end_offset{8, 8};
} kEnd64Locator{{"PK\6\7", 20}};

constexpr struct : Record {
  Field directory_bytes{12, 4}, directory_offset{16, 4};
} kEnd{{"PK\5\6", 22}};

absl::Status BadDirectory() { return InvalidArgument("its zip directory is damaged"); }

absl::StatusOr<std::string> ReadDirectory(const BinaryFile& file) {
  constexpr int64_t kTailBytes = kEnd64Locator.size + kEnd.size + kMaxCommentBytes;
  ASSIGN_OR_RETURN(const std::string text,
                   file.ReadUpTo(std::max<int64_t>(file.size() - kTailBytes, 0), kTailBytes));
  const absl::string_view tail = text;
  const size_t at = tail.rfind(kEnd.signature, tail.size() - kEnd.size);
  if (at == tail.npos || !kEnd.Starts(tail.substr(at))) {
    return InvalidArgument("it is truncated at ", file.size(), " bytes, before the zip's end");
  }
  uint64_t num_bytes = kEnd.directory_bytes.Of(tail.substr(at));
  uint64_t offset = kEnd.directory_offset.Of(tail.substr(at));

  const absl::string_view locator = absl::ClippedSubstr(tail, at - kEnd64Locator.size);
  if (kEnd64Locator.Starts(locator)) {
    ASSIGN_OR_RETURN(const std::string end,
                     file.ReadUpTo(kEnd64Locator.end_offset.Of(locator), kEnd64.size));
    if (!kEnd64.Starts(end)) return BadDirectory();
    num_bytes = kEnd64.directory_bytes.Of(end);
    offset = kEnd64.directory_offset.Of(end);
  }
  if (num_bytes > kMaxDirectoryBytes) {
    return InvalidArgument("it claims a zip directory of ", num_bytes, " bytes, over the limit of ",
                           kMaxDirectoryBytes);
  }
  ASSIGN_OR_RETURN(std::string directory, file.ReadUpTo(offset, num_bytes));
  if (directory.size() != num_bytes) return BadDirectory();
  return directory;
}

// Of an entry's extra fields, the one with the numbers that outgrew 32 bits. May be empty.
absl::string_view FindWideNumbers(absl::string_view extra) {
  constexpr Field kId{0, 2}, kSize{2, 2};
  constexpr uint64_t kZip64Id = 1;
  while (!extra.empty() && kId.Of(extra) != kZip64Id) {
    extra = absl::ClippedSubstr(extra, 4 + kSize.Of(extra));
  }
  return absl::ClippedSubstr(extra, 4, kSize.Of(extra));
}

}  // namespace

absl::StatusOr<ZipDirectory> ZipDirectory::Read(const BinaryFile& file) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadDirectory(file));
  ZipDirectory directory(file);
  for (absl::string_view records = bytes; !records.empty();) {
    RETURN_IF_ERROR(directory.AddMember(records));
  }
  return directory;
}

absl::Status ZipDirectory::AddMember(absl::string_view& records) {
  const absl::string_view entry = records;
  const size_t name_end = kEntry.size + kEntry.name_bytes.Of(entry);
  const size_t extra_end = name_end + kEntry.extra_bytes.Of(entry);
  const size_t end = extra_end + kEntry.comment_bytes.Of(entry);
  if (!kEntry.Starts(entry) || end > entry.size()) return BadDirectory();
  records.remove_prefix(end);

  uint64_t num_bytes = kEntry.num_bytes.Of(entry);
  uint64_t compressed_bytes = kEntry.compressed_bytes.Of(entry);
  uint64_t header_offset = kEntry.header_offset.Of(entry);
  absl::string_view wide = FindWideNumbers(entry.substr(name_end, extra_end - name_end));
  for (uint64_t* number : {&num_bytes, &compressed_bytes, &header_offset}) {
    if (*number != kSeeZip64) continue;
    if (wide.size() < sizeof(uint64_t)) return BadDirectory();
    *number = LittleEndian(wide.substr(0, sizeof(uint64_t)));
    wide.remove_prefix(sizeof(uint64_t));
  }

  constexpr uint64_t kEncrypted = 1;
  const bool is_plain = kEntry.method.Of(entry) == 0 && (kEntry.flags.Of(entry) & kEncrypted) == 0;
  if (is_plain && compressed_bytes != num_bytes) return BadDirectory();
  const absl::string_view path = entry.substr(kEntry.size, name_end - kEntry.size);
  const absl::string_view name = path.substr(path.find('/') + 1);
  if (!members_.emplace(name, Member{is_plain, num_bytes, header_offset}).second) {
    return InvalidArgument("its zip holds ", Quoted(name), " twice");
  }
  return absl::OkStatus();
}

absl::StatusOr<Interval> ZipDirectory::Locate(absl::string_view name) const {
  const auto found = members_.find(name);
  if (found == members_.end()) return InvalidArgument("its zip lacks ", Quoted(name));
  const Member& member = found->second;
  if (!member.is_plain) {
    return absl::UnimplementedError(
        absl::StrCat("its zip holds ", Quoted(name), " compressed or encrypted"));
  }
  // The extra fields here are not those in the directory: they pad the data to an alignment.
  ASSIGN_OR_RETURN(const std::string header,
                   file_->ReadUpTo(member.header_offset, kLocalHeader.size));
  if (!kLocalHeader.Starts(header)) return BadDirectory();
  const int64_t begin = member.header_offset + kLocalHeader.size +
                        kLocalHeader.name_bytes.Of(header) + kLocalHeader.extra_bytes.Of(header);
  if (std::cmp_greater(member.num_bytes, file_->size() - begin)) return BadDirectory();
  return Interval{begin, begin + static_cast<int64_t>(member.num_bytes)};
}

}  // namespace lockstep::pytorch
