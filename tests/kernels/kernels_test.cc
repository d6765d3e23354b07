// Every instruction set that this CPU has, against the textbook formulas in double precision.

#include "kernels/cpu/kernels.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "worker/backend/cpu/kernel_choice.h"
#include "worker/backend/cpu/matmul.h"

namespace lockstep {

extern const CpuKernels kEmulatedDotKernels;

namespace {

constexpr double kEpsilon = 0x1p-23;

float RoundToBFloat16(float value) { return BFloat16ToFloat(FloatToBFloat16(value)); }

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

double Activate(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  return 0.5 * x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

class Kernels : public testing::TestWithParam<const CpuKernels*> {
 protected:
  std::vector<float> Random(int size, float limit = 1) {
    std::vector<float> values(size);
    for (float& value : values) value = std::uniform_real_distribution(-limit, limit)(random_);
    return values;
  }

  std::vector<float> Multiply(const std::vector<float>& input, MatMulTask product, int threads) {
    std::vector<float> scratch(input.size());
    std::vector<float> out(int64_t{product.num_tokens} * product.weight.rows, NAN);
    product.out = out.data();
    product.out_stride = product.weight.rows;
    ThreadPool pool(threads);
    ParallelMatMul(kernels_, pool, scratch)
        .Run([&](int token) { return &input[int64_t{token} * product.weight.columns]; }, product);
    return out;
  }

  const CpuKernels& kernels_ = *GetParam();
  std::mt19937 random_{1};
};

TEST_P(Kernels, MatMulAtAwkwardSizes) {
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

TEST_P(Kernels, GatedMatMul) {
  constexpr int kTokens = 14;
  constexpr int kRows = 288;
  constexpr int kColumns = 64;
  const TestMatrix gate(DType::kFloat32, kRows, kColumns, random_);
  const TestMatrix up(DType::kFloat32, kRows, kColumns, random_);
  const std::vector<float> input = Random(kTokens * kColumns);
  const std::vector<float> gate_bias = Random(kRows, 100);  // Far into both tails.
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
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
      ASSERT_NEAR(out[i], Activate(activation, gate_value) * up_value,
                  bound * (8 + 2 * std::abs(gate_value)));
    }
  }
}

TEST_P(Kernels, AProductDoesNotDependOnItsBatchOrThreads) {
  const TestMatrix weight(DType::kBFloat16, 224, 96, random_);
  const std::vector<float> input = Random(50 * 96);
  const std::vector<float> whole = Multiply(input, {.num_tokens = 50, .weight = weight.packed}, 3);
  for (int tokens = 1; tokens < 15; ++tokens) {
    const auto part = Multiply(input, {.num_tokens = tokens, .weight = weight.packed}, 1);
    EXPECT_TRUE(std::equal(part.begin(), part.end(), whole.begin())) << tokens;
  }
}

TEST_P(Kernels, AttentionOverShuffledPages) {
  struct Case {
    DType dtype;
    int head_dim, first_position, window;
    float scale;
  };
  for (const auto& [dtype, head_dim, first_position, window, scale] :
       {Case{DType::kBFloat16, 64, 0, 1000, 0.5F}, Case{DType::kFloat32, 24, 500, 1000, 1},
        Case{DType::kBFloat16, 128, 250, 5, 0.3F}, Case{DType::kBFloat16, 256, 510, 260, 0.2F},
        Case{DType::kFloat32, 64, 300, 1000, 30}}) {  // The last is nearly one-hot.
    constexpr int kQueries = 41;
    const int num_keys = first_position + kQueries;
    std::vector<float> keys = Random(num_keys * head_dim);
    std::vector<float> values = Random(num_keys * head_dim);
    std::ranges::transform(keys, keys.begin(), RoundToBFloat16);
    std::ranges::transform(values, values.begin(), RoundToBFloat16);

    const KvBlockFormat format = {dtype, head_dim};
    std::vector<int32_t> pages(CeilDiv(num_keys, kBlockTokens));
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random_);
    std::vector<std::byte> cache(pages.size() * format.bytes());
    for (int key = 0; key < num_keys; ++key) {
      std::byte* block = &cache[pages[key / kBlockTokens] * format.bytes()];
      const int token = key % kBlockTokens;
      PackRows(&keys[key * head_dim], DType::kFloat32, 1, head_dim, format.Keys(block), token);
      PackColumn(&values[key * head_dim], head_dim, format.Values(block), token);
    }

    const std::vector<float> vectors = Random(kQueries * head_dim);
    std::vector<float> out(vectors.size());
    std::vector<AttentionTask::Query> queries;
    for (int i = 0; i < kQueries; ++i) {
      queries.push_back({&vectors[i * head_dim], first_position + i, &out[i * head_dim]});
    }
    kernels_.attend({queries.data(), kQueries, scale, window, format, cache.data(), format.bytes(),
                     pages.data(), static_cast<int>(pages.size())});

    for (const auto& [vector, position, result] : queries) {
      std::vector<double> expected(head_dim);
      double total = 0;
      for (int key = std::max(position + 1 - window, 0); key <= position; ++key) {
        const double weight = std::exp(
            scale * std::inner_product(vector, vector + head_dim, &keys[key * head_dim], 0.0));
        total += weight;
        for (int i = 0; i < head_dim; ++i) expected[i] += weight * values[key * head_dim + i];
      }
      for (int i = 0; i < head_dim; ++i) {
        ASSERT_NEAR(result[i], expected[i] / total, (1 + scale) * head_dim * kEpsilon) << position;
      }
    }
  }
}

TEST_P(Kernels, RowsOfEveryLength) {
  for (int size = 2; size < 70; size += 2) {
    const std::vector<float> x = Random(size, 40);
    const std::vector<float> weight = Random(size);
    const double rms = std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / size + 1);
    const float max = std::ranges::max(x);
    constexpr float kGuard = 7;
    std::vector<float> normed(size + 1, kGuard);
    std::vector<float> powers = normed;
    std::vector<float> capped = x;
    kernels_.rms_norm(x.data(), weight.data(), size, 1, normed.data());
    kernels_.soft_cap(30, size, capped.data());
    const float total = kernels_.exponentiate(x.data(), size, 0, 1, powers.data());

    double expected_total = 0;
    for (int i = 0; i < size; ++i) {
      const double power = std::exp(double{x[i]});
      expected_total += power;
      ASSERT_NEAR(powers[i], power, 2 * kEpsilon * power);
      ASSERT_NEAR(normed[i], x[i] / rms * weight[i], 16 * kEpsilon);
      ASSERT_NEAR(capped[i], 30 * std::tanh(x[i] / 30.0), 60 * kEpsilon);
    }
    EXPECT_NEAR(total, expected_total, 8 * kEpsilon * expected_total);
    EXPECT_EQ(normed[size], kGuard);
    EXPECT_EQ(powers[size], kGuard);
    EXPECT_EQ(kernels_.max(x.data(), size), max);
    EXPECT_EQ(kernels_.count_from(x.data(), size, 3),
              std::ranges::count_if(x, [](float value) { return value >= 3; }));
  }
}

TEST_P(Kernels, NothingHidesAnOverflow) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (const int place : {0, 17, 34}) {
      std::vector<float> x = Random(35);
      x[place] = bad;
      EXPECT_TRUE(std::isnan(kernels_.max(x.data(), 35)));
    }
  }
  std::vector<float> huge(32, 1e30F);  // Their squares overflow.
  kernels_.rms_norm(huge.data(), Random(32).data(), 32, 1e-6F, huge.data());
  EXPECT_TRUE(std::isnan(huge[0]));
}

TEST_P(Kernels, TheStartUpCheckPassesThemAndCatchesAFault) {
  EXPECT_TRUE(AgreesWithPortable(kernels_));
  CpuKernels faulty = kernels_;
  faulty.matmul = [](const MatMulTask& task) {
    GetParam()->matmul(task);
    if (task.num_tokens == 7) std::swap(task.out[0], task.out[1]);
  };
  EXPECT_FALSE(AgreesWithPortable(faulty));
}

std::vector<const CpuKernels*> KernelsToTest() {
  std::vector<const CpuKernels*> all = SupportedCpuKernels();
  all.push_back(&kEmulatedDotKernels);
  return all;
}

INSTANTIATE_TEST_SUITE_P(Isa, Kernels, testing::ValuesIn(KernelsToTest()),
                         [](const auto& test) { return test.param->name; });

TEST(Types, Float16WidensAsIeee754Says) {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const int exponent = bits >> 10;
    const double value =
        std::ldexp((bits & 1023) + (exponent > 0 ? 1024 : 0), std::max(exponent, 1) - 25);
    ASSERT_EQ(Float16ToFloat(bits), value);
    ASSERT_EQ(Float16ToFloat(bits | 0x8000), -value);
  }
  EXPECT_EQ(Float16ToFloat(0xfc00), -INFINITY);
  EXPECT_TRUE(std::isnan(Float16ToFloat(0x7c01)));
}

TEST(Types, BFloat16RoundsTiesToEven) {
  EXPECT_EQ(RoundToBFloat16(257), 256);
  EXPECT_EQ(RoundToBFloat16(259), 260);
  EXPECT_EQ(RoundToBFloat16(257.5F), 258);
  EXPECT_TRUE(std::isnan(RoundToBFloat16(std::bit_cast<float>(0x7fffffff))));
}

}  // namespace
}  // namespace lockstep
