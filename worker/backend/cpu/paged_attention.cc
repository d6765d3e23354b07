#include "worker/backend/cpu/paged_attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/cpu/kv_store.h"

namespace lockstep {

PagedAttention::PagedAttention(const JobPlan& job, const RankPlan& rank, const CpuWorkspace& sizes,
                               const CpuKernels& kernels, ThreadPool& pool, Arena& workspace,
                               std::byte* pages)
    : job_(job),
      rank_(rank),
      kernels_(kernels),
      pool_(pool),
      pages_(pages),
      page_table_(workspace.Take<int32_t>(sizes.page_table)) {
  for (Rows& rotations : rotations_) {
    rotations = {workspace.Take<float>(sizes.rotations).data(), job.config.head_dim};
  }
}

void PagedAttention::BeginStep(const StepPlan& plan, std::span<const RowPlace> places) {
  places_ = places;
  for (const auto& [index, page] : plan.pages) page_table_[index] = static_cast<int32_t>(page);
  for (const Chunk& chunk : plan.chunks) ClearNewBlocks(chunk);
  pool_.RunRanges(plan.num_rows(), kRowsPerThread, [&](Range rows) {
    for (int row = rows.begin; row < rows.end; ++row) ComputeRotations(row);
  });
  CutIntoRuns(plan);
}

// The kernel multiplies a block's unused values by zero, and a page's last owner may have left
// NaNs.
void PagedAttention::ClearNewBlocks(const Chunk& chunk) {
  const int first = CeilDiv(chunk.positions.begin, kBlockTokens);
  pool_.Run(CeilDiv(chunk.positions.end, kBlockTokens) - first, [&](int index, int /*thread*/) {
    for (const KvLayout::Group& group : job_.kv.groups()) {
      std::memset(pages_ + PageOffset(chunk.slot, group, first + index), 0, rank_.page_bytes);
    }
  });
}

void PagedAttention::ComputeRotations(int row) {
  const ModelConfig& config = job_.config;
  const int half = config.head_dim / 2;
  for (const LayerKind kind : {LayerKind::kFull, LayerKind::kSliding}) {
    if (std::ranges::find(config.layers, kind) == config.layers.end()) continue;
    const Rope& rope = config.rope[static_cast<int>(kind)];
    float* turn = rotations_[static_cast<int>(kind)][row];
    for (int i = 0; i < half; ++i) {
      const float angle = static_cast<float>(places_[row].position) * rope.frequencies[i];
      turn[i] = rope.scale * std::cos(angle);
      turn[half + i] = rope.scale * std::sin(angle);
    }
  }
}

void PagedAttention::CutIntoRuns(const StepPlan& plan) {
  runs_.clear();
  int first_row = 0;
  for (const Chunk& chunk : plan.chunks) {
    for (int kv_head = 0; kv_head < rank_.shard.kv_heads.size(); ++kv_head) {
      const int count = chunk.positions.size() * rank_.shard.HeadsOf(job_.config, kv_head).size();
      for (int first = 0; first < count; first += kMaxAttentionQueries) {
        runs_.push_back(
            {first_row, kv_head, {first, std::min(first + kMaxAttentionQueries, count)}});
      }
    }
    first_row += chunk.positions.size();
  }
  // The costliest first, so that the threads finish together.
  std::ranges::sort(runs_, std::greater(), [&](const QueryRun& run) {
    const int num_heads = rank_.shard.HeadsOf(job_.config, run.kv_head).size();
    return int64_t{run.queries.size()} *
           places_[run.first_row + (run.queries.end - 1) / num_heads].position;
  });
}

void PagedAttention::Attend(Rows qkv, const AttentionLayer& layer, Rows out) {
  pool_.RunRanges(static_cast<int>(places_.size()), kRowsPerThread, [&](Range rows) {
    for (int row = rows.begin; row < rows.end; ++row) RotateAndCache(qkv[row], row, layer);
  });
  pool_.Run(static_cast<int>(runs_.size()),
            [&](int run, int /*thread*/) { AttendRun(runs_[run], qkv, layer.layer, out); });
}

void PagedAttention::RotateAndCache(float* qkv, int row, const AttentionLayer& layer) {
  const ModelConfig& config = job_.config;
  const int head_dim = config.head_dim;
  const int num_heads = rank_.shard.heads.size();
  const int num_kv_heads = rank_.shard.kv_heads.size();
  float* keys = qkv + Padded(num_heads * head_dim);
  const float* values = keys + Padded(num_kv_heads * head_dim);

  const float* turn = rotations_[static_cast<int>(config.layers[layer.layer])][row];
  const auto rotate = [&](float* head, Norm norm) {
    if (norm.weight) kernels_.rms_norm(head, norm.weight, head_dim, config.norm_epsilon, head);
    kernels_.rotate(turn, head_dim, head);
    if (job_.kv_format.is_quantized()) MixChannels(head_dim, head);
  };
  for (int head = 0; head < num_heads; ++head) rotate(qkv + head * head_dim, layer.query_norm);

  const auto [slot, position] = places_[row];
  const int64_t page = PageOffset(slot, job_.kv.GroupOf(layer.layer), position / kBlockTokens);
  const int token = position % kBlockTokens;
  for (int head = 0; head < num_kv_heads; ++head) {
    float* key = keys + head * head_dim;
    rotate(key, layer.key_norm);
    StoreKv(job_.kv_format, key, values + head * head_dim, InFirstPage(layer.layer, head) + page,
            token);
  }
}

void PagedAttention::AttendRun(const QueryRun& run, Rows qkv, int layer, Rows out) const {
  const Range heads = rank_.shard.HeadsOf(job_.config, run.kv_head);
  std::array<AttentionTask::Query, kMaxAttentionQueries> queries;
  for (int query = run.queries.begin; query < run.queries.end; ++query) {
    const int row = run.first_row + query / heads.size();
    const int column = (heads.begin + query % heads.size()) * job_.config.head_dim;
    queries[query - run.queries.begin] = {qkv[row] + column, places_[row].position,
                                          out[row] + column};
  }
  const KvLayout::Group& group = job_.kv.GroupOf(layer);
  kernels_.attend({.queries = queries.data(),
                   .num_queries = run.queries.size(),
                   .scale = job_.config.ScoreScale(layer),
                   .window = group.window,
                   .format = job_.kv_format,
                   .first_page = InFirstPage(layer, run.kv_head),
                   .page_bytes = rank_.page_bytes,
                   .pages = &page_table_[job_.kv.TableIndex(places_[run.first_row].slot, group, 0)],
                   .num_pages = group.num_entries});
}

int64_t PagedAttention::PageOffset(int slot, const KvLayout::Group& group, int block) const {
  return page_table_[job_.kv.TableIndex(slot, group, block)] * rank_.page_bytes;
}

std::byte* PagedAttention::InFirstPage(int layer, int kv_head) const {
  const int block = job_.kv.layer(layer).index_in_page * rank_.shard.kv_heads.size() + kv_head;
  return pages_ + block * job_.kv_format.bytes();
}

}  // namespace lockstep
