// Paged attention with a running softmax.
//
// Keys are taken in spans at fixed positions. Each span gives a query a maximum, a total weight and
// a weighted sum of values, which are merged in order. A key that a query may not see adds an exact
// zero, so its result is the same in a long prefill as in a decode step.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/cpu/formats.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/tile.h"

namespace lockstep {

template <typename Isa, DType kDType>
class Attention {
 public:
  explicit Attention(const AttentionTask& task)
      : task_(task), depth_(Padded(task.format.head_dim)) {}

  void Run() {
    for (int first = 0; first < task_.num_queries; first += kTile) Start(first, TileSize(first));
    // Spans outside tiles: a span's keys are fetched once and then come from the cache.
    const int end_key = EndKey(task_.num_queries - 1);
    for (int span = FirstKey(0) / kSpanKeys * kSpanKeys; span < end_key; span += kSpanKeys) {
      for (int first = 0; first < task_.num_queries; first += kTile) {
        AttendToSpan(span, first, TileSize(first));
      }
    }
    for (int query = 0; query < task_.num_queries; ++query) {
      const float inverse = 1 / softmax_[query].total;
      S::Transform(sums_ + query * depth_, task_.format.head_dim, 0, task_.queries[query].out,
                   [&](Vec sum) { return sum * inverse; });
    }
  }

 private:
  using Format = WidenedFormat<Isa, kDType>;
  using S = Simd<Isa>;
  using Vec = typename S::Vec;
  static constexpr int kTile = Isa::kTileTokens;
  static constexpr int kSpanKeys = 8 * kBlockTokens;
  static constexpr float kHidden = -std::numeric_limits<float>::infinity();
  static_assert(kBlockTokens == kPadding, "a block of scores must be a block of tile input");

  struct Softmax {
    float max;
    float total;  // Of exp(score - max).
  };

  int TileSize(int first) const { return std::min(task_.num_queries - first, kTile); }
  int EndKey(int query) const { return task_.queries[query].position + 1; }
  int FirstKey(int query) const { return std::max(EndKey(query) - task_.window, 0); }

  std::byte* Block(int key) const {
    return task_.first_page + task_.pages[key / kBlockTokens % task_.num_pages] * task_.page_bytes;
  }

  void Start(int first, int size) {
    float* tile = queries_ + first * depth_;
    std::fill_n(tile, size * depth_, 0.0F);
    std::fill_n(sums_ + first * depth_, size * depth_, 0.0F);
    for (int t = 0; t < size; ++t) {
      softmax_[first + t] = {kHidden, 0};
      for (int column = 0; column < depth_; column += kPadding) {
        S::Transform(task_.queries[first + t].vector + column,
                     std::min(task_.format.head_dim - column, kPadding), 0,
                     tile + TileInputIndex(size, t, column),
                     [&](Vec x) { return x * task_.scale; });
      }
    }
  }

  void AttendToSpan(int span, int first, int size) {
    const int begin = std::max(span, FirstKey(first) / kBlockTokens * kBlockTokens);
    const int end = std::min(span + kSpanKeys, EndKey(first + size - 1));
    if (begin >= end) return;

    for (int key = begin; key < end; key += kBlockTokens) {
      MultiplyTile<Format>(size, {.input = queries_ + first * depth_,
                                  .panels = task_.format.Keys(Block(key)).data,
                                  .depth = depth_,
                                  .num_outputs = kBlockTokens,
                                  .out = scores_ + TileInputIndex(size, 0, key - begin),
                                  .out_stride = kBlockTokens});
    }
    Softmax partial[kTile];
    for (int t = 0; t < size; ++t) partial[t] = Weigh(first + t, t, size, begin, end);
    for (int key = begin; key < end; key += kBlockTokens) {
      MultiplyTile<Format>(size, {.input = scores_ + TileInputIndex(size, 0, key - begin),
                                  .panels = task_.format.Values(Block(key)).data,
                                  .depth = kBlockTokens,
                                  .num_outputs = depth_,
                                  .initial = key == begin ? nullptr : span_sums_,
                                  .initial_stride = depth_,
                                  .out = span_sums_,
                                  .out_stride = depth_});
    }
    for (int t = 0; t < size; ++t) Merge(first + t, partial[t], span_sums_ + t * depth_);
  }

  // Turns the scores of `query`, which is token `t` of a tile of `size`, into weights.
  Softmax Weigh(int query, int t, int size, int begin, int end) {
    const int first_seen = FirstKey(query);
    const int end_seen = EndKey(query);
    Vec maxima = S::Splat(kHidden);
    for (int key = begin; key < end; key += kBlockTokens) {
      float* scores = scores_ + TileInputIndex(size, t, key - begin);
      for (int i = 0; i < std::min(first_seen - key, kBlockTokens); ++i) scores[i] = kHidden;
      for (int i = std::max(end_seen - key, 0); i < kBlockTokens; ++i) scores[i] = kHidden;
      S::ForEach(scores, kBlockTokens, 0, [&](Vec x) { maxima = S::Max(maxima, x); });
    }
    const float max = S::MaxLane(maxima);
    const float shift = max == kHidden ? 0 : max;
    Vec totals{};
    for (int key = begin; key < end; key += kBlockTokens) {
      float* scores = scores_ + TileInputIndex(size, t, key - begin);
      for (int i = 0; i < kBlockTokens; i += S::kLanes) {
        const Vec weights = S::Exp(S::Load(scores + i) - shift);
        S::Store(weights, scores + i);
        totals += weights;
      }
    }
    return {max, S::SumLanes(totals)};
  }

  void Merge(int query, Softmax span, const float* span_sum) {
    if (span.total == 0) return;
    Softmax& running = softmax_[query];
    const float max = running.max > span.max ? running.max : span.max;
    const Vec old_share = S::Exp(S::Splat(running.max - max));
    const Vec new_share = S::Exp(S::Splat(span.max - max));
    running = {max, running.total * old_share[0] + span.total * new_share[0]};
    float* sum = sums_ + query * depth_;
    for (int i = 0; i < depth_; i += S::kLanes) {
      S::Store(S::Fma(S::Load(sum + i), old_share, S::Load(span_sum + i) * new_share), sum + i);
    }
  }

  const AttentionTask& task_;
  const int depth_;
  Softmax softmax_[kMaxAttentionQueries];
  alignas(64) float queries_[kMaxAttentionQueries * kMaxHeadDim];  // Scaled, as tiles of input.
  alignas(64) float sums_[kMaxAttentionQueries * kMaxHeadDim];     // [query][depth]
  alignas(64) float scores_[kTile * kSpanKeys];                    // One tile of input.
  alignas(64) float span_sums_[kTile * kMaxHeadDim];               // [token][depth]
};

template <typename Isa>
void Attend(const AttentionTask& task) {
  if (task.format.dtype == DType::kFloat32) return Attention<Isa, DType::kFloat32>(task).Run();
  Attention<Isa, DType::kBFloat16>(task).Run();
}

}  // namespace lockstep
