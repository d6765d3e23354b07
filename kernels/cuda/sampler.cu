// The fast variant is two kernels. The first spreads a row over the GPU, a slice to a block, and
// does all that takes every token. The second, a block for each readout, merges the slices. For the
// top list, top-k, top-p and min-p it goes back to the logits, but only to those groups of them
// whose maximum is high enough to matter, which are usually a few dozen.
#include <algorithm>

#include "kernels/cuda/sampler.h"
#include "kernels/cuda/sampler_steps.h"

namespace lockstep::cuda {
namespace {

constexpr int kGroupTokens = 4 * kWarpSize;  // One load by a warp.
constexpr int kSliceTokens = 4096;
constexpr int kSliceThreads = 256;
constexpr int kMaxThreads = 1024;

// A row of logits, padded with -infinity to whole groups, and the greatest of each group.
struct GroupedLogits {
  float* values;
  float* maxima;
  int num_groups;

  // `slice` is padded likewise.
  LOCKSTEP_DEVICE void Write(DenseLogits slice) const {
    for (int first = WarpIndex() * kGroupTokens; first < slice.tokens.size();
         first += 4 * NumThreads()) {
      const TokenId token = slice.tokens.begin + first;
      const Quad quad = LoadQuad(slice.values + first + 4 * LaneIndex());
      StoreQuad(quad, values + token + 4 * LaneIndex());
      const float max = MaxOfWarp(fmaxf(fmaxf(quad.x, quad.y), fmaxf(quad.z, quad.w)));
      if (LaneIndex() == 0) maxima[token / kGroupTokens] = max;
    }
  }

  // By whole warps. Neighbouring groups go to different ones, since likely tokens cluster.
  template <typename Wanted, typename Visit>
  LOCKSTEP_DEVICE void ForEach(Wanted wanted, Visit visit) const {
    constexpr int kLoadsInFlight = 4;
    const int num_warps = NumThreads() / kWarpSize;
    for (int first = WarpIndex(); first < num_groups; first += NumThreads()) {
      const int own = first + LaneIndex() * num_warps;
      unsigned lanes = __ballot_sync(kWholeWarp, own < num_groups && wanted(maxima[own]));
      while (lanes != 0) {
        TokenId tokens[kLoadsInFlight];
        Quad quads[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i, lanes &= lanes - 1) {
          const int group = first + (__ffs(static_cast<int>(lanes)) - 1) * num_warps;
          tokens[i] = lanes != 0 ? group * kGroupTokens + 4 * LaneIndex() : -1;
          quads[i] = lanes != 0 ? LoadQuad(values + tokens[i]) : Quad{};
        }
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          if (tokens[i] < 0) continue;
          if (wanted(quads[i].x)) visit(tokens[i], quads[i].x);
          if (wanted(quads[i].y)) visit(tokens[i] + 1, quads[i].y);
          if (wanted(quads[i].z)) visit(tokens[i] + 2, quads[i].z);
          if (wanted(quads[i].w)) visit(tokens[i] + 3, quads[i].w);
        }
      }
    }
  }
};

struct SliceSummary {
  Normalizer normalizer;
  Candidate likeliest;  // From here on, after bias and penalties.
  // Of all the slice's tokens, `likeliest` weighing 1. Not set if there is a top-k.
  float mass;
  TokenId winner;
};

// A readout's part of the scratch.
struct Scratch {
  GroupedLogits raw;
  GroupedLogits adjusted;
  SliceSummary* slices;
  int num_slices;
};
static_assert(SamplerScratchBytes(1, kGroupTokens) >=
              2 * (kGroupTokens + 1) * sizeof(float) + sizeof(SliceSummary));
static_assert(SamplerScratchBytes(1, 1) == SamplerScratchBytes(1, kGroupTokens));

LOCKSTEP_DEVICE Scratch ScratchOf(const SamplerParams& p, int index) {
  const int num_groups = CeilDiv(p.vocab_size, kGroupTokens);
  const int width = num_groups * kGroupTokens;
  float* values = static_cast<float*>(p.scratch) + SamplerScratchBytes(index, p.vocab_size) / 4;
  float* maxima = values + 2 * width;
  return {.raw = {values, maxima, num_groups},
          .adjusted = {values + width, maxima + num_groups, num_groups},
          .slices = reinterpret_cast<SliceSummary*>(maxima + 2 * num_groups),
          .num_slices = CeilDiv(p.vocab_size, kSliceTokens)};
}

// ---- The first kernel ----

struct SliceMemory {
  float logits[kSliceTokens];
  int uses[kSliceTokens];
  BlockReducer reducer;
};

__global__ void __launch_bounds__(kSliceThreads, 4) SummarizeSlicesKernel(const SamplerParams p) {
  auto& shared = SharedMemory<SliceMemory>();
  const int index = static_cast<int>(blockIdx.y);
  const Readout readout = p.readouts[index];
  const RowInput row = p.rows[readout.row];
  if (row.slot < 0) return;

  const int begin = static_cast<int>(blockIdx.x) * kSliceTokens;
  const int size = p.vocab_size - begin < kSliceTokens ? p.vocab_size - begin : kSliceTokens;
  const DenseLogits slice = {shared.logits, {begin, begin + size}};
  for (int i = size + ThreadIndex(); i < RoundUp(size, kGroupTokens); i += NumThreads()) {
    shared.logits[i] = -kInfinity;
  }
  GatherLogits(p, index, slice);

  const Scratch scratch = ScratchOf(p, index);
  SliceSummary summary = {};
  summary.normalizer = Normalize(slice, shared.reducer);
  if (readout.num_top > 0) scratch.raw.Write(slice);

  if (readout.target == kSampled && summary.normalizer.finite()) {
    Adjust(p, readout, row, slice, shared.uses);
    summary.likeliest = Likeliest(slice, shared.reducer);
    if (!IsGreedy(readout.sampling)) {
      scratch.adjusted.Write(slice);
      if (!HasTopK(readout.sampling, p.vocab_size)) {
        const Race race(readout.sampling, row, summary.likeliest.value);
        summary.mass = race.Mass(slice, kLeastWeight, shared.reducer);
        summary.winner = race.Winner(slice, kLeastWeight, shared.reducer);
      }
    }
  }
  if (ThreadIndex() == 0) scratch.slices[blockIdx.x] = summary;
}

// ---- The second kernel ----

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;

struct MergeMemory {
  BlockReducer reducer;
  int counts[kDigits];
  int digit;
  int rank_in_digit;
};

// By one warp: finds which digit the k-th greatest of the counted values has.
LOCKSTEP_DEVICE void ChooseDigit(int k, MergeMemory& shared) {
  constexpr int kDigitsPerLane = kDigits / kWarpSize;
  int digit = kDigits - 1 - LaneIndex() * kDigitsPerLane;
  int own = 0;
  for (int i = 0; i < kDigitsPerLane; ++i) own += shared.counts[digit - i];
  int through = own;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, through, distance);
    if (LaneIndex() >= distance) through += before;
  }
  k -= through - own;
  if (k < 1 || k > own) return;
  for (; k > shared.counts[digit]; --digit) k -= shared.counts[digit];
  shared.digit = digit;
  shared.rank_in_digit = k;
}

// A radix select, from the highest digit down. At least k logits must reach `bound`.
template <typename Logits>
LOCKSTEP_DEVICE float KthGreatest(const Logits& logits, float bound, int k, MergeMemory& shared) {
  uint32_t found = 0;
#pragma unroll 1
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    for (int i = ThreadIndex(); i < kDigits; i += NumThreads()) shared.counts[i] = 0;
    __syncthreads();
    const uint32_t least = found > ToOrdered(bound) ? found : ToOrdered(bound);
    logits.ForEach([&](float logit) { return ToOrdered(logit) >= least; },
                   [&](TokenId, float logit) {
                     const uint32_t digit = (ToOrdered(logit) - found) >> shift;
                     if (digit < kDigits) atomicAdd(&shared.counts[digit], 1);
                   });
    __syncthreads();
    if (WarpIndex() == 0) ChooseDigit(k, shared);
    __syncthreads();
    found |= static_cast<uint32_t>(shared.digit) << shift;
    k = shared.rank_in_digit;
  }
  return FromOrdered(found);
}

// At least k logits reach the k-th greatest of the groups' maxima, and seldom many more.
LOCKSTEP_DEVICE float BoundOfTop(const GroupedLogits& logits, int k, MergeMemory& shared) {
  if (k >= logits.num_groups) return -kInfinity;
  return KthGreatest(DenseLogits{logits.maxima, {0, logits.num_groups}}, -kInfinity, k, shared);
}

// Slices are few, so each warp merges them all for itself.
template <typename Visit>
LOCKSTEP_DEVICE void ForEachSlice(const Scratch& scratch, Visit visit) {
  for (int i = LaneIndex(); i < scratch.num_slices; i += kWarpSize) visit(scratch.slices[i]);
}

LOCKSTEP_DEVICE Normalizer MergeNormalizers(const Scratch& scratch) {
  if (scratch.num_slices == 1) return scratch.slices[0].normalizer;
  float max = -kInfinity;
  ForEachSlice(scratch, [&](const SliceSummary& slice) { max = fmaxf(max, slice.normalizer.max); });
  max = MaxOfWarp(max);
  float sum = 0;
  ForEachSlice(scratch, [&](const SliceSummary& slice) {
    sum += slice.normalizer.sum * expf(slice.normalizer.max - max);
  });
  return {max, WarpSum(sum)};
}

LOCKSTEP_DEVICE TokenId SampleFromSlices(const SamplingParams& params, RowInput row, int vocab_size,
                                         const Scratch& scratch, MergeMemory& shared) {
  Candidate likeliest = Candidate::None();
  ForEachSlice(scratch, [&](const SliceSummary& slice) { likeliest.Challenge(slice.likeliest); });
  likeliest = BestOfWarp(likeliest);
  if (IsGreedy(params)) return likeliest.token;

  const GroupedLogits& logits = scratch.adjusted;
  const Race race(params, row, likeliest.value);
  float mass = 0;
  TokenId winner;
  if (HasTopK(params, vocab_size)) {
    const float bound = BoundOfTop(logits, params.top_k, shared);
    const float floor =
        fmaxf(race.Weight(KthGreatest(logits, bound, params.top_k, shared)), kLeastWeight);
    if (params.top_p < 1) mass = race.Mass(logits, floor, shared.reducer);
    winner = race.Winner(logits, floor, shared.reducer);
  } else {
    Candidate leader = Candidate::None();
    ForEachSlice(scratch, [&](const SliceSummary& slice) {
      mass += slice.mass * race.Weight(slice.likeliest.value);
      race.Enter(slice.winner, logits.values[slice.winner], leader);
    });
    mass = WarpSum(mass);
    winner = BestOfWarp(leader).token;
  }

  // Top-p needs no threshold. A winner that it keeps would also have won among the kept alone, and
  // if it drops the winner, it keeps only heavier tokens, which race again. That takes
  // 1 + ln(1 / top_p) rounds on average.
  while (true) {
    const float weight = race.Weight(logits.values[winner]);
    const float heavier = __uint_as_float(__float_as_uint(weight) + 1);
    if (weight >= params.min_p &&
        (params.top_p == 1 || race.Mass(logits, heavier, shared.reducer) / mass < params.top_p)) {
      return winner;
    }
    winner = race.Winner(logits, fmaxf(heavier, params.min_p), shared.reducer);
  }
}

__global__ void __launch_bounds__(kMaxThreads) MergeSlicesKernel(const SamplerParams p) {
  auto& shared = SharedMemory<MergeMemory>();
  const int index = static_cast<int>(blockIdx.x);
  const Readout readout = p.readouts[index];
  const RowInput row = p.rows[readout.row];
  if (row.slot < 0) return;

  const Scratch scratch = ScratchOf(p, index);
  const Normalizer normalizer = MergeNormalizers(scratch);
  if (!normalizer.finite()) return ReportOverflow(p.results[index]);
  if (readout.num_top > 0) {
    ListTop(scratch.raw, BoundOfTop(scratch.raw, readout.num_top, shared), readout.num_top,
            normalizer, shared.reducer, p.results[index]);
  }
  const TokenId token = readout.target == kSampled
                            ? SampleFromSlices(readout.sampling, row, p.vocab_size, scratch, shared)
                            : readout.target;
  ReportChoice(p, index, token, normalizer);
}

// ---- The plain twin: a block for each readout, which finds its thresholds by bisection ----

LOCKSTEP_DEVICE TokenId SamplePlainly(const SamplingParams& params, RowInput row,
                                      DenseLogits logits, BlockReducer& reducer) {
  const Candidate likeliest = Likeliest(logits, reducer);
  if (IsGreedy(params)) return likeliest.token;

  const Race race(params, row, likeliest.value);
  float floor = kLeastWeight;
  if (HasTopK(params, logits.tokens.size())) {
    floor = HighestFloor(floor, [&](float candidate) {
      float count = 0;
      logits.ForEach([&](float logit) { return race.Weight(logit) >= candidate; },
                     [&](TokenId, float) { ++count; });
      return reducer.Sum(count) >= static_cast<float>(params.top_k);
    });
  }
  if (params.top_p < 1) {
    const float wanted = params.top_p * race.Mass(logits, floor, reducer);
    floor = HighestFloor(
        floor, [&](float candidate) { return race.Mass(logits, candidate, reducer) >= wanted; });
  }
  return race.Winner(logits, fmaxf(floor, params.min_p), reducer);
}

__global__ void __launch_bounds__(kMaxThreads) PlainSamplerKernel(const SamplerParams p) {
  auto& reducer = SharedMemory<BlockReducer>();
  const int index = static_cast<int>(blockIdx.x);
  const Readout readout = p.readouts[index];
  const RowInput row = p.rows[readout.row];
  if (row.slot < 0) return;

  const Scratch scratch = ScratchOf(p, index);
  const DenseLogits logits = {scratch.raw.values, {0, p.vocab_size}};
  GatherLogits(p, index, logits);
  const Normalizer normalizer = Normalize(logits, reducer);
  if (!normalizer.finite()) return ReportOverflow(p.results[index]);
  ListTop(logits, -kInfinity, readout.num_top, normalizer, reducer, p.results[index]);

  TokenId token = readout.target;
  if (token == kSampled) {
    Adjust(p, readout, row, logits, reinterpret_cast<int*>(scratch.adjusted.values));
    token = SamplePlainly(readout.sampling, row, logits, reducer);
  }
  ReportChoice(p, index, token, normalizer);
}

int ThreadsFor(int vocab_size, int tokens_per_thread, int max_threads) {
  return std::min(RoundUp(CeilDiv(vocab_size, tokens_per_thread), kWarpSize), max_threads);
}

}  // namespace

void ReadLogits(Variant variant, const SamplerParams& params, Stream stream) {
  const int row_threads = ThreadsFor(params.vocab_size, 96, kMaxThreads);
  if (variant == Variant::kPlain) {
    Launch(PlainSamplerKernel, params.num_readouts, row_threads, sizeof(BlockReducer), stream,
           params);
    return;
  }
  Launch(SummarizeSlicesKernel, dim3(CeilDiv(params.vocab_size, kSliceTokens), params.num_readouts),
         ThreadsFor(params.vocab_size, kSliceTokens / kSliceThreads, kSliceThreads),
         sizeof(SliceMemory), stream, params);
  Launch(MergeSlicesKernel, params.num_readouts, row_threads, sizeof(MergeMemory), stream, params);
}

}  // namespace lockstep::cuda
