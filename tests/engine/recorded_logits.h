#pragma once

#include <filesystem>
#include <vector>

#include "kernels/sampling.h"
#include "worker/plan/options.h"

namespace lockstep {

// Sums in another order differ by fp32 rounding, which grows through the layers to some 5e-5.
inline constexpr double kFloat32Tolerance = 2e-4;

// How much coarser than bf16 a quantized cache rounds. E4M3 has four bits fewer. The step of int8
// is 1/127 of a vector's largest element, some three deviations; that of bf16 averages 1/174 of
// each.
constexpr double TimesCoarserThanBFloat16(KvDType dtype) { return dtype == KvDType::kFp8 ? 16 : 4; }

class Errors {
 public:
  void Add(double difference);
  double largest() const;
  double mean() const { return total_ / static_cast<double>(count_); }

 private:
  double largest_ = 0;
  double total_ = 0;
  int64_t count_ = 0;
};

// What scripts/record_fixtures.py took from transformers in fp32 for a tiny model, and how far the
// results that were compared with it are off.
class RecordedLogits {
 public:
  explicit RecordedLogits(const std::filesystem::path& folder);

  const std::vector<TokenId>& tokens() const { return tokens_; }

  // Every logprob that the readout of the row at `position` asked for.
  void Compare(int position, const Readout& readout, const ReadoutResult& result);

  // Of the results compared so far; and of transformers' own run in bf16, for the same logprobs.
  const Errors& ours() const { return ours_; }
  const Errors& theirs_in_bfloat16() const { return theirs_; }

 private:
  using Logprobs = std::vector<std::vector<double>>;  // [position][token]

  std::vector<TokenId> tokens_;
  Logprobs exact_;
  Logprobs in_bfloat16_;
  Errors ours_;
  Errors theirs_;
};

}  // namespace lockstep
