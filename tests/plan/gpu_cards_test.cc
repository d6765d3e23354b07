#include "worker/plan/gpu_cards.h"

#include "tests/support/status.h"

namespace lockstep {
namespace {

using enum absl::StatusCode;

TEST(GpuCards, GoByManyNames) {
  for (const auto& [name, card] : {std::pair("a100 40gb", "A100-40GB"),
                                   {"NVIDIA A100-SXM4-80GB", "A100-80GB"},
                                   {"NVIDIA A100 80GB PCIe", "A100-80GB-PCIe"},
                                   {"NVIDIA H100 80GB HBM3", "H100"},
                                   {"NVIDIA GeForce RTX 4090", "RTX-4090"},
                                   {"a6000", "RTX-A6000"},
                                   {"L40s", "L40S"}}) {
    EXPECT_EQ(FindGpuCard(name).value().name, card);
  }
  EXPECT_THAT(FindGpuCard("Tesla V100-SXM2-32GB"), FailsWith(kUnimplemented, "sm_70"));
  EXPECT_THAT(FindGpuCard("A100"), FailsWith(kNotFound, "A100-40GB, A100-80GB"));
  EXPECT_THAT(FindGpuCard(""), FailsWith(kNotFound, "--gpu-memory"));
}

}  // namespace
}  // namespace lockstep
