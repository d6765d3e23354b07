#include "worker/plan/ledger_table.h"

#include <array>

#include <absl/strings/str_join.h>

#include "tests/plan/support.h"

namespace lockstep {
namespace {

TEST(LedgerTable, PutsMeasuredBesidePlannedAndDrawsToScale) {
  const std::array<Ledger, 2> planned = {
      {{64 * kMiB, 20 * kMiB, 4 * kMiB, 8 * kMiB, kMiB, 16 * kMiB},
       {32 * kMiB, 20 * kMiB, 4 * kMiB, 6 * kMiB, kMiB, 16 * kMiB}}};
  const std::array<MeasuredMemory, 2> measured = {
      {{20 * kMiB, 4 * kMiB, 3 * kMiB, 5 * kMiB}, {20 * kMiB, 4 * kMiB, 3 * kMiB}}};
  EXPECT_EQ(absl::StrCat("\n", absl::StrJoin(LedgerTable(planned, measured), "\n")), R"(
rank             weights  workspace  overhead  KV floor   KV now  KV ceiling     total    budget
   0   planned  20.0 MiB    4.0 MiB   8.0 MiB   1.0 MiB             16.0 MiB  48.0 MiB  64.0 MiB
      measured  20.0 MiB    4.0 MiB   5.0 MiB            3.0 MiB              32.0 MiB
   1   planned  20.0 MiB    4.0 MiB   6.0 MiB   1.0 MiB             16.0 MiB  46.0 MiB  32.0 MiB
      measured  20.0 MiB    4.0 MiB         ?            3.0 MiB                     ?
   0  [####################====++++++++KKKkkkkkkkkkkkkk................]
   1  [####################====++++++KK]Kkkkkkkkkkkkkk
      # weights  = workspace  + overhead  K KV  k KV on demand  ] budget)");
}

}  // namespace
}  // namespace lockstep
