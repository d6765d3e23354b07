#include "kernels/cpu/quantized_matrix.h"

#include <algorithm>
#include <cstring>

#include "kernels/quantized_rows.h"

namespace lockstep {
namespace {

// Where a value is, from the start of its panel or of its group of zero points.
struct Field {
  int byte;
  int shift = 0;
};

Field ZeroField(int bits, int lane) {
  return bits == 8 ? Field{lane} : Field{lane % 2 * 4 + lane / 4, lane / 2 % 2 * 4};
}

Field CodeField(const Quantization& format, int lane, int column) {
  if (format.codes == Codes::kFp8) return {(column / 2 * kPanelRows + lane) * 2 + column % 2};
  if (format.codes == Codes::kInt8) return {(column / 4 * kPanelRows + lane) * 4 + column % 4};
  return {(column / 8 * kPanelRows + lane) * 4 + column % 4, column & 4};
}

uint8_t Read(const std::byte* first, Field field, int bits) {
  return std::to_integer<int>(first[field.byte]) >> field.shift & ((1 << bits) - 1);
}

// Spreads a row over its lane of a panel: CodeField, a word at a time.
template <typename Word, int kCodesPerByte>
void CopyToLane(std::span<const uint8_t> codes, std::byte* panel, int lane) {
  Word* out = reinterpret_cast<Word*>(panel) + lane;
  for (size_t column = 0; column < codes.size(); column += kCodesPerByte * sizeof(Word)) {
    Word words[2] = {};
    std::memcpy(words, &codes[column], kCodesPerByte * sizeof(Word));
    *out = words[0] | words[1] << 4;
    out += kPanelRows;
  }
}

}  // namespace

QuantizedLayout::QuantizedLayout(const PackedMatrix& matrix)
    : codes_(matrix.data),
      row_codes_bytes_(matrix.columns * matrix.quantization.bits() / 8),
      num_groups_(matrix.quantization.NumGroups(matrix.columns)),
      scale_bytes_(ElementBytes(matrix.quantization.scale_dtype)),
      group_zeros_bytes_(kPanelRows * matrix.quantization.bits() / 8) {
  const QuantizedSizes sizes(matrix.quantization, matrix.rows, matrix.columns);
  scales_ = codes_ + sizes.codes_bytes;
  zeros_ = scales_ + sizes.scales_bytes;
}

void PackQuantizedRows(const QuantizedRows& rows, const PackedMatrix& matrix, int first_row) {
  const Quantization& format = matrix.quantization;
  const QuantizedLayout layout(matrix);
  const auto copy = format.codes == Codes::kFp8    ? CopyToLane<uint16_t, 1>
                    : format.codes == Codes::kInt8 ? CopyToLane<uint32_t, 1>
                                                   : CopyToLane<uint32_t, 2>;
  for (int row = 0; row < rows.num_rows(); ++row) {
    const int lane = (first_row + row) % kPanelRows;
    const int panel = first_row + row - lane;
    copy(rows.codes(row), layout.codes(panel), lane);
    const Field zero = ZeroField(format.bits(), lane);
    for (int group = 0; group < rows.num_groups(); ++group) {
      StoreElement(rows.scales(row)[group], layout.scales(panel, group), format.scale_dtype, lane);
      if (!format.has_zeros) continue;
      layout.zeros(panel, group)[zero.byte] |= std::byte{rows.zeros(row)[group]} << zero.shift;
    }
  }
}

void UnpackQuantizedRow(const PackedMatrix& matrix, int row, float* out) {
  const Quantization& format = matrix.quantization;
  const QuantizedLayout layout(matrix);
  const int bits = format.bits();
  const int lane = row % kPanelRows;
  const int panel = row - lane;
  for (int column = 0, group = 0; column < matrix.columns; ++group) {
    const float scale = ElementToFloat(layout.scales(panel, group), format.scale_dtype, lane);
    const int zero = format.has_zeros
                         ? Read(layout.zeros(panel, group), ZeroField(bits, lane), bits)
                         : format.default_zero();
    for (const int end = std::min(column + format.group_size, matrix.columns); column < end;
         ++column) {
      const uint8_t code = Read(layout.codes(panel), CodeField(format, lane, column), bits);
      out[column] = (CodeValue(format.codes, code) - static_cast<float>(zero)) * scale;
    }
  }
}

}  // namespace lockstep
