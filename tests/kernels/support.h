#pragma once

#include <random>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "kernels/cpu/kernels.h"
#include "kernels/types.h"

namespace lockstep {

inline constexpr double kEpsilon = 0x1p-23;

inline float RoundToBFloat16(float value) { return BFloat16ToFloat(FloatToBFloat16(value)); }

// For a suite that runs on each of KernelsToTest().
class KernelTest : public testing::TestWithParam<const CpuKernels*> {
 protected:
  std::vector<float> Random(int size, float limit = 1) {
    std::vector<float> values(size);
    for (float& value : values) value = std::uniform_real_distribution(-limit, limit)(random_);
    return values;
  }

  const CpuKernels& kernels_ = *GetParam();
  std::mt19937 random_{1};
};

inline std::string NameOfKernels(const testing::TestParamInfo<const CpuKernels*>& test) {
  return test.param->name;
}

}  // namespace lockstep
