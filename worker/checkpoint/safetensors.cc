// Headers go through simdjson: they can list a hundred thousand tensors, and it lets
// us see a name that occurs twice.
#include "worker/checkpoint/safetensors.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <simdjson.h>

#include "worker/base/quote.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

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

absl::StatusOr<TensorFile::Tensors> ParseHeader(const std::string& header) {
  simdjson::dom::parser parser;
  simdjson::dom::object entries;
  if (parser.parse(header).get(entries) != simdjson::SUCCESS) {
    return InvalidArgument("its header is not a JSON object");
  }
  TensorFile::Tensors tensors;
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

absl::Status CheckCoverage(const TensorFile::Tensors& tensors, int64_t data_offset,
                           int64_t file_bytes) {
  std::vector<const TensorFile::Tensors::value_type*> in_file_order;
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

absl::StatusOr<std::string> ReadHeader(const BinaryFile& file) {
  if (file.size() < kLengthBytes) {
    return Damaged(file.path(), absl::StrCat("it is truncated at ", file.size(), " bytes"));
  }
  uint64_t header_bytes = 0;
  RETURN_IF_ERROR(file.Read(0, std::as_writable_bytes(std::span(&header_bytes, 1))));
  if (header_bytes > kMaxHeaderBytes) {
    return Damaged(file.path(), absl::StrCat("it claims a header of ", header_bytes,
                                             " bytes, over the limit of ", kMaxHeaderBytes));
  }
  if (std::cmp_greater(header_bytes, file.size() - kLengthBytes)) {
    return Damaged(file.path(), absl::StrCat("it is truncated at ", file.size(),
                                             " bytes, inside a header of ", header_bytes));
  }
  return file.ReadUpTo(kLengthBytes, header_bytes);
}

}  // namespace

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(BinaryFile file, BinaryFile::Open(path));
  ASSIGN_OR_RETURN(const std::string header, ReadHeader(file));
  absl::StatusOr<Tensors> tensors = ParseHeader(header);
  const absl::Status status =
      tensors.ok() ? CheckCoverage(*tensors, kLengthBytes + header.size(), file.size())
                   : tensors.status();
  if (!status.ok()) return Damaged(path, status.message());
  return SafetensorsFile(std::move(file), *std::move(tensors));
}

}  // namespace lockstep
