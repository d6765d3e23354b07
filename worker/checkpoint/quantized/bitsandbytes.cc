// bitsandbytes. In 8 bits, a weight [N, K] with each row's largest magnitude in SCB. In 4 bits, the
// matrix is flat, the high half of a byte comes first, and `absmax` has a scale for each block of
// weights. Double quantization stores those scales as codes of 8 bits, in blocks again.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "worker/base/status.h"
#include "worker/checkpoint/quantized/method.h"

namespace lockstep {
namespace {

using Entry = WeightFiles::Entry;

constexpr int kUsualBlockSize = 64;
constexpr int kMaxBlockSize = 1 << 20;
constexpr int kMaxStateBytes = 1 << 16;

absl::Status ReadFlatCodes(Entry tensor, int width, Range rows, Range columns, uint8_t* out) {
  // Whole rows adjoin in the file, and make a single read.
  const int rows_per_read = columns.size() == width ? rows.size() : 1;
  const int64_t count = int64_t{rows_per_read} * columns.size();
  for (int64_t row = rows.begin; row < rows.end; row += rows_per_read, out += count) {
    const int64_t first = row * width + columns.begin;
    const int64_t skipped = first % 2;
    ASSIGN_OR_RETURN(const std::vector<uint8_t> stored,
                     tensor.ReadRun<uint8_t>(first / 2, (skipped + count + 1) / 2));
    const uint8_t* __restrict pairs = stored.data() + skipped;
    if (skipped) out[0] = stored.front() & 0xf;
    for (int64_t i = 0; i < (count - skipped) / 2; ++i) {
      out[skipped + 2 * i] = pairs[i] >> 4;
      out[skipped + 2 * i + 1] = pairs[i] & 0xf;
    }
    if ((count - skipped) % 2 == 1) out[count - 1] = stored.back() >> 4;
  }
  return absl::OkStatus();
}

// Reads the scales of `count` blocks from `first` on.
using BlockScales = std::function<absl::StatusOr<std::vector<float>>(int64_t first, int64_t count)>;

absl::StatusOr<BlockScales> OpenNestedScales(const StoredModule& module, const ConfigReader& state,
                                             int64_t num_blocks) {
  const int64_t nest_size = state.RequiredInt("nested_blocksize", 1, kMaxBlockSize);
  const auto offset = static_cast<float>(state.RequiredNumber("nested_offset", -1e30, 1e30));
  RETURN_IF_ERROR(state.status());
  ASSIGN_OR_RETURN(const Entry codes, module.Get("weight.absmax", {"U8"}, {num_blocks}));
  ASSIGN_OR_RETURN(const Entry table, module.Get("weight.nested_quant_map", {"F32"}, {256}));
  ASSIGN_OR_RETURN(const Entry scales,
                   module.Get("weight.nested_absmax", {"F32"}, {CeilDiv(num_blocks, nest_size)}));
  return [=](int64_t first, int64_t count) -> absl::StatusOr<std::vector<float>> {
    const int64_t first_nest = first / nest_size;
    const int64_t num_nests = CeilDiv(first + count, nest_size) - first_nest;
    ASSIGN_OR_RETURN(const auto values, table.ReadAll<float>());
    ASSIGN_OR_RETURN(const auto block_codes, codes.ReadRun<uint8_t>(first, count));
    ASSIGN_OR_RETURN(const auto nest_scales, scales.ReadRun<float>(first_nest, num_nests));
    std::vector<float> decoded(count);
    for (int64_t i = 0; i < count; ++i) {
      decoded[i] =
          values[block_codes[i]] * nest_scales[(first + i) / nest_size - first_nest] + offset;
    }
    return decoded;
  };
}

absl::StatusOr<BlockScales> OpenBlockScales(const StoredModule& module, const ConfigReader& state,
                                            int64_t num_blocks) {
  if (state.Has("nested_blocksize")) return OpenNestedScales(module, state, num_blocks);
  ASSIGN_OR_RETURN(const Entry scales, module.Get("weight.absmax", {"F32"}, {num_blocks}));
  return [=](int64_t first, int64_t count) { return scales.ReadRun<float>(first, count); };
}

// No block begins inside a group, since its size divides both a block's and a row's.
Grid<float> FlatScaleGrid(BlockScales read, int64_t width, int block_size, int group_size) {
  return [=, read = std::move(read)](Range rows, Range groups, float* out) {
    const auto block = [&](int row, int group) {
      return (row * width + int64_t{group} * group_size) / block_size;
    };
    const int64_t first = block(rows.begin, groups.begin);
    ASSIGN_OR_RETURN(const std::vector<float> scales,
                     read(first, block(rows.end - 1, groups.end - 1) + 1 - first));
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int group = groups.begin; group < groups.end; ++group) {
        *out++ = scales[block(row, group) - first];
      }
    }
    return absl::OkStatus();
  };
}

std::string StateSuffix(Codes codes) {
  return absl::StrCat("weight.quant_state.bitsandbytes__", codes == Codes::kNf4 ? "nf4" : "fp4");
}

// JSON in a tensor of bytes. It alone has the block size, and the shape before flattening.
absl::StatusOr<ConfigReader> ReadState(const StoredModule& module, Codes codes) {
  const std::string suffix = StateSuffix(codes);
  const Entry* found = module.Find(suffix);
  const int64_t size = found ? std::min<int64_t>(found->tensor->num_bytes, kMaxStateBytes) : 0;
  ASSIGN_OR_RETURN(const Entry entry, module.Get(suffix, {"U8"}, {size}));
  ASSIGN_OR_RETURN(const std::vector<char> text, entry.ReadAll<char>());
  ASSIGN_OR_RETURN(const ConfigReader state,
                   ConfigReader::Parse({text.data(), text.size()},
                                       absl::StrCat(entry.file->path().string(), ": tensor ",
                                                    module.name(), ".", suffix)));
  ReadChoice(state, "quant_type", {codes == Codes::kNf4 ? "nf4" : "fp4"});
  if (state.Ints("shape", 0, INT32_MAX) != std::vector{module.rows(), module.columns()}) {
    state.Reject("shape", absl::StrCat("is not [", module.rows(), ", ", module.columns(),
                                       "], which the config calls for"));
  }
  return state;
}

absl::Status CheckTable(const StoredModule& module, Codes codes) {
  ASSIGN_OR_RETURN(const Entry entry, module.Get("weight.quant_map", {"F32"}, {16}));
  ASSIGN_OR_RETURN(const std::vector<float> table, entry.ReadAll<float>());
  for (uint8_t code = 0; code < 16; ++code) {
    if (std::abs(table[code] - CodeValue(codes, code)) <= 1e-6F) continue;
    return module.TensorError(
        "weight.quant_map",
        absl::StrCat("gives code ", code, " the value ", table[code], ", not ",
                     CodeValue(codes, code), "; only the NF4 and FP4 tables are supported"));
  }
  return absl::OkStatus();
}

absl::Status OpenFourBits(QuantizedMatrix& matrix) {
  const StoredModule& module = matrix.module;
  Quantization& format = matrix.quantization;
  for (const Codes codes : {Codes::kNf4, Codes::kFp4}) {
    if (module.Find(StateSuffix(codes))) format.codes = codes;
  }
  ASSIGN_OR_RETURN(const ConfigReader state, ReadState(module, format.codes));
  const int block_size = state.RequiredInt("blocksize", 1, kMaxBlockSize);
  RETURN_IF_ERROR(state.status());
  RETURN_IF_ERROR(CheckTable(module, format.codes));
  format.group_size = std::gcd(block_size, module.columns());

  // The same bytes may pose as any of these types, for the sake of training frameworks.
  const int64_t num_weights = int64_t{module.rows()} * module.columns();
  const Entry* found = module.Find("weight");
  const int64_t num_elements =
      CeilDiv<int64_t>(num_weights, 2 * (found ? found->tensor->element_bytes() : 1));
  ASSIGN_OR_RETURN(const Entry codes,
                   module.Get("weight", {"U8", "I8", "F16", "BF16", "F32"}, {num_elements, 1}));
  matrix.codes = std::bind_front(ReadFlatCodes, codes, module.columns());

  ASSIGN_OR_RETURN(BlockScales scales,
                   OpenBlockScales(module, state, CeilDiv<int64_t>(num_weights, block_size)));
  matrix.scales = FlatScaleGrid(std::move(scales), module.columns(), block_size, format.group_size);
  return absl::OkStatus();
}

absl::Status OpenEightBits(QuantizedMatrix& matrix) {
  const StoredModule& module = matrix.module;
  if (module.Find("weight_format")) {
    ASSIGN_OR_RETURN(const Entry entry, module.Get("weight_format", {"U8"}, {}));
    ASSIGN_OR_RETURN(const std::vector<uint8_t> layout, entry.ReadAll<uint8_t>());
    if (layout[0] != 0) {
      return module.TensorError(
          "weight_format",
          absl::StrCat("is ", layout[0], ", a GPU's tiled order; only 0, row-major, is supported"));
    }
  }
  ASSIGN_OR_RETURN(const Entry codes,
                   module.Get("weight", {"I8"}, {module.rows(), module.columns()}));
  ASSIGN_OR_RETURN(const Entry maxima, module.Get("SCB", {"F32", "F16", "BF16"}, {module.rows()}));
  matrix.codes = ByteGrid(codes);
  matrix.scales = [read = NumberGrid(maxima, Direction::kAcross)](Range rows, Range groups,
                                                                  float* out) {
    RETURN_IF_ERROR(read(rows, groups, out));
    for (float& scale : std::span(out, rows.size())) scale /= 127;
    return absl::OkStatus();
  };
  return absl::OkStatus();
}

class BitsAndBytes final : public Method {
 public:
  explicit BitsAndBytes(const ConfigReader& config)
      : skipped_(config, "llm_int8_skip_modules"),
        // A list replaces the default, which is to skip the head.
        skips_head_(!config.Has("llm_int8_skip_modules")) {
    const bool has_four_bits = config.Bool("load_in_4bit").value_or(false);
    if (has_four_bits == config.Bool("load_in_8bit").value_or(false)) {
      config.Reject("load_in_4bit", "or load_in_8bit must be true, and not both");
    }
    if (!has_four_bits) return;
    const bool is_nf4 = ReadChoice(config, "bnb_4bit_quant_type", {"fp4", "nf4"}) == "nf4";
    scheme_ = {.quantization = {.codes = is_nf4 ? Codes::kNf4 : Codes::kFp4,
                                .group_size = kUsualBlockSize},
               .flat_blocks = true};
  }

  Scheme SchemeOf(const Module& module) const override {
    Scheme scheme = scheme_;
    scheme.applies = module.is_linear && !(module.role == Role::kHead && skips_head_) &&
                     !skipped_.Contains(module);
    return scheme;
  }

  absl::Status Open(const Scheme& scheme, QuantizedMatrix& matrix) const override {
    return scheme.quantization.bits() == 4 ? OpenFourBits(matrix) : OpenEightBits(matrix);
  }

 private:
  SkipList skipped_;
  bool skips_head_;
  Scheme scheme_ = {.quantization = {Codes::kInt8}};
};

}  // namespace

std::unique_ptr<Method> ReadBitsAndBytes(const ConfigReader& config, DType /*model_dtype*/) {
  return std::make_unique<BitsAndBytes>(config);
}

}  // namespace lockstep
