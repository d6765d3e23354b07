// The steps of sampling that both variants share. A whole block takes each step, and every thread
// gets its result.
//
// A step reads logits through `ForEach(wanted, visit)`, which deals the tokens out to the threads,
// always in the same way, and calls visit(token, logit) where wanted(logit) holds. What `wanted`
// accepts, it must accept of any greater logit.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/cuda/common.h"
#include "kernels/cuda/sampler.h"
#include "kernels/random.h"
#include "kernels/sampling.h"

namespace lockstep::cuda {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLeastWeight = std::numeric_limits<float>::min();

// The logits of consecutive tokens, in shared or global memory.
struct DenseLogits {
  float* values;
  Range tokens;

  template <typename Wanted, typename Visit>
  LOCKSTEP_DEVICE void ForEach(Wanted wanted, Visit visit) const {
    for (int i = ThreadIndex(); i < tokens.size(); i += NumThreads()) {
      if (wanted(values[i])) visit(tokens.begin + i, values[i]);
    }
  }
};

struct EveryLogit {
  LOCKSTEP_DEVICE bool operator()(float) const { return true; }
};

// ---- Reductions ----

struct Candidate {
  float value;
  TokenId token;

  static constexpr Candidate None() { return {-kInfinity, 0}; }
  constexpr bool Beats(Candidate other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
  constexpr void Challenge(Candidate other) {
    if (other.Beats(*this)) *this = other;
  }
};

// Integers that are ordered as the floats are. Adding 0 turns -0 into +0.
LOCKSTEP_DEVICE uint32_t ToOrdered(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}
LOCKSTEP_DEVICE float FromOrdered(uint32_t ordered) {
  return __uint_as_float(ordered >> 31 ? ordered & 0x7fffffff : ~ordered);
}

LOCKSTEP_DEVICE float MaxOfWarp(float value) {
  return FromOrdered(__reduce_max_sync(kWholeWarp, ToOrdered(value)));
}

LOCKSTEP_DEVICE Candidate BestOfWarp(Candidate own) {
  const float value = MaxOfWarp(own.value);
  const TokenId token = own.value == value ? own.token : std::numeric_limits<TokenId>::max();
  return {value, __reduce_min_sync(kWholeWarp, token)};
}

// Lives in shared memory, and is free again when a call returns. A call need not be a barrier.
struct BlockReducer {
  float values[kWarpSize];
  TokenId tokens[kWarpSize];

  LOCKSTEP_DEVICE float Sum(float own) {
    if (NumThreads() == kWarpSize) return WarpSum(own);
    const float sum = BlockSum(own, values);
    __syncthreads();
    return sum;
  }

  LOCKSTEP_DEVICE Candidate Best(Candidate own) {
    const Candidate best = BestOfWarp(own);
    if (NumThreads() == kWarpSize) return best;
    const int lane = LaneIndex();
    if (lane == 0) {
      values[WarpIndex()] = best.value;
      tokens[WarpIndex()] = best.token;
    }
    __syncthreads();
    own = lane < NumThreads() / kWarpSize ? Candidate{values[lane], tokens[lane]} : best;
    __syncthreads();
    return BestOfWarp(own);
  }
};

// ---- Raw logits ----

// The product must not fuse with what follows, or one logit could round in two ways.
LOCKSTEP_DEVICE float Capped(float logit, float cap) {
  return cap == 0 ? logit : __fmul_rn(cap, tanhf(logit / cap));
}

LOCKSTEP_DEVICE const float* ShardOf(const SamplerParams& p, int rank, int index) {
  return p.logits + (int64_t{rank} * p.num_readouts + index) * p.shard_width;
}

// Fills `out` from the shards of readout `index`. Ends with a barrier.
LOCKSTEP_DEVICE void GatherLogits(const SamplerParams& p, int index, DenseLogits out) {
  for (int rank = 0; rank < p.num_ranks; ++rank) {
    const Range vocab = p.vocab_of_rank[rank];
    const float* shard = ShardOf(p, rank, index);
    const int begin = vocab.begin > out.tokens.begin ? vocab.begin : out.tokens.begin;
    const int end = vocab.end < out.tokens.end ? vocab.end : out.tokens.end;
#pragma unroll 8
    for (int token = begin + ThreadIndex(); token < end; token += NumThreads()) {
      out.values[token - out.tokens.begin] = shard[token - vocab.begin];
    }
  }
  __syncthreads();
  if (p.logit_cap == 0) return;
  out.ForEach(EveryLogit{}, [&](TokenId token, float logit) {
    out.values[token - out.tokens.begin] = Capped(logit, p.logit_cap);
  });
  __syncthreads();
}

LOCKSTEP_DEVICE Candidate Likeliest(DenseLogits logits, BlockReducer& reducer) {
  Candidate best = Candidate::None();
  logits.ForEach(EveryLogit{}, [&](TokenId token, float logit) { best.Challenge({logit, token}); });
  return reducer.Best(best);
}

// The denominator of a softmax, as sum * exp(max).
struct Normalizer {
  float max;
  float sum;  // NaN if any logit is not finite.

  LOCKSTEP_DEVICE bool finite() const { return sum > 0; }
  LOCKSTEP_DEVICE float Logprob(float logit) const { return logit - (max + logf(sum)); }
};

LOCKSTEP_DEVICE Normalizer Normalize(DenseLogits logits, BlockReducer& reducer) {
  const float max = Likeliest(logits, reducer).value;
  float sum = 0;
  logits.ForEach(EveryLogit{}, [&](TokenId, float logit) { sum += expf(logit - max) + logit * 0; });
  return {max, reducer.Sum(sum)};
}

// Lists the `count` likeliest tokens, none of which lies below `bound`.
template <typename Logits>
LOCKSTEP_DEVICE void ListTop(const Logits& logits, float bound, int count, Normalizer normalizer,
                             BlockReducer& reducer, ReadoutResult& result) {
  Candidate last = {kInfinity, 0};
  Candidate own = last;
  for (int place = 0; place < count; ++place) {
    // Only the warp that held the last one has to look again.
    if (__any_sync(kWholeWarp, own.token == last.token)) {
      own = Candidate::None();
      logits.ForEach([&](float logit) { return logit >= bound; },
                     [&](TokenId token, float logit) {
                       if (last.Beats({logit, token})) own.Challenge({logit, token});
                     });
    }
    last = reducer.Best(own);
    if (ThreadIndex() == 0) result.top[place] = {last.token, normalizer.Logprob(last.value)};
  }
}

LOCKSTEP_DEVICE void ReportChoice(const SamplerParams& p, int index, TokenId token,
                                  Normalizer normalizer) {
  if (ThreadIndex() != 0) return;
  int rank = 0;
  while (!p.vocab_of_rank[rank].contains(token)) ++rank;
  const float logit = ShardOf(p, rank, index)[token - p.vocab_of_rank[rank].begin];
  p.results[index].finite = true;
  p.results[index].chosen = {token, normalizer.Logprob(Capped(logit, p.logit_cap))};
}

LOCKSTEP_DEVICE void ReportOverflow(ReadoutResult& result) {
  if (ThreadIndex() != 0) return;
  result.finite = false;
  result.chosen = {0, 0};
}

// ---- Bias and penalties ----

// One thread adds all of a token's biases, in the order of the list.
LOCKSTEP_DEVICE void AddBiases(const LogitBias* biases, Range entries, DenseLogits logits) {
#pragma unroll 4
  for (int entry = entries.begin; entry < entries.end; ++entry) {
    const LogitBias bias = biases[entry];
    const int i = bias.token - logits.tokens.begin;
    if (logits.tokens.contains(bias.token) && i % NumThreads() == ThreadIndex()) {
      logits.values[i] += bias.bias;
    }
  }
}

// `uses` has room for an integer per logit. Its lowest bit says that the prompt has the token, and
// the others count it in the output.
LOCKSTEP_DEVICE void Penalize(const Readout& readout, const TokenId* history, int length,
                              DenseLogits logits, int* uses) {
  const SamplingParams& params = readout.sampling;
  if (!HasPenalties(params)) return;
  for (int i = ThreadIndex(); i < logits.tokens.size(); i += NumThreads()) uses[i] = 0;
  __syncthreads();

  constexpr int kLoadsInFlight = 8;
  for (int first = ThreadIndex(); first < length; first += kLoadsInFlight * NumThreads()) {
    TokenId tokens[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int position = first + i * NumThreads();
      tokens[i] = position < length ? history[position] : -1;
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (!logits.tokens.contains(tokens[i])) continue;
      int* use = &uses[tokens[i] - logits.tokens.begin];
      if (first + i * NumThreads() < readout.prompt_length) {
        atomicOr(use, 1);
      } else {
        atomicAdd(use, 2);
      }
    }
  }
  __syncthreads();

  for (int i = ThreadIndex(); i < logits.tokens.size(); i += NumThreads()) {
    if (uses[i] == 0) continue;
    logits.values[i] = Penalized(params, logits.values[i], static_cast<float>(uses[i] >> 1));
  }
}

// Begins and ends with a barrier.
LOCKSTEP_DEVICE void Adjust(const SamplerParams& p, const Readout& readout, RowInput row,
                            DenseLogits logits, int* uses) {
  __syncthreads();
  AddBiases(p.biases, readout.biases, logits);
  Penalize(readout, p.history.At(row.slot, 0), row.position + 1, logits, uses);
  __syncthreads();
}

// ---- The draw ----

// Each token draws an exponential time, divided by its weight, and the earliest wins.
class Race {
 public:
  // The logit `max` gets a weight of 1.
  LOCKSTEP_DEVICE Race(const SamplingParams& params, RowInput row, float max)
      : key_(DrawKey(params.seed, row.position + 1)), max_(max), scale_(1 / params.temperature) {}

  LOCKSTEP_DEVICE float Weight(float logit) const { return expf((logit - max_) * scale_); }

  // A candidate's value is the inverse of its time.
  LOCKSTEP_DEVICE void Enter(TokenId token, float logit, Candidate& leader) const {
    const float uniform = Uniform(token);
    // -log(1 - u) is at least u, so nearly every token loses without a logarithm.
    if (Weight(logit) < leader.value * uniform) return;
    leader.Challenge({Weight(logit) / -log1pf(-uniform), token});
  }

  // These two are of the tokens that weigh at least `floor`.
  template <typename Logits>
  LOCKSTEP_DEVICE TokenId Winner(const Logits& logits, float floor, BlockReducer& reducer) const {
    Candidate leader = Candidate::None();
    logits.ForEach([&](float logit) { return Weight(logit) >= floor; },
                   [&](TokenId token, float logit) { Enter(token, logit, leader); });
    return reducer.Best(leader).token;
  }

  template <typename Logits>
  LOCKSTEP_DEVICE float Mass(const Logits& logits, float floor, BlockReducer& reducer) const {
    float mass = 0;
    logits.ForEach([&](float logit) { return Weight(logit) >= floor; },
                   [&](TokenId, float logit) { mass += Weight(logit); });
    return reducer.Sum(mass);
  }

 private:
  // UniformDraw as a float below 1, by halves: most cards convert 64 bits as slowly as a double.
  LOCKSTEP_DEVICE float Uniform(TokenId token) const {
    const uint64_t bits = (SplitMix(key_, token) >> 11 | 1) << 11;
    const auto high = static_cast<float>(static_cast<uint32_t>(bits >> 32));
    const auto low = static_cast<float>(static_cast<uint32_t>(bits));
    return fminf(high * 0x1p-32F + low * 0x1p-64F, 1 - 0x1p-24F);
  }

  uint64_t key_;
  float max_;
  float scale_;
};

}  // namespace lockstep::cuda
