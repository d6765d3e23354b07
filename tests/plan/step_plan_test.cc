#include "worker/plan/step_plan.h"

#include <gtest/gtest.h>

namespace lockstep {
namespace {

TEST(StepPlan, SurvivesTheWire) {
  const StepPlan sent = {.number = 9,
                         .chunks = {{3, {5, 7}}},
                         .tokens = {kSampled, 8},
                         .readouts = {{.row = 1, .sampling = {.seed = 77}}},
                         .biases = {{4, -1.5F}}};
  std::vector<std::byte> bytes;
  sent.Serialize(bytes);
  StepPlan received = {.pages = {{1, 2}}};
  received.Deserialize(bytes);
  EXPECT_EQ(received.number, 9);
  EXPECT_EQ(received.chunks.at(0).positions, (Range{5, 7}));
  EXPECT_EQ(received.tokens, sent.tokens);
  EXPECT_TRUE(received.pages.empty());
  EXPECT_EQ(received.readouts.at(0).sampling.seed, 77);
  EXPECT_EQ(received.biases.at(0).bias, -1.5F);
}

}  // namespace
}  // namespace lockstep
