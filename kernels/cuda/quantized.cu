#include "kernels/cuda/common.h"
#include "kernels/cuda/quantized.h"
#include "kernels/cuda/quantized_skinny.h"
#include "kernels/cuda/quantized_tiled.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;

__device__ constexpr std::array<std::array<float, 16>, 2> kTables = {kNf4Values, kFp4Values};

struct Octet {
  float weights[kOctetColumns];
};

// The octets at `column` of rows `row`, `row` + 8 and so on, which must all be one lane's. They
// have the same bits as QuantizedRows::Weight. Each choice of format is made once for all of them.
template <int kRows>
LOCKSTEP_DEVICE void ReadOctets(const QuantizedMatrix& matrix, unsigned row, int column,
                                Octet (&octets)[kRows]) {
  const Quantization& format = matrix.format;
  const size_t first = matrix.GroupIndex(row, format.GroupOf(column));
  const auto for_each_row = [](auto visit) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) visit(r);
  };

  float scales[kRows];
  const auto* halves = reinterpret_cast<const uint16_t*>(matrix.scales) + first;
  if (format.scale_dtype == DType::kFloat32) {
    for_each_row(
        [&](int r) { scales[r] = reinterpret_cast<const float*>(matrix.scales)[first + r]; });
  } else if (format.scale_dtype == DType::kBFloat16) {
    for_each_row([&](int r) { scales[r] = BFloat16ToFloat(halves[r]); });
  } else {
    for_each_row([&](int r) { scales[r] = Float16ToFloat(halves[r]); });
  }

  const auto decode = [&]<typename Word>(Word, auto value_of) {
    constexpr int kBits = sizeof(Word);
    constexpr int kMask = (1 << kBits) - 1;
    for_each_row([&](int r) {
      const auto* zeros = reinterpret_cast<const uint8_t*>(matrix.zeros);
      const size_t bit = (first + r) * kBits;
      const int zero = format.has_zeros ? zeros[bit / 8] >> bit % 8 & kMask : format.default_zero();
      const Word codes =
          *reinterpret_cast<const Word*>(matrix.codes + matrix.OctetOffset(row + 8 * r, column));
#pragma unroll
      for (int i = 0; i < kOctetColumns; ++i) {
        const int code = static_cast<int>(codes >> matrix.ShiftInOctet(i)) & kMask;
        octets[r].weights[i] = value_of(code - zero) * scales[r];
      }
    });
  };
  const auto as_integer = [](int code) { return static_cast<float>(code); };
  switch (format.codes) {
    case Codes::kInt4:
      return decode(uint32_t{}, as_integer);
    case Codes::kInt8:
      return decode(uint64_t{}, as_integer);
    case Codes::kFp8:
      return decode(uint64_t{}, [](int code) { return Fp8ToFloat(code); });
    default:
      return decode(uint32_t{},
                    [&](int code) { return kTables[format.codes == Codes::kFp4][code]; });
  }
}

LOCKSTEP_DEVICE Octet ReadOctet(const QuantizedMatrix& matrix, int row, int column) {
  Octet octets[1];
  ReadOctets(matrix, row, column, octets);
  return octets[0];
}

LOCKSTEP_DEVICE void StoreOctet(const Octet& octet, DType dtype, Matrix out, int row, int column) {
  const float* w = octet.weights;
  if (dtype == DType::kFloat32) {
    StoreQuad({w[0], w[1], w[2], w[3]}, RowOf<float>(out, row) + column);
    StoreQuad({w[4], w[5], w[6], w[7]}, RowOf<float>(out, row) + column + 4);
  } else {
    *reinterpret_cast<uint4*>(RowOf<BFloat16>(out, row) + column) = {
        PackBFloat16(w[0], w[1]), PackBFloat16(w[2], w[3]), PackBFloat16(w[4], w[5]),
        PackBFloat16(w[6], w[7])};
  }
}

// The plain twin: a thread for each output of each token.
template <typename T>
LOCKSTEP_DEVICE float Dot(const T* input, const QuantizedMatrix& matrix, int row) {
  Quad sums = {};
  for (int column = 0; column < matrix.num_slices * kSliceColumns; column += kOctetColumns) {
    const Octet octet = ReadOctet(matrix, row, column);
    const float* w = octet.weights;
    sums = sums + LoadQuad(input + column) * Quad{w[0], w[1], w[2], w[3]};
    sums = sums + LoadQuad(input + column + 4) * Quad{w[4], w[5], w[6], w[7]};
  }
  return sums.x + sums.y + sums.z + sums.w;
}

template <typename T>
__global__ void QuantizedPlainKernel(const QuantizedProduct params) {
  const MatMulParams& p = params.product;
  const int output = static_cast<int>(blockIdx.y) * kStripRows + ThreadIndex();
  const int token = static_cast<int>(blockIdx.x);
  const T* input = RowOf<T>(p.input, token);
  FinishOutput(p, token, output, Dot(input, params.weight, output),
               p.gate ? Dot(input, params.gate, output) : 0);
}

// A warp for each slice.
__global__ void DequantizeKernel(const DequantizeParams p) {
  const unsigned slice = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize;
  if (slice >= p.matrix.num_slices) return;
  const unsigned lane = threadIdx.x % kWarpSize;
  const unsigned strip = p.rows.begin / kStripRows + blockIdx.y;
  const auto row = static_cast<int>(blockIdx.y * kStripRows + lane / 4);
  const auto column = static_cast<int>(slice * kSliceColumns + lane % 4 * kOctetColumns);
  Octet octets[kLaneRows];
  ReadOctets(p.matrix, strip * kStripRows + lane / 4, column, octets);
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) StoreOctet(octets[r], p.dtype, p.out, row + 8 * r, column);
}

__global__ void QuantizedEmbedKernel(const QuantizedEmbedParams params) {
  const EmbedParams& p = params.embed;
  const int row = static_cast<int>(blockIdx.x);
  const int column = (static_cast<int>(blockIdx.y) * NumThreads() + ThreadIndex()) * kOctetColumns;
  if (column >= p.out.stride) return;
  const RowInput input = p.rows[row];
  const TokenId token = input.slot < 0 ? -1 : *p.history.At(input.slot, input.position);
  Octet octet = {};
  if (p.vocab.contains(token)) octet = ReadOctet(params.table, token - p.vocab.begin, column);
#pragma unroll
  for (int i = 0; i < kOctetColumns; ++i) {
    octet.weights[i] = column + i < params.size ? octet.weights[i] * p.scale : 0;
  }
  StoreOctet(octet, p.dtype, p.out, row, column);
}

// Runs the plain kernel, or has `launch_fast` run a fast one with the format's DecoderParams.
template <typename LaunchFast>
void Multiply(Variant variant, const MatMulParams& params, Stream stream, LaunchFast launch_fast) {
  const auto product = QuantizedProduct::Of(params);
  if (variant == Variant::kPlain || params.dtype != DType::kBFloat16) {
    return VisitElement(params.dtype, [&]<typename T>(T) {
      Launch(QuantizedPlainKernel<T>, dim3(params.num_tokens, params.num_outputs / kStripRows),
             kStripRows, 0, stream, product);
    });
  }
  const unsigned group_slices = product.weight.format.group_size / kSliceColumns;
  const auto launch = [&]<typename Decoder>(Decoder decoder) {
    launch_fast(DecoderParams<Decoder>{product, decoder, CeilDiv(1U << 31, group_slices)});
  };
  switch (const Codes codes = params.quantization.codes) {
    case Codes::kInt4:
      return launch(Int4Decoder());
    case Codes::kInt8:
      return launch(Int8Decoder());
    case Codes::kFp8:
      return launch(Fp8Decoder());
    default:
      return launch(TableDecoder(codes == Codes::kNf4 ? kNf4Values : kFp4Values));
  }
}

}  // namespace

void QuantizedMatMul(Variant variant, const MatMulParams& params, const SkinnyOptions& options,
                     Stream stream) {
  Multiply(variant, params, stream,
           [&](const auto& fast) { LaunchSkinny(fast, &options, stream); });
}

void InvariantQuantizedMatMul(Variant variant, const MatMulParams& params, Stream stream) {
  Multiply(variant, params, stream, [&]<typename Decoder>(const DecoderParams<Decoder>& fast) {
    if (params.num_tokens <= kMaxQuantizedTokens) return LaunchSkinny(fast, nullptr, stream);
    LaunchTiled<QuantizedStrip<Decoder>, QuantizedBlock>(fast, stream);
  });
}

void Dequantize(const DequantizeParams& params, Stream stream) {
  const dim3 grid(CeilDiv(params.matrix.num_slices, kThreads / kWarpSize),
                  params.rows.size() / kStripRows);
  Launch(DequantizeKernel, grid, kThreads, 0, stream, params);
}

void EmbedQuantized(const QuantizedEmbedParams& params, Stream stream) {
  const EmbedParams& p = params.embed;
  Launch(QuantizedEmbedKernel, dim3(p.num_rows, CeilDiv(p.out.stride, kWarpSize * kOctetColumns)),
         kWarpSize, 0, stream, params);
}

}  // namespace lockstep::cuda
