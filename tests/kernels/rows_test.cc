// Norms and the other kernels over one row, against the formulas in double precision.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include <gtest/gtest.h>

#include "tests/kernels/kernels_to_test.h"
#include "tests/kernels/support.h"

namespace lockstep {
namespace {

class RowKernels : public KernelTest {};

// The variance is a millionth of the mean's square, so a sum of raw squares would lose it.
TEST_P(RowKernels, LayerNormFarFromZero) {
  for (const int size : {7, 16, 42, 768}) {
    constexpr float kOffset = 1000;
    std::vector<float> x = Random(size, 2);
    for (float& value : x) value += kOffset;
    const std::vector<float> weight = Random(size);
    const std::vector<float> bias = Random(size);
    const double mean = std::accumulate(x.begin(), x.end(), 0.0) / size;
    double variance = 0;
    for (const float value : x) variance += (value - mean) * (value - mean) / size;

    std::vector<float> out(size + 1, 7);
    kernels_.layer_norm(x.data(), weight.data(), bias.data(), size, 1, out.data());
    for (int i = 0; i < size; ++i) {
      ASSERT_NEAR(out[i], (x[i] - mean) / std::sqrt(variance + 1) * weight[i] + bias[i],
                  4 * kEpsilon * kOffset);
    }
    EXPECT_EQ(out[size], 7);
  }
}

TEST_P(RowKernels, RowsOfEveryLength) {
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

TEST_P(RowKernels, NothingHidesAnOverflow) {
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

INSTANTIATE_TEST_SUITE_P(Isa, RowKernels, testing::ValuesIn(KernelsToTest()), NameOfKernels);

}  // namespace
}  // namespace lockstep
