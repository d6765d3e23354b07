#include "kernels/types.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include <gtest/gtest.h>

#include "tests/kernels/support.h"

namespace lockstep {
namespace {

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

TEST(Types, EveryFiniteHalfIsStoredAsItWasRead) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (int bits = 0; bits <= 0xffff; ++bits) {
      uint16_t halves[2] = {static_cast<uint16_t>(bits)};
      const float value = ElementToFloat(halves, dtype, 0);
      if (!std::isfinite(value)) continue;
      StoreElement(value, halves, dtype, 1);
      ASSERT_EQ(halves[1], bits);
    }
  }
}

}  // namespace
}  // namespace lockstep
