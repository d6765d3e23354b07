// Which lane holds which element, against CuTe's description of the same instructions.
#include "tests/cuda/emulator/fragments.h"

#include <gtest/gtest.h>

#if __has_include(<cute/layout.hpp>)

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <numeric>
#include <random>

#include "kernels/types.h"

namespace lockstep::emulator {
namespace {

// A layout takes (lane, element) to a column-major index: of (m, k) for A, (n, k) for B and (m, n)
// for the sums.
TEST(Fragments, MmaMatchesCuTe) {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  std::minstd_rand random;
  float a[16 * 16];
  float b[8 * 16];
  float sums[16 * 8];
  // Small whole numbers, whose sums are exact.
  const auto draw = [&] { return static_cast<float>(random() % 255) - 127; };
  std::ranges::generate(a, draw);
  std::ranges::generate(b, draw);
  std::ranges::generate(sums, draw);

  MmaFragments fragments;
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto pair = [&](const float* matrix, auto layout, int i) {
      return FloatToBFloat16(matrix[layout(lane, 2 * i)]) |
             uint32_t{FloatToBFloat16(matrix[layout(lane, 2 * i + 1)])} << 16;
    };
    for (int i = 0; i < 4; ++i) fragments.a[lane][i] = pair(a, Traits::ALayout{}, i);
    for (int i = 0; i < 2; ++i) fragments.b[lane][i] = pair(b, Traits::BLayout{}, i);
    for (int i = 0; i < 4; ++i) fragments.sums[lane][i] = sums[Traits::CLayout{}(lane, i)];
  }
  MultiplyFragments(fragments);

  for (int i = 0; i < 16 * 8; ++i) {
    for (int k = 0; k < 16; ++k) sums[i] += a[i % 16 + 16 * k] * b[i / 16 + 8 * k];
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      ASSERT_EQ(fragments.sums[lane][i], sums[Traits::CLayout{}(lane, i)]) << lane << ", " << i;
    }
  }
}

// Both layouts take (lane, bit) to a bit of the 512 bytes that are moved.
template <typename Instruction>
bool LoadsLike(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  uint16_t elements[256];
  std::iota(std::begin(elements), std::end(elements), 0);
  const void* rows[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    rows[lane] = &elements[typename Traits::SrcLayout{}(lane, 0) / 16];
  }
  uint32_t registers[kLanes][4];
  LoadFragments(rows, transposed, registers);

  for (int lane = 0; lane < kLanes; ++lane) {
    for (int bit = 0; bit < 128; bit += 16) {
      const uint16_t element = registers[lane][bit / 32] >> bit % 32;
      if (element != typename Traits::DstLayout{}(lane, bit) / 16) return false;
    }
  }
  return true;
}

TEST(Fragments, LdmatrixMatchesCuTe) {
  EXPECT_TRUE(LoadsLike<cute::SM75_U32x4_LDSM_N>(false));
  EXPECT_TRUE(LoadsLike<cute::SM75_U16x8_LDSM_T>(true));
  EXPECT_FALSE(LoadsLike<cute::SM75_U16x8_LDSM_T>(false));
}

}  // namespace
}  // namespace lockstep::emulator

#else

TEST(Fragments, MatchCuTe) {
  GTEST_SKIP() << "CUTLASS's headers were not found: set CUTLASS_ROOT to their prefix";
}

#endif
