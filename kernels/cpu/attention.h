// Paged attention with a running softmax.
//
// Keys are taken in spans at fixed positions. Each span gives a query a maximum, a total weight and
// a weighted sum of values, which are merged in order. A key that a query may not see adds an exact
// zero, so its result is the same in a long prefill as in a decode step.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/kv_formats.h"
#include "kernels/cpu/tile.h"

namespace lockstep {

template <typename Isa>
class Attention {
 public:
  explicit Attention(const AttentionTask& task)
      : task_(task),
        depth_(Padded(task.format.head_dim)),
        multiply_(MultiplierFor<Isa>(task.format)) {}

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

  static void Prefetch(const std::byte* data, int64_t bytes) {
    for (int offset = 0; offset < bytes; offset += 64) __builtin_prefetch(data + offset, 0, 2);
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

    // Blocks of codes are too short for the inner loop's own prefetching, so each pass fetches for
    // the next. That makes floats slower.
    const bool prefetches = task_.format.is_quantized() && first == 0;
    const int half_bytes = task_.format.half_bytes();
    for (int key = begin; key < end; key += kBlockTokens) {
      std::byte* block = Block(key);
      if (prefetches) Prefetch(task_.format.Values(block), task_.format.bytes() - half_bytes);
      multiply_(size, {.input = queries_ + first * depth_,
                       .panels = block,
                       .depth = depth_,
                       .num_outputs = kBlockTokens,
                       .out = scores_ + TileInputIndex(size, 0, key - begin),
                       .out_stride = kBlockTokens});
    }
    for (int key = begin; task_.format.is_quantized() && key < end; key += kBlockTokens) {
      scales_[(key - begin) / kBlockTokens] = task_.format.Scales(Block(key));
    }
    Softmax partial[kTile];
    for (int t = 0; t < size; ++t) partial[t] = Weigh(first + t, t, size, begin, end);
    for (int key = begin; key < end; key += kBlockTokens) {
      if (prefetches && key + kSpanKeys < EndKey(0)) Prefetch(Block(key + kSpanKeys), half_bytes);
      multiply_(size, {.input = scores_ + TileInputIndex(size, 0, key - begin),
                       .panels = task_.format.Values(Block(key)),
                       .depth = kBlockTokens,
                       .num_outputs = depth_,
                       .initial = key == begin ? nullptr : span_sums_,
                       .initial_stride = depth_,
                       .out = span_sums_,
                       .out_stride = depth_});
    }
    for (int t = 0; t < size; ++t) Merge(first + t, partial[t], span_sums_ + t * depth_);
  }

  // Turns the scores of `query`, which is token `t` of a tile of `size`, into weights. The
  // scales of quantized keys go on the scores, and those of their values on the weights.
  Softmax Weigh(int query, int t, int size, int begin, int end) {
    const int first_seen = FirstKey(query);
    const int end_seen = EndKey(query);
    const bool has_scales = task_.format.is_quantized();
    Vec maxima = S::Splat(kHidden);
    for (int key = begin; key < end; key += kBlockTokens) {
      float* scores = scores_ + TileInputIndex(size, t, key - begin);
      const float* scales = scales_[(key - begin) / kBlockTokens].keys;
      for (int i = 0; has_scales && i < kBlockTokens; i += S::kLanes) {
        S::Store(S::Load(scores + i) * S::Load(scales + i), scores + i);
      }
      for (int i = 0; i < std::min(first_seen - key, kBlockTokens); ++i) scores[i] = kHidden;
      for (int i = std::max(end_seen - key, 0); i < kBlockTokens; ++i) scores[i] = kHidden;
      S::ForEach(scores, kBlockTokens, 0, [&](Vec x) { maxima = S::Max(maxima, x); });
    }
    const float max = S::MaxLane(maxima);
    const float shift = max == kHidden ? 0 : max;
    Vec totals{};
    for (int key = begin; key < end; key += kBlockTokens) {
      float* scores = scores_ + TileInputIndex(size, t, key - begin);
      const float* scales = scales_[(key - begin) / kBlockTokens].values;
      for (int i = 0; i < kBlockTokens; i += S::kLanes) {
        const Vec score = S::Load(scores + i);
        Vec weights = S::Exp(score - shift);
        totals += weights;
        if (has_scales) weights *= score == kHidden ? Vec{} : S::Load(scales + i);
        S::Store(weights, scores + i);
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
  const TileMultiplier multiply_;
  Softmax softmax_[kMaxAttentionQueries];
  alignas(64) float queries_[kMaxAttentionQueries * kMaxHeadDim];  // Scaled, as tiles of input.
  alignas(64) float sums_[kMaxAttentionQueries * kMaxHeadDim];     // [query][depth]
  alignas(64) float scores_[kTile * kSpanKeys];                    // One tile of input.
  alignas(64) float span_sums_[kTile * kMaxHeadDim];               // [token][depth]
  alignas(64) KvScales scales_[kSpanKeys / kBlockTokens];          // Those of scores_.
};

template <typename Isa>
void Attend(const AttentionTask& task) {
  Attention<Isa>(task).Run();
}

}  // namespace lockstep
