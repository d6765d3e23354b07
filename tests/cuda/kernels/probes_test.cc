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

}  // namespace
}  // namespace lockstep::cuda
