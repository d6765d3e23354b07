#include "kernels/cuda/common.h"
#include "kernels/cuda/quantized.h"
#include "kernels/cuda/quantized_skinny.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 256;

__device__ constexpr std::array<std::array<float, 16>, 2> kTables = {kNf4Values, kFp4Values};

struct Octet {
  float weights[kOctetColumns];
};

LOCKSTEP_DEVICE float ScaleAt(const QuantizedMatrix& matrix, int64_t index) {
  const DType dtype = matrix.format.scale_dtype;
  if (dtype == DType::kFloat32) return reinterpret_cast<const float*>(matrix.scales)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(matrix.scales)[index];
  return dtype == DType::kBFloat16 ? BFloat16ToFloat(bits) : Float16ToFloat(bits);
}

LOCKSTEP_DEVICE int ZeroAt(const QuantizedMatrix& matrix, int64_t index) {
  if (!matrix.format.has_zeros) return matrix.format.default_zero();
  const auto* zeros = reinterpret_cast<const uint8_t*>(matrix.zeros);
  return matrix.format.bits() == 8 ? zeros[index] : zeros[index / 2] >> index % 2 * 4 & 0xf;
}

// The same bits as QuantizedRows::Weight.
LOCKSTEP_DEVICE Octet ReadOctet(const QuantizedMatrix& matrix, int row, int column) {
  const int64_t index = matrix.GroupIndex(row, matrix.format.GroupOf(column));
  const float scale = ScaleAt(matrix, index);
  const int zero = ZeroAt(matrix, index);
  const std::byte* source = matrix.codes + matrix.OctetOffset(row, column);
  const bool has_bytes = matrix.format.bits() == 8;
  const uint64_t codes = has_bytes ? *reinterpret_cast<const uint64_t*>(source)
                                   : *reinterpret_cast<const uint32_t*>(source);
  Octet octet;
  const auto decode = [&](auto value_of) {
#pragma unroll
    for (int i = 0; i < kOctetColumns; ++i) {
      const auto code = static_cast<uint8_t>(codes >> matrix.ShiftInOctet(i));
      octet.weights[i] = value_of(has_bytes ? code : code & 0xf) * scale;
    }
  };
  if (matrix.format.is_integer()) {
    decode([&](int code) { return static_cast<float>(code - zero); });
  } else if (matrix.format.codes == Codes::kFp8) {
    decode([](int code) { return Fp8ToFloat(code); });
  } else {
    decode([&](int code) { return kTables[matrix.format.codes == Codes::kFp4][code]; });
  }
  return octet;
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
  const int output = static_cast<int>(blockIdx.x) * kStripRows + ThreadIndex();
  const int token = static_cast<int>(blockIdx.y);
  const T* input = RowOf<T>(p.input, token);
  FinishOutput(p, token, output, Dot(input, params.weight, output),
               p.gate ? Dot(input, params.gate, output) : 0);
}

// A thread for each octet. A warp takes the four rows that share pieces, so it reads whole sectors,
// and writes a line of each row.
constexpr int kDequantizeColumns = 64;

__global__ void DequantizeKernel(const DequantizeParams p) {
  const int row = static_cast<int>(blockIdx.y) * kStripRows + LaneIndex() / 8 * 8 + WarpIndex();
  const int column =
      static_cast<int>(blockIdx.x) * kDequantizeColumns + LaneIndex() % 8 * kOctetColumns;
  if (column >= p.matrix.num_slices * kSliceColumns) return;
  StoreOctet(ReadOctet(p.matrix, p.rows.begin + row, column), p.dtype, p.out, row, column);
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

template <typename T>
__global__ void GatherColumnsKernel(const GatherColumnsParams p) {
  const int row = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(blockIdx.y) * NumThreads() + ThreadIndex();
  if (column >= p.num_columns) return;
  const int source = p.sources ? p.sources[column] : column;
  T value = {};
  if (source >= 0) {
    value = RowOf<T>(p.in, source / p.part_stride * p.num_rows + row)[source % p.part_stride];
  }
  RowOf<T>(p.out, row)[column] = value;
}

}  // namespace

void QuantizedMatMul(Variant variant, const MatMulParams& params, int num_multiprocessors,
                     Stream stream) {
  const QuantizedProduct product = {params, ViewOf(params.weight, params),
                                    ViewOf(params.gate ? params.gate : params.weight, params)};
  if (variant == Variant::kPlain || params.dtype != DType::kBFloat16) {
    return VisitElement(params.dtype, [&]<typename T>(T) {
      Launch(QuantizedPlainKernel<T>, dim3(params.num_outputs / kStripRows, params.num_tokens),
             kStripRows, 0, stream, product);
    });
  }
  const auto launch = [&](auto decoder) {
    LaunchSkinny(product, decoder, num_multiprocessors, stream);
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

void Dequantize(const DequantizeParams& params, Stream stream) {
  const dim3 grid(CeilDiv(params.matrix.num_slices * kSliceColumns, kDequantizeColumns),
                  params.rows.size() / kStripRows);
  Launch(DequantizeKernel, grid, kStripRows * kDequantizeColumns / kOctetColumns, 0, stream,
         params);
}

void EmbedQuantized(const QuantizedEmbedParams& params, Stream stream) {
  const EmbedParams& p = params.embed;
  Launch(QuantizedEmbedKernel, dim3(p.num_rows, CeilDiv(p.out.stride, kWarpSize * kOctetColumns)),
         kWarpSize, 0, stream, params);
}

void GatherColumns(const GatherColumnsParams& params, Stream stream) {
  VisitElement(params.dtype, [&]<typename T>(T) {
    Launch(GatherColumnsKernel<T>, dim3(params.num_rows, CeilDiv(params.num_columns, kThreads)),
           kThreads, 0, stream, params);
  });
}

}  // namespace lockstep::cuda
