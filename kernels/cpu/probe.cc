#include "kernels/cpu/probe.h"

#include <algorithm>
#include <array>

#include "kernels/random.h"

namespace lockstep {
namespace {

constexpr int kMostTokens = 13;  // More than a tile of any instruction set.
constexpr int kWidth = 96;       // Takes both the wide loop over panels and the narrow one.

// A multiple of 1/128 in [-1, 1). bf16 holds it exactly, so rounding an input changes nothing.
float RandomValue(uint64_t key, int index) {
  return static_cast<float>(static_cast<int8_t>(SplitMix(key, index))) / 128;
}

// Random elements are random in any layout, so these need no packing.
std::vector<std::byte> RandomElements(DType dtype, int count) {
  std::vector<std::byte> bytes(int64_t{count} * ElementBytes(dtype));
  for (int i = 0; i < count; ++i) {
    if (dtype == DType::kFloat32) {
      reinterpret_cast<float*>(bytes.data())[i] = RandomValue(1, i);
    } else {
      constexpr uint16_t kBelowOne = 0xbbff;  // As a mask on an fp16.
      reinterpret_cast<uint16_t*>(bytes.data())[i] = dtype == DType::kBFloat16
                                                         ? FloatToBFloat16(RandomValue(1, i))
                                                         : SplitMix(1, i) & kBelowOne;
    }
  }
  return bytes;
}

class Probe {
 public:
  explicit Probe(const CpuKernels& kernels) : kernels_(kernels) {
    for (int token = 0; token < kMostTokens; ++token) {
      for (int i = 0; i < kWidth; ++i) inputs_[token][i] = RandomValue(0, token * kWidth + i);
      rows_[token] = inputs_[token].data();
    }
  }

  std::vector<float> Run() && {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) MatMul(dtype);
    for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) Attend(dtype);
    RowKernels();
    return std::move(outputs_);
  }

 private:
  float* Output(int size) {
    outputs_.resize(outputs_.size() + size);
    return &outputs_[outputs_.size() - size];
  }

  void MatMul(DType dtype) {
    std::vector<std::byte> elements = RandomElements(dtype, kWidth * kWidth);
    const PackedMatrix weight = {elements.data(), dtype, kWidth, kWidth};
    std::array<float, kMostTokens * kWidth> tiles;
    for (int num_tokens = 1; num_tokens <= kMostTokens; ++num_tokens) {
      for (int first = 0; first < num_tokens; first += kernels_.tile_tokens) {
        kernels_.pack_input(&rows_[first], std::min(num_tokens - first, kernels_.tile_tokens),
                            weight, &tiles[first * kWidth]);
      }
      kernels_.matmul({.input = tiles.data(),
                       .num_tokens = num_tokens,
                       .weight = weight,
                       .bias = rows_[0],
                       .gate = num_tokens % 3 == 0 ? weight : PackedMatrix{},
                       .activation = num_tokens % 2 ? Activation::kSilu : Activation::kGeluTanh,
                       .first_output = 0,
                       .end_output = kWidth,
                       .out = Output(num_tokens * kWidth),
                       .out_stride = kWidth});
    }
  }

  // The queries' windows straddle a span, and go round the ring of pages.
  void Attend(DType dtype) {
    const KvBlockFormat format = {dtype, kWidth};
    constexpr std::array<int32_t, 3> kPages = {2, 0, 1};
    std::vector<std::byte> cache = RandomElements(dtype, kPages.size() * 2 * kBlockTokens * kWidth);
    float* out = Output(kMostTokens * kWidth);
    std::array<AttentionTask::Query, kMostTokens> queries;
    for (int i = 0; i < kMostTokens; ++i) queries[i] = {rows_[i], 250 + i, out + i * kWidth};
    kernels_.attend({.queries = queries.data(),
                     .num_queries = kMostTokens,
                     .scale = 0.5F,
                     .window = 40,
                     .format = format,
                     .first_page = cache.data(),
                     .page_bytes = format.bytes(),
                     .pages = kPages.data(),
                     .num_pages = kPages.size()});
  }

  void RowKernels() {
    constexpr int kSize = kWidth - 6;  // Leaves a partial vector.
    const float* x = rows_[0];
    kernels_.rms_norm(x, rows_[1], kSize, 1e-6F, Output(kSize));
    float* chained = Output(kSize);
    kernels_.add(x, rows_[1], kSize, chained);
    kernels_.rotate(rows_[2], kSize, chained);
    kernels_.soft_cap(2, kSize, chained);
    const float total = kernels_.exponentiate(x, kSize, 1, 3, Output(kSize));
    outputs_.insert(outputs_.end(),
                    {total, kernels_.max(x, kSize), kernels_.count_from(x, kSize, 0.25F),
                     kernels_.sum_from(x, kSize, 0.25F)});
  }

  const CpuKernels& kernels_;
  std::array<std::array<float, kWidth>, kMostTokens> inputs_;
  std::array<const float*, kMostTokens> rows_;
  std::vector<float> outputs_;
};

}  // namespace

std::vector<float> ProbeKernels(const CpuKernels& kernels) { return Probe(kernels).Run(); }

}  // namespace lockstep
