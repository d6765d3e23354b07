#include "kernels/cuda/matmul.h"

#include <cmath>
#include <utility>

#include <gtest/gtest.h>

#include "tests/cuda/kernels/invariance.h"
#include "tests/cuda/kernels/test_matrix.h"
#include "tests/support/activations.h"

namespace lockstep::cuda {
namespace {

using enum Activation;
using enum DType;

struct Case {
  DType dtype;
  DType out_dtype;
  int num_tokens, num_outputs, depth;
  bool gated, biased;
  Activation activation = kNone;
};

// Holds what `multiply` gives to the formula, and returns it.
Table ExpectProduct(const Case& c, auto multiply) {
  std::mt19937 random(1);
  const TestMatrix input(c.dtype, c.num_tokens, c.depth, random);
  const TestMatrix weight(c.dtype, c.num_outputs, c.depth, random, 0.2F);
  const TestMatrix gate(c.dtype, c.num_outputs, c.depth, random, 0.2F);
  const TestMatrix biases(kFloat32, 2, c.num_outputs, random);
  const TestMatrix out(c.out_dtype, c.num_tokens, c.num_outputs + 32, random);
  multiply(
      MatMulParams{.dtype = c.dtype,
                   .input = input.view(),
                   .num_tokens = c.num_tokens,
                   .num_outputs = c.num_outputs,
                   .depth = c.depth,
                   .weight = weight.view().data,
                   .bias = c.biased ? biases.floats() : nullptr,
                   .gate = c.gated ? gate.view().data : nullptr,
                   .gate_bias = c.gated && c.biased ? biases.floats() + c.num_outputs : nullptr,
                   .activation = c.activation,
                   .out = out.view(),
                   .out_dtype = c.out_dtype});

  const Table result = out.Read();
  for (int token = 0; token < c.num_tokens; ++token) {
    for (int n = 0; n < c.num_outputs; ++n) {
      double value = c.biased ? biases[0][n] : 0;
      double gate_value = c.biased ? biases[1][n] : 0;
      for (int k = 0; k < c.depth; ++k) {
        value += double{input[token][k]} * weight[n][k];
        gate_value += double{input[token][k]} * gate[n][k];
      }
      value =
          c.gated ? Activated(c.activation, gate_value) * value : Activated(c.activation, value);
      EXPECT_NEAR(result[token][n], value, Rounding(c.out_dtype, value) + c.depth * 0x1p-23)
          << c.num_tokens << " x " << c.num_outputs << " x " << c.depth;
    }
    EXPECT_EQ(result[token][c.num_outputs], out[token][c.num_outputs]);
  }
  return result;
}

class MatMulTest : public testing::TestWithParam<Variant> {};

// The small batches go to SkinnyMatMul.
TEST_P(MatMulTest, AtAwkwardSizes) {
  for (const Case& c : {Case{kBFloat16, kBFloat16, 1, 32, 32, false, false},
                        Case{kBFloat16, kFloat32, 8, 96, 160, false, true},
                        Case{kBFloat16, kBFloat16, 9, 64, 800, false, true},
                        Case{kBFloat16, kFloat32, 16, 32, 96, false, false},
                        Case{kBFloat16, kBFloat16, 2, 32, 2080, true, false, kSilu},
                        Case{kBFloat16, kBFloat16, 13, 64, 224, true, true, kGeluTanh},
                        Case{kFloat32, kFloat32, 5, 32, 64, true, true, kSilu},
                        Case{kBFloat16, kBFloat16, 3, 64, 96, false, true, kRelu},
                        Case{kBFloat16, kFloat32, 12, 64, 96, false, true, kGelu},
                        Case{kBFloat16, kBFloat16, 17, 96, 32, false, true, kGelu},
                        Case{kBFloat16, kFloat32, 35, 64, 224, true, true, kSilu},
                        Case{kBFloat16, kBFloat16, 130, 96, 96, true, false, kGeluTanh},
                        Case{kBFloat16, kFloat32, 65, 160, 64, false, false}}) {
    ExpectProduct(c, [](const MatMulParams& params) {
      InvariantMatMul(GetParam(), params, /*num_multiprocessors=*/0, nullptr);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Variants, MatMulTest, testing::Values(Variant::kFast, Variant::kPlain));

// Depths that leave some chains a run more than others, with no split, two, and three.
TEST(SkinnyMatMul, EveryTileGivesTheSameBitsHoweverTheDepthIsSplit) {
  for (const auto& [c, num_multiprocessors] :
       {std::pair(Case{kBFloat16, kFloat32, 1, 32, 3232, false, true}, 0),
        std::pair(Case{kBFloat16, kFloat32, 3, 32, 3232, true, true, kSilu}, 4),
        std::pair(Case{kBFloat16, kFloat32, 11, 64, 3232, false, true}, 132)}) {
    std::vector<Table> results;
    for (const SkinnyTile tile : kSkinnyTiles) {
      const SkinnyOptions options = {num_multiprocessors, SplitScratchOfTests(), tile, true};
      results.push_back(ExpectProduct(c, [&](const MatMulParams& params) {
        SkinnyMatMul(Variant::kFast, params, options, nullptr);
      }));
      EXPECT_EQ(results.back(), results.front());
    }
  }
}

void ExpectInvariance(Variant variant, DType dtype, int depth, bool gated, Activation activation,
                      std::span<const Part> parts) {
  std::mt19937 random(3);
  const TestMatrix weight(dtype, parts[0].outputs.size(), depth, random, 0.2F);
  const TestMatrix gate(dtype, parts[0].outputs.size(), depth, random, 0.2F);
  const auto multiply = [&](MatMulParams params, const Part& part) {
    params.weight = weight.view(part.outputs.begin).data;
    if (gated) params.gate = gate.view(part.outputs.begin).data;
    InvariantMatMul(variant, params, part.num_multiprocessors, nullptr);
  };
  ExpectSameBitsInEachPart(dtype, depth, gated, activation, parts, random, multiply);
}

// Large blocks, small ones for want of tokens and for want of blocks, and both skinny kernels.
TEST(InvariantMatMul, FastKernelsAgreeInEveryBit) {
  constexpr Part kParts[] = {{{0, 131}, {0, 96}},      {{61, 130}, {5, 37}, 1},
                             {{3, 70}, {43, 75}, 132}, {{110, 131}, {21, 85}, 4},
                             {{119, 131}, {1, 65}},    {{7, 15}, {30, 94}},
                             {{130, 131}, {64, 96}}};
  // Chains with two runs, with one and a bit, and with one; then some with none.
  ExpectInvariance(Variant::kFast, kBFloat16, 1248, false, kNone, kParts);
  ExpectInvariance(Variant::kFast, kBFloat16, 416, true, kSilu, kParts);
  ExpectInvariance(Variant::kFast, kBFloat16, 160, true, kGeluTanh, kParts);
  ExpectInvariance(Variant::kFast, kBFloat16, 64, false, kGelu, kParts);
}

TEST(InvariantMatMul, PlainKernelsAgreeInEveryBit) {
  constexpr Part kParts[] = {{{0, 18}, {0, 64}}, {{15, 18}, {5, 37}, 132}};
  ExpectInvariance(Variant::kPlain, kBFloat16, 160, true, kSilu, kParts);
  ExpectInvariance(Variant::kFast, kFloat32, 160, false, kGelu, kParts);
}

TEST(FinishMatMul, AddsBiasesAndActivates) {
  std::mt19937 random(2);
  constexpr int kOutputs = 544;
  for (const DType dtype : {kBFloat16, kFloat32}) {
    for (const auto& [gated, activation] :
         {std::pair(false, kNone), {false, kRelu}, {false, kGelu}, {true, kSilu}}) {
      const TestMatrix values(dtype, 3, kOutputs, random);
      const TestMatrix gates(dtype, 3, kOutputs, random, 120);  // Far into both tails.
      const TestMatrix bias(kFloat32, 1, kOutputs, random);
      FinishMatMul({.dtype = dtype,
                    .num_tokens = 3,
                    .num_outputs = kOutputs,
                    .bias = bias.floats(),
                    .gate = gated ? gates.view().data : nullptr,
                    .gate_bias = gated ? bias.floats() : nullptr,
                    .activation = activation,
                    .out = values.view(),
                    .out_dtype = dtype},
                   gates.view(), nullptr);
      const Table result = values.Read();
      for (int i = 0; i < 3 * kOutputs; ++i) {
        const auto [token, n] = std::div(i, kOutputs);
        double expected = double{values[token][n]} + bias[0][n];
        expected = gated ? Activated(activation, double{gates[token][n]} + bias[0][n]) * expected
                         : Activated(activation, expected);
        ASSERT_NEAR(result[token][n], expected, Rounding(dtype, expected));
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::cuda
