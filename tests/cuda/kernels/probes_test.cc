#include "worker/backend/cuda/probes.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace lockstep::cuda {
namespace {

using ::testing::Contains;
using ::testing::FloatNear;
using ::testing::Gt;
using ::testing::Pointwise;

// Both sum the same exact products in fp32, in different orders.
TEST(Probes, MatMulVariantsAgree) {
  const std::vector<float> plain = ProbeMatMul(Variant::kPlain);
  EXPECT_THAT(plain, Contains(Gt(1)));
  EXPECT_THAT(ProbeMatMul(Variant::kFast), Pointwise(FloatNear(1e-4), plain));
}

// FP4's table is rounded the most, and still by far less than start-up allows.
TEST(Probes, QuantizedMatMulVariantsAgree) {
  for (const Quantization& format : {Quantization{Codes::kInt4, true, DType::kFloat16},
                                     {Codes::kInt8, false, DType::kFloat16},
                                     {Codes::kFp8, false, DType::kBFloat16},
                                     {Codes::kNf4},
                                     {Codes::kFp4}}) {
    const std::vector<float> plain = ProbeQuantizedMatMul(Variant::kPlain, {&format, 1});
    EXPECT_THAT(plain, Contains(Gt(0.5)));
    EXPECT_THAT(ProbeQuantizedMatMul(Variant::kFast, {&format, 1}),
                Pointwise(FloatNear(0x1p-7), plain));
  }
}

}  // namespace
}  // namespace lockstep::cuda
