// Headers and indexes go through simdjson: they can list a hundred thousand tensors, and it lets
// us see a name that occurs twice.
#include "worker/checkpoint/safetensors.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>
#include <utility>

#include <absl/strings/str_join.h>
#include <glog/logging.h>
#include <simdjson.h>

#include "worker/base/quote.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are read as they are stored");

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr size_t kMaxDimensions = 16;

std::optional<int> ElementBits(absl::string_view dtype) {
  static constexpr std::pair<absl::string_view, int> kBits[] = {
      {"BF16", 16},       {"F16", 16},        {"F32", 32},    {"F64", 64},    {"C64", 64},
      {"BOOL", 8},        {"U8", 8},          {"I8", 8},      {"U16", 16},    {"I16", 16},
      {"U32", 32},        {"I32", 32},        {"U64", 64},    {"I64", 64},    {"F4", 4},
      {"F6_E2M3", 6},     {"F6_E3M2", 6},     {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8},
      {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
  };
  for (const auto& [name, bits] : kBits) {
    if (name == dtype) return bits;
  }
  return std::nullopt;
}

// A short list of integers that are not negative.
std::optional<std::vector<int64_t>> ParseCounts(simdjson::dom::element entry, const char* key) {
  simdjson::dom::array list;
  if (entry[key].get(list) != simdjson::SUCCESS || list.size() > kMaxDimensions)
    return std::nullopt;
  std::vector<int64_t> counts;
  for (const simdjson::dom::element item : list) {
    int64_t count = 0;
    if (item.get(count) != simdjson::SUCCESS || count < 0) return std::nullopt;
    counts.push_back(count);
  }
  return counts;
}

absl::StatusOr<StoredTensor> ParseEntry(simdjson::dom::element entry, int64_t data_offset) {
  std::string_view dtype;
  const auto shape = ParseCounts(entry, "shape");
  const auto offsets = ParseCounts(entry, "data_offsets");
  if (entry["dtype"].get(dtype) != simdjson::SUCCESS || !shape || !offsets ||
      offsets->size() != 2) {
    return InvalidArgument("lacks a valid dtype, shape or data_offsets");
  }
  StoredTensor tensor{.dtype = std::string(dtype), .shape = *shape};
  const std::optional<int> element_bits = ElementBits(tensor.dtype);
  if (!element_bits) return InvalidArgument("has the unknown dtype ", Quoted(tensor.dtype));

  int64_t bits = *element_bits;
  bool overflow = false;
  for (const int64_t extent : tensor.shape) overflow |= __builtin_mul_overflow(bits, extent, &bits);
  overflow |= __builtin_add_overflow(data_offset, offsets->front(), &tensor.file_offset);
  tensor.num_bytes = offsets->back() - offsets->front();
  if (overflow || bits % 8 != 0 || bits / 8 != tensor.num_bytes) {
    return InvalidArgument("is ", tensor.dtype, " ", FormatShape(tensor.shape),
                           ", which does not fit its data_offsets ", FormatShape(*offsets));
  }
  return tensor;
}

absl::StatusOr<SafetensorsFile::Tensors> ParseHeader(const std::string& header) {
  simdjson::dom::parser parser;
  simdjson::dom::object entries;
  if (parser.parse(header).get(entries) != simdjson::SUCCESS) {
    return InvalidArgument("its header is not a JSON object");
  }
  SafetensorsFile::Tensors tensors;
  for (const auto [key, entry] : entries) {
    if (key == "__metadata__") continue;
    const std::string name(key);
    absl::StatusOr<StoredTensor> tensor = ParseEntry(entry, kLengthBytes + header.size());
    if (!tensor.ok()) {
      return InvalidArgument("tensor ", Quoted(name), " ", tensor.status().message());
    }
    if (!tensors.emplace(name, *std::move(tensor)).second) {
      return InvalidArgument("tensor ", Quoted(name), " is listed twice");
    }
  }
  return tensors;
}

absl::Status CheckCoverage(const SafetensorsFile::Tensors& tensors, int64_t data_offset,
                           int64_t file_bytes) {
  std::vector<const SafetensorsFile::Tensors::value_type*> in_file_order;
  for (const auto& entry : tensors) in_file_order.push_back(&entry);
  std::ranges::sort(in_file_order, {}, [](const auto* entry) {
    return std::pair(entry->second.file_offset, entry->second.num_bytes);
  });
  int64_t covered = data_offset;
  for (const auto* entry : in_file_order) {
    const auto& [name, tensor] = *entry;
    if (tensor.file_offset != covered) {
      return InvalidArgument("tensor ", Quoted(name),
                             tensor.file_offset < covered ? " overlaps another" : " follows a gap");
    }
    covered += tensor.num_bytes;
    if (covered > file_bytes) {
      return InvalidArgument("it is truncated at ", file_bytes, " bytes, and tensor ", Quoted(name),
                             " ends at ", covered);
    }
  }
  if (covered == file_bytes) return absl::OkStatus();
  return InvalidArgument(file_bytes - covered, " bytes follow the last tensor");
}

absl::Status Damaged(const std::filesystem::path& path, absl::string_view reason) {
  return InvalidArgument(path.string(), " is not a valid safetensors file: ", reason,
                         "; download or copy it again");
}

}  // namespace

int StoredTensor::element_bytes() const { return (ElementBits(dtype).value() + 7) / 8; }

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::filesystem::path& path) {
  SafetensorsFile file;
  file.path_ = path;
  file.fd_ = UniqueFd(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat info{};
  if (!file.fd_ || fstat(file.fd_.get(), &info) != 0) return FileError("read", path);

  ASSIGN_OR_RETURN(const std::string header, file.ReadHeader(info.st_size));
  absl::StatusOr<Tensors> tensors = ParseHeader(header);
  const absl::Status status =
      tensors.ok() ? CheckCoverage(*tensors, kLengthBytes + header.size(), info.st_size)
                   : tensors.status();
  if (!status.ok()) return Damaged(path, status.message());
  file.tensors_ = *std::move(tensors);
  return file;
}

absl::StatusOr<std::string> SafetensorsFile::ReadHeader(int64_t file_bytes) const {
  constexpr absl::string_view kLfsPointer = "version https://git-lfs";
  std::string start(std::min<int64_t>(file_bytes, kLfsPointer.size()), '\0');
  RETURN_IF_ERROR(ReadAt(0, std::as_writable_bytes(std::span(start))));
  if (start == kLfsPointer) {
    return InvalidArgument(path_.string(), " is a Git LFS pointer, not the weights; run ",
                           "`git lfs pull` in its repository");
  }
  if (file_bytes < kLengthBytes) {
    return Damaged(path_, absl::StrCat("it is truncated at ", file_bytes, " bytes"));
  }
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, start.data(), kLengthBytes);
  if (header_bytes > kMaxHeaderBytes) {
    return Damaged(path_, absl::StrCat("it claims a header of ", header_bytes,
                                       " bytes, over the limit of ", kMaxHeaderBytes));
  }
  if (std::cmp_greater(header_bytes, file_bytes - kLengthBytes)) {
    return Damaged(path_, absl::StrCat("it is truncated at ", file_bytes,
                                       " bytes, inside a header of ", header_bytes));
  }
  std::string header(header_bytes, '\0');
  RETURN_IF_ERROR(ReadAt(kLengthBytes, std::as_writable_bytes(std::span(header))));
  return header;
}

const StoredTensor* SafetensorsFile::Find(absl::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

absl::Status SafetensorsFile::Read(const StoredTensor& tensor, int64_t offset,
                                   std::span<std::byte> out) const {
  CHECK(offset >= 0 && offset + std::ssize(out) <= tensor.num_bytes) << "read outside a tensor";
  return ReadAt(tensor.file_offset + offset, out);
}

absl::Status SafetensorsFile::ReadAt(int64_t file_offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t size = TEMP_FAILURE_RETRY(pread(fd_.get(), out.data(), out.size(), file_offset));
    if (size < 0) return FileError("read", path_);
    if (size == 0) {
      return absl::DataLossError(absl::StrCat(path_.string(), " was truncated while it was open"));
    }
    file_offset += size;
    out = out.subspan(size);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::map<std::string, std::string>> ReadSafetensorsIndex(
    const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  simdjson::dom::parser parser;
  simdjson::dom::object weight_map;
  if (parser.parse(text)["weight_map"].get(weight_map) != simdjson::SUCCESS) {
    return InvalidArgument(path.string(), " is not a JSON object with a weight_map");
  }
  std::map<std::string, std::string> shards;
  for (const auto [key, value] : weight_map) {
    const std::string name(key);
    std::string_view shard;
    if (value.get(shard) != simdjson::SUCCESS) {
      return InvalidArgument(path.string(), " gives no file name for ", Quoted(name));
    }
    shards[name] = shard;
  }
  return shards;
}

std::string FormatShape(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace lockstep
