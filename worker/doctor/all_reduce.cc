#include "worker/doctor/all_reduce.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <absl/time/clock.h>

#include "worker/backend/cpu/exchange.h"
#include "worker/backend/cpu/kernel_choice.h"
#include "worker/base/status.h"

namespace lockstep {
namespace {

class CpuReducer final : public Reducer {
 public:
  CpuReducer(std::unique_ptr<Exchange> exchange, const CpuKernels& kernels, int num_ranks)
      : exchange_(std::move(exchange)), kernels_(kernels), num_ranks_(num_ranks) {}

  std::string transport() const override {
    return exchange_->is_shared_memory() ? "shared memory" : "MPI";
  }
  int value_bytes() const override { return sizeof(float); }

  absl::StatusOr<absl::Duration> Sum(std::span<float> values, int num_rounds) override {
    const int count = static_cast<int>(values.size());
    const absl::Time start = absl::Now();
    for (int round = 0; round < num_rounds; ++round) {
      std::ranges::copy(values, exchange_->outbox<float>());
      exchange_->Share(count * int64_t{sizeof(float)});
      const float* sum = exchange_->inbox<float>(0);
      for (int rank = 1; rank < num_ranks_; ++rank) {
        kernels_.add(sum, exchange_->inbox<float>(rank), count, values.data());
        sum = values.data();
      }
    }
    return absl::Now() - start;
  }

 private:
  std::unique_ptr<Exchange> exchange_;
  const CpuKernels& kernels_;
  int num_ranks_;
};

// A whole number, so small that any sum of them is exact in bf16, and with no short period: a part
// that is lost, repeated or misplaced changes the result.
float Term(int rank, int num_ranks, size_t index) {
  const uint64_t hash = (index * num_ranks + rank + 1) * 0x9e3779b97f4a7c15 >> 40;
  return static_cast<float>(hash % (1 + 256 / num_ranks));
}

absl::Status CheckSum(const World& world, Reducer& reducer, std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = Term(world.rank(), world.size(), i);
  RETURN_IF_ERROR(reducer.Sum(values, 1).status());
  for (size_t i = 0; i < values.size(); ++i) {
    float expected = 0;
    for (int rank = 0; rank < world.size(); ++rank) expected += Term(rank, world.size(), i);
    if (values[i] == expected) continue;
    return absl::DataLossError(absl::StrCat("it gave wrong values: number ", i, " of ",
                                            values.size(), " is ", values[i], ", not ", expected));
  }
  return absl::OkStatus();
}

// The best of a few batches, each about 10 ms long by the batch before it.
absl::StatusOr<absl::Duration> TimeSum(World& world, Reducer& reducer, std::span<float> values) {
  std::ranges::fill(values, 0);  // Which no number of rounds overflows.
  absl::Duration best = absl::InfiniteDuration();
  for (int batch = 0, num_rounds = 1; batch < 4; ++batch) {
    ASSIGN_OR_RETURN(const absl::Duration elapsed, reducer.Sum(values, num_rounds));
    const absl::Duration each = std::ranges::max(world.AllGatherValue(elapsed)) / num_rounds;
    best = std::min(best, each);
    num_rounds = static_cast<int>(std::clamp<int64_t>(absl::Milliseconds(10) / each, 1, 200));
  }
  return best;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Reducer>> CreateReducer(World& world, const Gpu* gpu,
                                                       int hidden_size, absl::Duration timeout) {
  const int count = kPrefillTokens * hidden_size;
  if (gpu != nullptr) return gpu->CreateReducer(world, count, timeout);
  ASSIGN_OR_RETURN(const CpuKernels* kernels, world.Agree(ChooseCpuKernels(Precision::kFloat32)));
  ASSIGN_OR_RETURN(auto exchange,
                   world.Agree(Exchange::Create(world, count * int64_t{sizeof(float)})));
  return std::make_unique<CpuReducer>(std::move(exchange), *kernels, world.size());
}

absl::StatusOr<std::vector<AllReduceTime>> TimeAllReduces(World& world, Reducer& reducer,
                                                          int hidden_size) {
  std::vector<AllReduceTime> times;
  for (const int num_tokens : {1, kPrefillTokens}) {
    std::vector<float> values(int64_t{num_tokens} * hidden_size);
    RETURN_IF_ERROR(CheckSum(world, reducer, values));
    ASSIGN_OR_RETURN(const absl::Duration time, TimeSum(world, reducer, values));
    times.push_back(
        {num_tokens, std::ssize(values) * reducer.value_bytes(), absl::ToDoubleSeconds(time)});
  }
  return times;
}

}  // namespace lockstep
