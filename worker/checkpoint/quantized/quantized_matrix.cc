#include "worker/checkpoint/quantized/quantized_matrix.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <glog/logging.h>

#include "worker/base/status.h"

namespace lockstep {
namespace {

constexpr absl::string_view kDamaged = "; the checkpoint is damaged";

absl::Status ReadCodesInOrder(const QuantizedMatrix& matrix, Range rows, Range places,
                              uint8_t* out) {
  ASSIGN_OR_RETURN(const std::vector<int32_t> order, matrix.ReadColumnOrder());
  const std::span<const int32_t> columns = std::span(order).subspan(places.begin, places.size());
  // The columns lie all over the row, so whole rows are read, a few at a time.
  constexpr int kBatchWeights = 1 << 21;
  const int width = matrix.module.columns();
  const int batch_rows = std::min(CeilDiv(kBatchWeights, width), rows.size());
  std::vector<uint8_t> batch(int64_t{batch_rows} * width);
  for (int first = rows.begin; first < rows.end; first += batch_rows) {
    const Range part = {first, std::min(first + batch_rows, rows.end)};
    RETURN_IF_ERROR(matrix.codes(part, {0, width}, batch.data()));
    for (int64_t row = 0; row < part.size(); ++row) {
      const uint8_t* line = &batch[row * width];
      for (const int32_t column : columns) *out++ = line[column];
    }
  }
  return absl::OkStatus();
}

// Unlike std::any_of, it has no branch to keep it from being vectorized.
template <typename T>
bool Any(std::span<T> values, auto predicate) {
  uint8_t found = 0;
  for (const T value : values) found |= predicate(value);
  return found;
}

// What is wrong with a row that has been read, if anything.
const char* FindFault(const Quantization& format, const QuantizedRows& slice, int row) {
  if (Any(slice.scales(row), [](float scale) { return !std::isfinite(scale); })) {
    return "a scale that is not finite";
  }
  if (format.codes == Codes::kFp8 &&
      Any(slice.codes(row), [](uint8_t code) { return (code & 0x7f) == 0x7f; })) {
    return "an FP8 weight that is NaN";
  }
  if (!format.has_zeros &&
      Any(slice.zeros(row), [&](uint8_t zero) { return zero != format.default_zero(); })) {
    return "a zero point that its symmetric scheme does not allow";
  }
  return nullptr;
}

}  // namespace

StoredModule::StoredModule(const WeightFiles& files, std::string folder, std::string name,
                           TensorShape shape)
    : files_(files), folder_(std::move(folder)), name_(std::move(name)), shape_(shape) {}

const WeightFiles::Entry* StoredModule::Find(absl::string_view suffix) const {
  return files_.Find(absl::StrCat(name_, ".", suffix));
}

absl::StatusOr<WeightFiles::Entry> StoredModule::Get(absl::string_view suffix, DTypes dtypes,
                                                     const std::vector<int64_t>& shape) const {
  const WeightFiles::Entry* entry = Find(suffix);
  if (entry == nullptr) {
    return TensorError(suffix, "is missing from the weights, but their quantization calls for it");
  }
  const StoredTensor& tensor = *entry->tensor;
  if (std::ranges::count(dtypes, tensor.dtype) == 0) {
    return TensorError(
        suffix, absl::StrCat("is ", tensor.dtype, ", but must be ", absl::StrJoin(dtypes, " or ")));
  }
  if (tensor.shape != shape) {
    return TensorError(suffix, absl::StrCat("has shape ", FormatShape(tensor.shape),
                                            ", but the config calls for ", FormatShape(shape)));
  }
  return *entry;
}

std::optional<absl::string_view> StoredModule::FindSignOfQuantization() const {
  for (const absl::string_view suffix :
       {"qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv",
        "weight.absmax", "weight.quant_map", "SCB"}) {
    if (Find(suffix)) return suffix;
  }
  if (const WeightFiles::Entry* weight = Find("weight")) {
    const std::string& dtype = weight->tensor->dtype;
    if (dtype == "I8" || dtype == "U8" || absl::StartsWith(dtype, "F8_")) return "weight";
  }
  return std::nullopt;
}

absl::Status StoredModule::Error(absl::string_view problem) const {
  return InvalidArgument(folder_, ": ", name_, " ", problem);
}

absl::Status StoredModule::TensorError(absl::string_view suffix, absl::string_view problem) const {
  return InvalidArgument(folder_, ": tensor ", name_, ".", suffix, " ", problem);
}

absl::Status QuantizedMatrix::AddScales(absl::string_view suffix, const std::vector<int64_t>& shape,
                                        Direction direction, int rows_per_scale) {
  ASSIGN_OR_RETURN(const auto entry, module.Get(suffix, {"F16", "BF16", "F32", "F8_E8M0"}, shape));
  const std::string& dtype = entry.tensor->dtype;
  // E8M0 is the exponent of a bf16.
  quantization.scale_dtype = dtype == "F32"   ? DType::kFloat32
                             : dtype == "F16" ? DType::kFloat16
                                              : DType::kBFloat16;
  scales = NumberGrid(entry, direction, rows_per_scale);
  return absl::OkStatus();
}

absl::StatusOr<int> QuantizedMatrix::AddBlockScales(absl::string_view suffix, int block_rows) {
  using Shape = std::vector<int64_t>;
  Shape shape = {CeilDiv(module.rows(), block_rows), num_groups()};
  if (const WeightFiles::Entry* entry = module.Find(suffix); entry && !quantization.group_size) {
    const Shape& stored = entry->tensor->shape;
    const bool is_lone = stored.empty() || stored == Shape{1} || stored == Shape{1, 1};
    if (is_lone) block_rows = module.rows();
    if (is_lone || stored == Shape{module.rows()}) shape = stored;
  }
  RETURN_IF_ERROR(AddScales(suffix, shape, Direction::kAcross, block_rows));
  return block_rows;
}

absl::Status QuantizedMatrix::AddZeros(Grid<uint8_t> grid) {
  zeros = std::move(grid);
  if (quantization.has_zeros) return absl::OkStatus();
  constexpr int kSampleRows = 64;
  std::vector<uint8_t> sample(std::min(kSampleRows, module.rows()));
  RETURN_IF_ERROR(zeros({0, static_cast<int>(sample.size())}, {0, 1}, sample.data()));
  const auto [least, greatest] = std::ranges::minmax(sample);
  quantization.has_zeros = least != greatest && quantization.is_integer();
  if (quantization.has_zeros || greatest == quantization.default_zero()) return absl::OkStatus();
  return module.Error(absl::StrCat("is symmetric, but has zero points of ", greatest, ", not ",
                                   quantization.default_zero(),
                                   "; see that the config names the format that the files are in"));
}

absl::Status QuantizedMatrix::AddGroupIndices(absl::string_view suffix, bool required) {
  if (!module.Find(suffix) && !(required && num_groups() > 1)) return absl::OkStatus();
  g_idx = std::string(suffix);
  ASSIGN_OR_RETURN(const std::vector<int32_t> order, ReadColumnOrder());
  if (std::ranges::is_sorted(order)) g_idx.clear();
  return absl::OkStatus();
}

// Sorts the columns by group, stably. Doing so again for each slice is little beside
// reading it, and keeps no memory.
absl::StatusOr<std::vector<int32_t>> QuantizedMatrix::ReadColumnOrder() const {
  CHECK(!g_idx.empty()) << module.name() << " has no column order";
  const int width = module.columns();
  ASSIGN_OR_RETURN(const WeightFiles::Entry entry, module.Get(g_idx, {"I32"}, {width}));
  ASSIGN_OR_RETURN(const std::vector<int32_t> groups, entry.ReadAll<int32_t>());
  std::vector<int32_t> order(width);
  // compressed-tensors leaves this where it has chosen no order.
  if (std::ranges::count(groups, -1) == width && g_idx == "weight_g_idx") {
    std::iota(order.begin(), order.end(), 0);
    return order;
  }
  const int group_size = quantization.group_size == 0 ? width : quantization.group_size;
  std::vector<int> sizes(num_groups());
  for (int column = 0; column < width; ++column) {
    const int32_t group = groups[column];
    if (group < 0 || group >= std::ssize(sizes)) {
      return module.TensorError(
          g_idx, absl::StrCat("puts column ", column, " in group ", group, ", but there are only ",
                              sizes.size(), kDamaged));
    }
    const int first = group * group_size;
    const int capacity = std::min(group_size, width - first);
    if (sizes[group] == capacity) {
      return module.TensorError(
          g_idx, absl::StrCat("puts more than ", capacity, " columns in group ", group,
                              "; uneven groups are not supported"));
    }
    order[first + sizes[group]++] = column;
  }
  return order;
}

absl::Status QuantizedMatrix::Read(Range rows, Range columns, QuantizedRows& out) const {
  CHECK((TensorShape{module.rows(), module.columns()}.Contains(rows, columns)))
      << "a slice lies outside its tensor";
  const Range groups = columns.size() == 0 ? Range{} : quantization.GroupsOf(columns);
  out.Resize(rows.size(), columns.size(), groups.size());
  if (rows.size() == 0 || columns.size() == 0) return absl::OkStatus();

  RETURN_IF_ERROR(g_idx.empty() ? codes(rows, columns, out.codes(0).data())
                                : ReadCodesInOrder(*this, rows, columns, out.codes(0).data()));
  RETURN_IF_ERROR(scales(rows, groups, out.scales(0).data()));
  if (zeros) RETURN_IF_ERROR(zeros(rows, groups, out.zeros(0).data()));
  for (int row = 0; row < rows.size(); ++row) {
    if (!zeros) std::ranges::fill(out.zeros(row), quantization.default_zero());
    if (const char* fault = FindFault(quantization, out, row)) {
      return module.Error(absl::StrCat("has ", fault, " in row ", rows.begin + row, kDamaged));
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
