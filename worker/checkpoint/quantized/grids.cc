#include "worker/checkpoint/quantized/grids.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include <glog/logging.h>

#include "kernels/quantization.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

// The units of `size` elements that `range` touches.
Range Covering(Range range, int size) { return {range.begin / size, (range.end - 1) / size + 1}; }

template <typename T>
absl::Status ReadRowMajor(WeightFiles::Entry tensor, Direction direction, Range rows, Range columns,
                          T* out) {
  return direction == Direction::kDown ? tensor.ReadTransposed(rows, columns, out)
                                       : tensor.ReadSlice(rows, columns, out);
}

// `count` fields from `first` on.
void UnpackAcross(const uint32_t* words, int bits, int first, int count, uint8_t* __restrict out) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(words) + first * bits / 8;
  if (bits == 8) {
    std::memcpy(out, bytes, count);
    return;
  }
  if (first % 2 == 1) {
    *out++ = *bytes++ >> 4;
    --count;
  }
  for (int64_t i = 0; i < count / 2; ++i) {
    out[2 * i] = bytes[i] & 0xf;
    out[2 * i + 1] = bytes[i] >> 4;
  }
  if (count % 2 == 1) out[count - 1] = bytes[count / 2] & 0xf;
}

// The same field of `count` words.
void UnpackDown(const uint32_t* words, int bits, int field, int count, uint8_t* __restrict out) {
  const uint8_t mask = (1 << bits) - 1;
  for (int i = 0; i < count; ++i) out[i] = words[i] >> (field * bits) & mask;
}

absl::Status ReadPacked(WeightFiles::Entry tensor, const Packing& packing, Range rows,
                        Range columns, uint8_t* out) {
  const int per_word = 32 / packing.bits;
  const bool across = packing.fields == Direction::kAcross;
  const Range word_rows = across ? rows : Covering(rows, per_word);
  const Range word_columns = across ? Covering(columns, per_word) : columns;
  std::vector<uint32_t> words(int64_t{word_rows.size()} * word_columns.size());
  RETURN_IF_ERROR(ReadRowMajor(tensor, packing.words, word_rows, word_columns, words.data()));
  if (const uint32_t addend = packing.addend) {
    for (uint32_t& word : words) word += addend;
  }
  for (int row = rows.begin; row < rows.end; ++row, out += columns.size()) {
    const int64_t word_row = (across ? row : row / per_word) - word_rows.begin;
    const uint32_t* line = &words[word_row * word_columns.size()];
    if (across) {
      UnpackAcross(line, packing.bits, columns.begin % per_word, columns.size(), out);
    } else {
      const int place = row % per_word;
      const int field = packing.evens_first ? place / 2 + place % 2 * per_word / 2 : place;
      UnpackDown(line, packing.bits, field, columns.size(), out);
    }
  }
  return absl::OkStatus();
}

template <typename Stored>
Grid<float> NumberGridOf(WeightFiles::Entry tensor, Direction direction, int rows_per_number,
                         float (*decode)(Stored)) {
  return [=](Range rows, Range groups, float* out) {
    const Range stored_rows = Covering(rows, rows_per_number);
    std::vector<Stored> stored(int64_t{stored_rows.size()} * groups.size());
    RETURN_IF_ERROR(ReadRowMajor(tensor, direction, stored_rows, groups, stored.data()));
    for (int row = rows.begin; row < rows.end; ++row) {
      const Stored* line =
          &stored[int64_t{row / rows_per_number - stored_rows.begin} * groups.size()];
      out = std::transform(line, line + groups.size(), out, decode);
    }
    return absl::OkStatus();
  };
}

float Float32ToFloat(uint32_t bits) { return std::bit_cast<float>(bits); }
float Int8ToFloat(uint8_t bits) { return static_cast<int8_t>(bits); }
float E8m0ToFloat(uint8_t bits) { return bits == 0xff ? NAN : std::ldexp(1.0F, bits - 127); }

}  // namespace

Grid<uint8_t> PackedGrid(WeightFiles::Entry tensor, const Packing& packing) {
  return std::bind_front(ReadPacked, tensor, packing);
}

Grid<uint8_t> ByteGrid(WeightFiles::Entry tensor) {
  return [=](Range rows, Range columns, uint8_t* out) {
    RETURN_IF_ERROR(tensor.ReadSlice(rows, columns, out));
    if (tensor.tensor->dtype == "I8") {
      for (uint8_t& code : std::span(out, int64_t{rows.size()} * columns.size())) code ^= 0x80;
    }
    return absl::OkStatus();
  };
}

Grid<float> NumberGrid(WeightFiles::Entry tensor, Direction direction, int rows_per_number) {
  const auto grid = [&](auto decode) {
    return NumberGridOf(tensor, direction, rows_per_number, decode);
  };
  const std::string& dtype = tensor.tensor->dtype;
  if (dtype == "F32") return grid(Float32ToFloat);
  if (dtype == "F16") return grid(Float16ToFloat);
  if (dtype == "BF16") return grid(BFloat16ToFloat);
  if (dtype == "F8_E4M3") return grid(Fp8ToFloat);
  if (dtype == "F8_E8M0") return grid(E8m0ToFloat);
  CHECK_EQ(dtype, "I8");
  return grid(Int8ToFloat);
}

}  // namespace lockstep
