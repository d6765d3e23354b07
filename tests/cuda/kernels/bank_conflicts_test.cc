// For the emulator alone, which counts them.
#include <gtest/gtest.h>

#include "tests/cuda/emulator/simt.h"
#include "worker/backend/cuda/probes.h"

namespace lockstep::cuda {
namespace {

TEST(BankConflicts, AttentionLoadsMatricesWithoutAny) {
  const int64_t before = emulator::NumBankConflicts();
  for (const int head_dim : {64, 128, 256}) {
    ProbePrefill(Variant::kFast, head_dim);
    ProbeDecode(Variant::kFast, head_dim);
  }
  EXPECT_EQ(emulator::NumBankConflicts(), before);
}

}  // namespace
}  // namespace lockstep::cuda
