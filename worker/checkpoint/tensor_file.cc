#include "worker/checkpoint/tensor_file.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include <absl/strings/str_join.h>
#include <glog/logging.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are read as they are stored");

// One dimension of a strided copy. Steps are in bytes.
struct Walk {
  int64_t count;
  int64_t file_step;
  int64_t out_step;

  int64_t reach() const { return (count - 1) * file_step; }
};

// Copies a grid of elements, with any strides, in few reads and a bounded buffer.
class Gatherer {
 public:
  Gatherer(const BinaryFile& file, int element_bytes)
      : file_(file), element_bytes_(element_bytes) {}

  // Halves the grid until a single read can cover it without much waste.
  absl::Status Copy(int64_t offset, Walk outer, Walk inner, std::byte* out) {
    if (outer.count == 1 || (inner.count > 1 && inner.file_step > outer.file_step)) {
      std::swap(outer, inner);
    }
    const int64_t span = outer.reach() + inner.reach() + element_bytes_;
    const int64_t wanted = outer.count * inner.count * element_bytes_;
    if (span > std::min(2 * wanted + kFreeBytes, kMaxBufferBytes)) {
      Walk half = outer;
      half.count /= 2;
      RETURN_IF_ERROR(Copy(offset, half, inner, out));
      outer.count -= half.count;
      return Copy(offset + half.count * half.file_step, outer, inner,
                  out + half.count * half.out_step);
    }
    buffer_.resize(span);
    RETURN_IF_ERROR(file_.Read(offset, buffer_));
    for (int64_t i = 0; i < outer.count; ++i) {
      for (int64_t j = 0; j < inner.count; ++j) {
        std::memcpy(out + i * outer.out_step + j * inner.out_step,
                    &buffer_[i * outer.file_step + j * inner.file_step], element_bytes_);
      }
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kFreeBytes = 4096;  // Reading these costs about as much as a call.
  static constexpr int64_t kMaxBufferBytes = 1 << 18;

  const BinaryFile& file_;
  const int element_bytes_;
  std::vector<std::byte> buffer_;
};

absl::Status ReadStrided(const BinaryFile& file, const StoredTensor& tensor, Interval rows,
                         Interval columns, std::byte* out) {
  const int element_bytes = tensor.element_bytes();
  const bool is_vector = tensor.shape.size() == 1;
  const int row_axis = is_vector ? 0 : tensor.shape.size() - 2;
  const int64_t column_step = is_vector ? 0 : tensor.strides.back() * element_bytes;
  const int64_t row_bytes = columns.size() * element_bytes;
  Gatherer gatherer(file, element_bytes);
  // Rows are evenly spaced only until the axis before theirs advances.
  for (int64_t row = rows.begin, count = 0; row < rows.end; row += count) {
    count = std::min(rows.end - row, tensor.shape[row_axis] - row % tensor.shape[row_axis]);
    int64_t offset = tensor.file_offset + columns.begin * column_step;
    for (int64_t axis = row_axis, rest = row; axis >= 0; rest /= tensor.shape[axis--]) {
      offset += rest % tensor.shape[axis] * tensor.strides[axis] * element_bytes;
    }
    RETURN_IF_ERROR(gatherer.Copy(
        offset, {count, tensor.strides[row_axis] * element_bytes, row_bytes},
        {columns.size(), column_step, element_bytes}, out + (row - rows.begin) * row_bytes));
  }
  return absl::OkStatus();
}

}  // namespace

int StoredTensor::element_bytes() const { return (ElementBits(dtype).value() + 7) / 8; }

const StoredTensor* TensorFile::Find(absl::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

absl::Status TensorFile::Read(const StoredTensor& tensor, int64_t offset,
                              std::span<std::byte> out) const {
  const int64_t end = offset + std::ssize(out);
  CHECK(offset >= 0 && end <= tensor.num_bytes) << "read outside a tensor";
  if (tensor.strides.empty()) return file_.Read(tensor.file_offset + offset, out);

  const int64_t row_bytes = tensor.num_columns() * tensor.element_bytes();
  const Interval rows = {offset / row_bytes, (end + row_bytes - 1) / row_bytes};
  std::vector<std::byte> whole_rows(rows.size() * row_bytes);
  RETURN_IF_ERROR(ReadSlice(tensor, rows, {0, tensor.num_columns()}, whole_rows.data()));
  std::copy_n(whole_rows.begin() + offset % row_bytes, out.size(), out.begin());
  return absl::OkStatus();
}

absl::Status TensorFile::ReadSlice(const StoredTensor& tensor, Interval rows, Interval columns,
                                   std::byte* out) const {
  if (rows.size() == 0 || columns.size() == 0) return absl::OkStatus();
  const int64_t element_bytes = tensor.element_bytes();
  const int64_t width = tensor.num_columns();
  CHECK(rows.begin >= 0 && rows.end * width * element_bytes <= tensor.num_bytes &&
        columns.begin >= 0 && columns.end <= width)
      << "read outside a tensor";
  if (!tensor.strides.empty()) return ReadStrided(file_, tensor, rows, columns, out);

  // Whole rows adjoin in the file, and make a single read.
  const int64_t rows_per_read = columns.size() == width ? rows.size() : 1;
  const size_t read_bytes = element_bytes * rows_per_read * columns.size();
  for (int64_t row = rows.begin; row < rows.end; row += rows_per_read, out += read_bytes) {
    const int64_t offset = (row * width + columns.begin) * element_bytes;
    RETURN_IF_ERROR(file_.Read(tensor.file_offset + offset, {out, read_bytes}));
  }
  return absl::OkStatus();
}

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

std::string FormatShape(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace lockstep
