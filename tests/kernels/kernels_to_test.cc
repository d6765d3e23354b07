// Each instruction does what Intel's manual says, and stops the test where the real one would
// fault.

#include "tests/kernels/kernels_to_test.h"

#include <array>
#include <cmath>
#include <cstring>

#include <glog/logging.h>

#include "kernels/cpu/amx/attention_products.h"
#include "kernels/cpu/amx/integer_matmul.h"
#include "kernels/cpu/amx/matmul.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/isa/portable.h"
#include "kernels/cpu/matmul.h"

namespace lockstep {
namespace {

struct EmulatedDots : Portable {
  // Fused, as on every CPU that has these products.
  static Vec Fma(Vec a, Vec b, Vec c) {
    for (size_t i = 0; i < sizeof(Vec) / sizeof(float); ++i) c[i] = std::fma(a[i], b[i], c[i]);
    return c;
  }
  // The upper halves first.
  static Vec DotBFloat16(Bits a, Bits b, Vec sum) {
    sum += std::bit_cast<Vec>(a & 0xffff0000) * std::bit_cast<Vec>(b & 0xffff0000);
    return sum + std::bit_cast<Vec>(a << 16) * std::bit_cast<Vec>(b << 16);
  }
  static Bits DotBytes(Bits a, Bits b, Bits sum) { return Dot<uint8_t, int8_t>(a, b, sum); }
  static Bits DotShorts(Bits a, Bits b, Bits sum) { return Dot<int16_t, int16_t>(a, b, sum); }

  template <typename A, typename B>
  static Bits Dot(Bits a, Bits b, Bits sum) {
    const auto left = std::bit_cast<std::array<A, sizeof(a) / sizeof(A)>>(a);
    const auto right = std::bit_cast<std::array<B, sizeof(b) / sizeof(B)>>(b);
    for (size_t i = 0; i < left.size(); ++i) sum[i * sizeof(A) / 4] += left[i] * right[i];
    return sum;
  }
};

struct Matrix {
  int rows = 0;
  int row_bytes = 0;
  std::array<std::array<uint32_t, kMatrixRowBytes / 4>, kMatrixRows> words = {};
};

thread_local std::array<Matrix, 8> matrices;

Matrix& Shaped(int index) {
  CHECK_GT(matrices[index].rows, 0) << "register " << index << " has no shape";
  return matrices[index];
}

// sums[i][j] = add(sums[i][j], input[i][k], weights[k][j]), for each k in order.
void MultiplyMatrices(Matrix& sums, const Matrix& input, const Matrix& weights,
                      uint32_t (*add)(uint32_t, uint32_t, uint32_t)) {
  CHECK_EQ(sums.rows, input.rows);
  CHECK_EQ(sums.row_bytes, weights.row_bytes);
  CHECK_EQ(input.row_bytes, 4 * weights.rows);
  for (int i = 0; i < sums.rows; ++i) {
    for (int k = 0; k < weights.rows; ++k) {
      for (int j = 0; j < sums.row_bytes / 4; ++j) {
        sums.words[i][j] = add(sums.words[i][j], input.words[i][k], weights.words[k][j]);
      }
    }
  }
}

uint32_t AddBFloat16Products(uint32_t sum, uint32_t a, uint32_t b) {
  const float low = BFloat16ToFloat(a & 0xffff) * BFloat16ToFloat(b & 0xffff);
  const float high = BFloat16ToFloat(a >> 16) * BFloat16ToFloat(b >> 16);
  return std::bit_cast<uint32_t>(std::bit_cast<float>(sum) + low + high);
}

uint32_t AddInt8Products(uint32_t sum, uint32_t a, uint32_t b) {
  for (int i = 0; i < 32; i += 8) sum += static_cast<int8_t>(a >> i) * static_cast<int8_t>(b >> i);
  return sum;
}

struct EmulatedAmx : EmulatedDots {
  static void ShapeMatrices(const MatrixShapes& shapes) {
    for (int m = 0; m < std::ssize(matrices); ++m) {
      CHECK(shapes.rows[m] <= kMatrixRows && shapes.row_bytes[m] <= kMatrixRowBytes);
      CHECK_EQ(shapes.rows[m] == 0, shapes.row_bytes[m] == 0);
      matrices[m] = {shapes.rows[m], shapes.row_bytes[m]};
    }
  }
  static void ReleaseMatrices() { matrices = {}; }

  template <int kMatrix>
  static void ZeroMatrix() {
    Shaped(kMatrix).words = {};
  }
  template <int kMatrix, Reuse = Reuse::kSoon>
  static void LoadMatrix(const void* rows, int64_t stride) {
    Matrix& matrix = Shaped(kMatrix);
    for (int i = 0; i < matrix.rows; ++i) {
      std::memcpy(&matrix.words[i], static_cast<const char*>(rows) + i * stride, matrix.row_bytes);
    }
  }
  template <int kMatrix>
  static void StoreMatrix(void* rows, int64_t stride) {
    const Matrix& matrix = Shaped(kMatrix);
    for (int i = 0; i < matrix.rows; ++i) {
      std::memcpy(static_cast<char*>(rows) + i * stride, &matrix.words[i], matrix.row_bytes);
    }
  }

  template <int kSums, int kInput, int kWeights>
  static void DotBFloat16Matrices() {
    MultiplyMatrices(Shaped(kSums), Shaped(kInput), Shaped(kWeights), AddBFloat16Products);
  }
  template <int kSums, int kInput, int kWeights>
  static void DotInt8Matrices() {
    MultiplyMatrices(Shaped(kSums), Shaped(kInput), Shaped(kWeights), AddInt8Products);
  }

  static void StoreBFloat16(const Vec* floats, void* out) {
    std::array<uint16_t, kPadding> rounded;
    for (int i = 0; i < kPadding; ++i) rounded[i] = FloatToBFloat16(floats[i / 4][i % 4]);
    std::memcpy(out, rounded.data(), sizeof(rounded));
  }
};

constexpr MatMulKernel kEmulatedVnniMatMul = IntegerMatMul<EmulatedDots>::Kernel();

CpuKernels WithEmulatedDots() {
  CpuKernels kernels = *SupportedCpuKernels().back();
  kernels.name = "emulated_dots";
  kernels.rounds_inputs = true;
  kernels.bfloat16_matmul = FloatMatMul<BFloat16DotFormat<EmulatedDots>>::Kernel();
  kernels.integer_matmul = kEmulatedVnniMatMul;
  return kernels;
}

CpuKernels WithEmulatedAmx() {
  CpuKernels kernels = WithEmulatedDots();
  kernels.name = "emulated_amx";
  kernels.bfloat16_matmul = AmxMatMul<EmulatedAmx>::Kernel();
  kernels.integer_matmul = AmxIntegerMatMul<EmulatedAmx, kEmulatedVnniMatMul>::Kernel();
  kernels.bfloat16_attention = Attention<EmulatedAmx, AmxProducts<EmulatedAmx>>::Kernel();
  return kernels;
}

}  // namespace

std::vector<const CpuKernels*> KernelsToTest() {
  static const std::array kEmulated = {WithEmulatedDots(), WithEmulatedAmx()};
  std::vector<const CpuKernels*> all = SupportedCpuKernels();
  for (const CpuKernels& kernels : kEmulated) all.push_back(&kernels);
  return all;
}

}  // namespace lockstep
