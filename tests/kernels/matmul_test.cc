// Matmuls on every instruction set that this CPU has, against the formulas in double precision.

#include "worker/backend/cpu/matmul.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/panels.h"
#include "kernels/cpu/quantized_matrix.h"
#include "tests/kernels/kernels_to_test.h"
#include "tests/kernels/support.h"
#include "tests/support/activations.h"
#include "worker/backend/backend.h"
#include "worker/backend/cpu/kernel_choice.h"

namespace lockstep {
namespace {

// A matrix in its packed form, and the values that it should stand for.
struct TestMatrix {
  TestMatrix(DType dtype, int rows, int columns, std::mt19937& random)
      : storage(PackedBytes(dtype, rows, columns)),
        packed{storage.data(), dtype, Padded(rows), Padded(columns)},
        columns(columns) {
    std::vector<uint16_t> halves;
    for (int i = 0; i < rows * columns; ++i) {
      const float value = std::uniform_real_distribution<float>(-1, 1)(random);
      halves.push_back(dtype == DType::kFloat16 ? random() & 0xbbff : FloatToBFloat16(value));
      values.push_back(dtype == DType::kFloat32 ? value : ElementToFloat(halves.data(), dtype, i));
    }
    const void* source =
        dtype == DType::kFloat32 ? static_cast<void*>(values.data()) : halves.data();
    PackRows(source, dtype, rows, columns, packed, 0);
  }

  // Every code, and scales of both signs; as fp16, some are subnormal.
  TestMatrix(const Quantization& format, int rows, int columns, std::mt19937& random)
      : storage(MatrixBytes(DType::kBFloat16, format, rows, columns)),
        packed{storage.data(), DType::kBFloat16, Padded(rows), columns, format},
        columns(columns) {
    QuantizedRows source;
    source.Resize(rows, columns, format.NumGroups(columns));
    const auto random_code = [&] { return random() % (1 << format.bits()); };
    for (int row = 0; row < rows; ++row) {
      std::ranges::generate(source.codes(row), random_code);
      for (uint8_t& zero : source.zeros(row))
        zero = format.has_zeros ? random_code() : format.default_zero();
      for (float& scale : source.scales(row)) {
        scale = std::uniform_real_distribution<float>(-1, 1)(random);
        if (format.scale_dtype == DType::kBFloat16) scale = RoundToBFloat16(scale);
        if (format.scale_dtype == DType::kFloat16) scale = Float16ToFloat(random() & 0xbbff);
      }
      for (int i = 0; i < columns; ++i)
        values.push_back(source.Weight(format.codes, row, i, format.GroupOf(i)));
    }
    PackQuantizedRows(source, packed, 0);
  }

  // A bound on what rounding `x` to int8 does to that product: half a step for each element.
  double RoundingBound(int row, const float* x) const {
    double bound = 0;
    for (int first = 0; first < columns; first += kPadding) {
      float largest = 0;
      for (int i = first; i < first + kPadding; ++i) largest = std::max(largest, std::abs(x[i]));
      for (int i = first; i < first + kPadding; ++i)
        bound += std::abs(values[row * columns + i]) * largest / 254;
    }
    return bound;
  }

  // The product of a row with `x`, and a bound on the error of summing it in fp32.
  std::pair<double, double> Dot(int row, const float* x) const {
    double sum = 0;
    double magnitude = 1;
    for (int i = 0; i < columns; ++i) {
      sum += double{values[row * columns + i]} * x[i];
      magnitude += std::abs(values[row * columns + i] * x[i]);
    }
    return {sum, magnitude * std::sqrt(columns) * kEpsilon};
  }

  std::vector<std::byte> storage;
  PackedMatrix packed;
  int columns;
  std::vector<float> values;
};

// Each kind of code with each type of scale, in groups of several sizes.
std::vector<Quantization> QuantizedFormats() {
  std::vector<Quantization> formats;
  for (const Codes codes : {Codes::kInt8, Codes::kInt4, Codes::kFp8, Codes::kNf4, Codes::kFp4}) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      const int group_size = std::array{32, 64, 96, 320}[formats.size() % 4];
      formats.push_back({codes, false, dtype, group_size});
      if (formats.back().is_integer())
        formats.push_back({codes, true, dtype, 32 + group_size % 96});
    }
  }
  return formats;
}

std::string Describe(const Quantization& format) {
  return absl::StrCat("codes ", static_cast<int>(format.codes), ", zeros ", format.has_zeros,
                      ", scales ", static_cast<int>(format.scale_dtype), ", groups of ",
                      format.group_size);
}

class MatMuls : public KernelTest {
 protected:
  std::vector<float> Multiply(const std::vector<float>& input, const MatMulTask& product,
                              int threads, bool exact = false) {
    std::vector<float> out(int64_t{product.num_tokens} * product.weight.rows, NAN);
    const auto row = [&](int token, int /*rank*/) {
      return &input[int64_t{token} * product.weight.columns];
    };
    MultiplyInto(out, {row}, product, threads, exact);
    return out;
  }

  void MultiplyInto(std::vector<float>& out, const MatMulInput& input, MatMulTask product,
                    int threads, bool exact = false) {
    std::vector<float> scratch(int64_t{product.num_tokens} * product.weight.columns);
    product.out = out.data();
    product.out_stride = product.weight.rows;
    ThreadPool pool(threads);
    ParallelMatMul(kernels_, exact, pool, scratch).Run(input, product);
  }
};

TEST_P(MatMuls, MatMulAtAwkwardSizes) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 31, 200}) {
      const int rows = 1 + static_cast<int>(random_() % 170);
      const int columns = 1 + static_cast<int>(random_() % 100);
      const TestMatrix weight(dtype, rows, columns, random_);
      const std::vector<float> bias = Random(Padded(rows));
      std::vector<float> input = Random(tokens * Padded(columns));
      const std::vector<float> out =
          Multiply(input, {.num_tokens = tokens, .weight = weight.packed, .bias = bias.data()}, 2);

      if (kernels_.rounds_inputs && dtype == DType::kBFloat16) {
        std::ranges::transform(input, input.begin(), RoundToBFloat16);
      }
      for (int token = 0; token < tokens; ++token) {
        for (int row = 0; row < rows; ++row) {
          const auto [sum, bound] = weight.Dot(row, &input[token * Padded(columns)]);
          ASSERT_NEAR(out[token * Padded(rows) + row], sum + bias[row], bound)
              << tokens << " x " << rows << " x " << columns;
        }
      }
    }
  }
}

// AMX takes an input that outgrows the cache in several passes.
TEST_P(MatMuls, MatMulOfAWideInput) {
  constexpr int kTokens = 130;
  constexpr int kRows = 64;
  constexpr int kColumns = 4160;
  const TestMatrix weight(DType::kBFloat16, kRows, kColumns, random_);
  const std::vector<float> bias = Random(kRows);
  std::vector<float> input = Random(kTokens * kColumns);
  std::ranges::transform(input, input.begin(), RoundToBFloat16);
  MatMulTask product = {.num_tokens = kTokens,
                        .weight = weight.packed,
                        .bias = bias.data(),
                        .activation = Activation::kRelu};
  const std::vector<float> out = Multiply(input, product, 1);
  for (int i = 0; i < kTokens * kRows; ++i) {
    const auto [sum, bound] = weight.Dot(i % kRows, &input[i / kRows * kColumns]);
    ASSERT_NEAR(out[i], std::max(sum + bias[i % kRows], 0.0), bound);
  }
  input.resize(kColumns);  // One token takes its columns in one pass.
  product.num_tokens = 1;
  EXPECT_EQ(Multiply(input, product, 1), std::vector(out.begin(), out.begin() + kRows));
}

TEST_P(MatMuls, GatedMatMul) {
  constexpr int kTokens = 14;
  constexpr int kRows = 288;
  constexpr int kColumns = 64;
  const TestMatrix gate(DType::kFloat32, kRows, kColumns, random_);
  const TestMatrix up(DType::kFloat32, kRows, kColumns, random_);
  const std::vector<float> input = Random(kTokens * kColumns);
  const std::vector<float> gate_bias = Random(kRows, 100);  // Far into both tails.
  for (const Activation activation : kAllActivations) {
    const std::vector<float> out = Multiply(input,
                                            {.num_tokens = kTokens,
                                             .weight = up.packed,
                                             .gate = gate.packed,
                                             .gate_bias = gate_bias.data(),
                                             .activation = activation},
                                            1);
    for (int i = 0; i < kTokens * kRows; ++i) {
      const float* x = &input[i / kRows * kColumns];
      const double gate_value = gate.Dot(i % kRows, x).first + gate_bias[i % kRows];
      const auto [up_value, bound] = up.Dot(i % kRows, x);
      ASSERT_NEAR(out[i], Activated(activation, gate_value) * up_value,
                  bound * (8 + 2 * std::abs(gate_value)));
    }
  }
}

TEST_P(MatMuls, AProductDoesNotDependOnItsBatchOrThreads) {
  const TestMatrix weight(DType::kBFloat16, 224, 96, random_);
  const std::vector<float> input = Random(50 * 96);
  const std::vector<float> whole = Multiply(input, {.num_tokens = 50, .weight = weight.packed}, 3);
  for (int tokens = 1; tokens < 15; ++tokens) {
    const auto part = Multiply(input, {.num_tokens = tokens, .weight = weight.packed}, 1);
    EXPECT_TRUE(std::equal(part.begin(), part.end(), whole.begin())) << tokens;
  }
}

TEST_P(MatMuls, QuantizedMatMulInEveryFormat) {
  for (const Quantization& format : QuantizedFormats()) {
    for (const int tokens : {1, 2, 13}) {
      const int rows = 1 + static_cast<int>(random_() % 130);
      const int columns = kPadding * (1 + static_cast<int>(random_() % 7));
      const TestMatrix weight(format, rows, columns, random_);
      const std::vector<float> bias = Random(Padded(rows));
      std::vector<float> input = Random(tokens * columns);
      for (int i = 0; i < std::ssize(input); ++i) input[i] = std::ldexp(input[i], i / kPadding % 5);
      const MatMulTask product = {
          .num_tokens = tokens, .weight = weight.packed, .bias = bias.data()};
      const std::vector<float> exact = Multiply(input, product, 1, /*exact=*/true);
      const std::vector<float> fast = Multiply(input, product, 1);

      for (int i = 0; i < std::ssize(exact); ++i) {
        const int row = i % Padded(rows);
        const float* x = &input[i / Padded(rows) * columns];
        const auto [sum, bound] = row < rows ? weight.Dot(row, x) : std::pair(0.0, 0.0);
        const double rounding =
            row < rows && format.is_integer() ? weight.RoundingBound(row, x) : 0;
        ASSERT_NEAR(exact[i], sum + bias[row], bound) << Describe(format) << ", tokens " << tokens;
        ASSERT_NEAR(fast[i], sum + bias[row], bound + rounding)
            << Describe(format) << ", tokens " << tokens;
      }
    }
  }
}

// With nothing to round, the bound is tight enough to show one wrong code, or a saturated sum.
TEST_P(MatMuls, IntegerMatMulOfInputsThatInt8Holds) {
  constexpr int kTokens = 9;
  constexpr int kRows = 96;
  constexpr int kColumns = 160;
  std::vector<float> input(kTokens * kColumns);
  for (int i = 0; i < std::ssize(input); ++i) {
    const int code = i % kPadding == 5 ? -127 : static_cast<int>(random_() % 255) - 127;
    input[i] = std::ldexp(static_cast<float>(code), -(i / kPadding % 7));
  }
  std::fill_n(&input[0], kColumns, 127);
  std::fill_n(&input[kColumns], kColumns, -127);
  std::fill_n(&input[2 * kColumns], kColumns, 0);
  for (const Quantization& format : QuantizedFormats()) {
    if (!format.is_integer()) continue;
    TestMatrix weight(format, kRows, kColumns, random_);
    for (const bool all_codes_greatest : {false, true}) {
      if (all_codes_greatest) {
        std::fill_n(weight.storage.begin(), QuantizedSizes(format, kRows, kColumns).codes_bytes,
                    std::byte{0xff});
        for (int row = 0; row < kRows; ++row)
          UnpackQuantizedRow(weight.packed, row, &weight.values[row * kColumns]);
      }
      const auto out = Multiply(input, {.num_tokens = kTokens, .weight = weight.packed}, 1);
      for (int i = 0; i < kTokens * kRows; ++i) {
        const auto [sum, bound] = weight.Dot(i % kRows, &input[i / kRows * kColumns]);
        // Equal terms round the same way, so errors add up, and do not walk at random.
        ASSERT_NEAR(out[i], sum, bound * std::sqrt(kColumns) / 2) << Describe(format);
      }
    }
  }
}

TEST_P(MatMuls, AQuantizedProductDoesNotDependOnItsBatchOrThreads) {
  constexpr int kTokens = 110;  // More than share any decoded or unpacked weight.
  constexpr int kRows = 96;
  constexpr int kColumns = 96;
  const std::vector<float> input = Random(kTokens * kColumns);
  for (const Quantization& format : QuantizedFormats()) {
    const TestMatrix weight(format, kRows, kColumns, random_);
    const auto whole = Multiply(input, {.num_tokens = kTokens, .weight = weight.packed}, 3);
    for (const int tokens : {1, 2, 5, 37, 49}) {
      const std::vector<float> last(input.end() - tokens * kColumns, input.end());
      const auto part = Multiply(last, {.num_tokens = tokens, .weight = weight.packed}, 1);
      EXPECT_TRUE(std::equal(part.rbegin(), part.rend(), whole.rbegin()))
          << Describe(format) << ", tokens " << tokens;
    }
  }
}

TEST_P(MatMuls, TheExactProductIsThatOfTheDecodedWeights) {
  constexpr int kRows = 96;
  constexpr int kColumns = 160;
  for (const Quantization& format : QuantizedFormats()) {
    const TestMatrix weight(format, kRows, kColumns, random_);
    std::vector<std::byte> storage(PackedBytes(DType::kFloat32, kRows, kColumns));
    const PackedMatrix decoded = {storage.data(), DType::kFloat32, kRows, kColumns};
    PackRows(weight.values.data(), DType::kFloat32, kRows, kColumns, decoded, 0);
    for (const int tokens : {1, 3}) {
      const std::vector<float> input = Random(tokens * kColumns);
      EXPECT_EQ(Multiply(input, {.num_tokens = tokens, .weight = weight.packed}, 1, /*exact=*/true),
                Multiply(input, {.num_tokens = tokens, .weight = decoded}, 1))
          << Describe(format);
    }
  }
}

TEST_P(MatMuls, AGateMayHaveAnotherFormat) {
  constexpr int kTokens = 50;
  constexpr int kRows = 160;
  constexpr int kColumns = 64;
  const std::vector<float> input = Random(kTokens * kColumns, 0.1F);
  const auto row = [&](int token, int /*rank*/) { return &input[token * kColumns]; };
  const TestMatrix matrices[] = {
      {DType::kBFloat16, kRows, kColumns, random_},
      {{Codes::kInt4, true, DType::kFloat16, 32}, kRows, kColumns, random_},
      {{Codes::kNf4, false, DType::kFloat32, 64}, kRows, kColumns, random_}};
  const std::vector<float> bias = Random(kRows);
  for (const TestMatrix& gate : matrices) {
    const auto gates =
        Multiply(input, {.num_tokens = kTokens, .weight = gate.packed, .bias = bias.data()}, 1);
    for (const TestMatrix& up : matrices) {
      const auto values = Multiply(input, {.num_tokens = kTokens, .weight = up.packed}, 1);
      std::vector<float> out = gates;
      MultiplyInto(out, {row},
                   {.num_tokens = kTokens,
                    .weight = up.packed,
                    .out_holds_gates = true,
                    .activation = Activation::kSilu},
                   2);
      for (int i = 0; i < kTokens * kRows; ++i) {
        const double expected = Activated(Activation::kSilu, gates[i]) * values[i];
        ASSERT_NEAR(out[i], expected, 8 * kEpsilon * std::abs(expected));
      }
      if (&gate != &up) continue;
      EXPECT_EQ(out, Multiply(input,
                              {.num_tokens = kTokens,
                               .weight = up.packed,
                               .gate = gate.packed,
                               .gate_bias = bias.data(),
                               .activation = Activation::kSilu},
                              2));
    }
  }
}

TEST_P(MatMuls, AnOrderRearrangesTheInput) {
  constexpr int kTokens = 20;
  constexpr int kColumns = 544;
  constexpr int kWidth = 300;
  const std::vector<float> input = Random(kTokens * kWidth);
  const auto row = [&](int token, int /*thread*/) { return &input[token * kWidth]; };
  std::vector<int32_t> order(kColumns, -1);
  std::vector<float> gathered(kTokens * kColumns);
  for (int i = 0; i < kColumns; ++i) {
    if (i % 9 == 0) continue;
    order[i] = static_cast<int32_t>(random_() % kWidth);
    for (int token = 0; token < kTokens; ++token) {
      gathered[token * kColumns + i] = row(token, 0)[order[i]];
    }
  }
  const TestMatrix weight({Codes::kInt4, true, DType::kFloat16, 128}, 32, kColumns, random_);
  const MatMulTask product = {.num_tokens = kTokens, .weight = weight.packed};
  for (const bool exact : {false, true}) {
    std::vector<float> out(kTokens * 32);
    MultiplyInto(out, {row, order.data()}, product, 2, exact);
    EXPECT_EQ(out, Multiply(gathered, product, 1, exact));
  }
}

TEST_P(MatMuls, RoundingAnInputHidesNoOverflow) {
  for (const Quantization& format : QuantizedFormats()) {
    const TestMatrix weight(format, 32, 64, random_);
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      std::vector<float> input = Random(2 * 64);
      input[random_() % 64] = bad;
      const auto out = Multiply(input, {.num_tokens = 2, .weight = weight.packed}, 1);
      for (int i = 0; i < 2 * 32; ++i)
        ASSERT_EQ(std::isfinite(out[i]), i >= 32) << Describe(format);
    }
  }
}

TEST_P(MatMuls, WithoutAGateTheProductItselfIsActivated) {
  constexpr int kTokens = 15;
  constexpr int kRows = 160;
  const std::vector<float> input = Random(kTokens * 64);
  std::vector<float> bias = Random(kRows, 6);
  std::ranges::copy(std::array{100.0F, -100.0F, NAN}, bias.begin());
  const TestMatrix matrices[] = {{DType::kFloat16, kRows, 64, random_},
                                 {{Codes::kInt4, true, DType::kFloat16, 32}, kRows, 64, random_},
                                 {{Codes::kNf4, false, DType::kFloat32, 64}, kRows, 64, random_}};
  for (const TestMatrix& weight : matrices) {
    MatMulTask product = {.num_tokens = kTokens, .weight = weight.packed, .bias = bias.data()};
    const std::vector<float> values = Multiply(input, product, 1);
    for (const Activation activation : kAllActivations) {
      product.activation = activation;
      const std::vector<float> out = Multiply(input, product, 2);
      for (int i = 0; i < kTokens * kRows; ++i) {
        ASSERT_EQ(std::isnan(out[i]), i % kRows == 2);
        if (i % kRows == 2) continue;
        ASSERT_NEAR(out[i], Activated(activation, values[i]), 4 * kEpsilon * std::abs(values[i]));
      }
    }
  }
}

TEST_P(MatMuls, TheStartUpCheckPassesThemAndCatchesAFault) {
  EXPECT_TRUE(AgreesWithPortable(kernels_));
  static const MatMulKernel* sound;
  for (const auto kernel :
       {&CpuKernels::float32_matmul, &CpuKernels::float16_matmul, &CpuKernels::bfloat16_matmul,
        &CpuKernels::decoding_matmul, &CpuKernels::integer_matmul}) {
    sound = &(kernels_.*kernel);
    CpuKernels faulty = kernels_;
    (faulty.*kernel).multiply = [](const MatMulTask& task) {
      sound->multiply(task);
      if (task.num_tokens > 12) std::swap(task.out[0], task.out[1]);
    };
    EXPECT_FALSE(AgreesWithPortable(faulty));
  }
}

INSTANTIATE_TEST_SUITE_P(Isa, MatMuls, testing::ValuesIn(KernelsToTest()), NameOfKernels);

TEST(QuantizedMatrix, ARowReadsBackAsItsWeights) {
  std::mt19937 random(1);
  for (const Quantization& format : QuantizedFormats()) {
    const TestMatrix matrix(format, 37, 160, random);
    std::vector<float> rows(matrix.values.size());
    for (int row = 0; row < 37; ++row) UnpackQuantizedRow(matrix.packed, row, &rows[row * 160]);
    EXPECT_EQ(rows, matrix.values) << Describe(format);
  }
}

}  // namespace
}  // namespace lockstep
