#include "worker/backend/cuda/operations.h"

#include <algorithm>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/columns.h"
#include "kernels/cuda/quantized.h"
#include "kernels/cuda/rows.h"
#include "kernels/cuda/sampler.h"
#include "kernels/cuda/step.h"

namespace lockstep::cuda {
namespace {

// A mark is a write across PCIe, which the short kernels of a decode step should seldom pay for.
constexpr int kDecodeBlocksPerMark = 16;

}  // namespace

CudaOperations::CudaOperations(const OperationContext& context)
    : c_(context),
      layout_(context.layout),
      shard_(context.job.ranks[context.rank].shard),
      dtype_(context.job.weight_dtype),
      rows_(At<RowInput>(layout_.rows)),
      history_{At<TokenId>(layout_.token_table), context.job.limits.max_model_len},
      partial_{At<void>(layout_.partial), layout_.widths[Buffer::kResidual]},
      multiplier_({c_.job, layout_, c_.workspace, c_.stream, c_.blas, c_.kernels,
                   c_.num_multiprocessors}) {}

void CudaOperations::BeginStep(const StepShape& shape) {
  shape_ = shape;
  cuda::BeginStep({.rows = rows_,
                   .num_rows = shape.num_rows,
                   .history = history_,
                   .pages = At<PageEntry>(layout_.pages),
                   .num_pages = shape.num_pages,
                   .page_table = At<int32_t>(layout_.page_table)},
                  c_.stream);
}

// A projection is linear, so it can come before the sum over ranks.
void CudaOperations::Embed(const Embedding& embedding, Norm next) {
  num_blocks_ = 0;
  const auto& [table, scale, projection, positions] = embedding;
  const bool projects = projection.weight.data != nullptr;
  const EmbedParams params = {.dtype = dtype_,
                              .rows = rows_,
                              .num_rows = shape_.num_rows,
                              .history = history_,
                              .table = {table.data, table.columns},
                              .vocab = shard_.vocab,
                              .scale = scale,
                              .out = projects ? MatrixOf(Buffer::kEmbedded) : partial_};
  if (table.quantization) {
    EmbedQuantized({params, QuantizedMatrix::Of(table), c_.job.config.embedding_size}, c_.stream);
  } else {
    cuda::Embed(params, c_.stream);
  }
  if (projects) Multiply(Product(InputOf(Buffer::kEmbedded, projection), projection, partial_));
  if (positions.data) {
    EmbedPositions({dtype_,
                    rows_,
                    shape_.num_rows,
                    {positions.data, positions.columns},
                    MatrixOf(Buffer::kResidual)},
                   c_.stream);
  }
  Reduce();
  EndBlock({.next = next}, /*starts_residual=*/positions.data == nullptr);
}

void CudaOperations::MatMul(Buffer in, const Linear& linear, Buffer out) {
  Multiply(Product(InputOf(in, linear), linear,
                   ColumnsFrom(MatrixOf(out), dtype_, linear.first_output)));
}

void CudaOperations::MatMulActivate(Buffer in, const Linear& gate, const Linear& up, Buffer out) {
  MatMulParams gated = Product(InputOf(in, up), up, MatrixOf(out));
  gated.gate = gate.weight.data;
  gated.gate_bias = gate.bias;
  gated.activation = c_.job.config.activation;
  const bool same_order = gate.order == up.order;
  const bool alike = same_order && gate.weight.quantization == up.weight.quantization;
  if (gated.gate == nullptr || alike) return Multiply(gated);

  const Matrix gates = {At<void>(layout_.gates), gated.out.stride};
  Multiply(Product(gated.input, {up.weight}, gated.out));
  Multiply(Product(same_order ? gated.input : InputOf(in, gate), {gate.weight}, gates));
  FinishMatMul(gated, gates, c_.stream);
}

void CudaOperations::Attend(Buffer qkv, const AttentionLayer& layer, Buffer out) {
  const ModelConfig& config = c_.job.config;
  const int group_size = config.num_heads / config.num_kv_heads;
  const Heads heads = {shard_.heads.size(), shard_.kv_heads.size(), config.head_dim, group_size,
                       shard_.heads.begin % group_size};
  const KvCache cache = CacheOf(layer.layer);
  const int kind = static_cast<int>(config.layers[layer.layer]);
  const RotateParams rotation = {
      .dtype = dtype_,
      .rows = rows_,
      .num_rows = shape_.num_rows,
      .qkv = MatrixOf(qkv),
      .heads = heads,
      .query_norm = layer.query_norm.weight,
      .key_norm = layer.key_norm.weight,
      .epsilon = config.norm_epsilon,
      .frequencies = At<float>(layout_.frequencies) + kind * config.head_dim / 2,
      .rope_scale = config.rope[kind].scale,
      .cache = cache};

  AttentionParams params = {.dtype = dtype_,
                            .qkv = MatrixOf(qkv),
                            .out = MatrixOf(out),
                            .rows = rows_,
                            .heads = heads,
                            .cache = cache,
                            .scale = config.ScoreScale(layer.layer),
                            .window = c_.job.kv.GroupOf(layer.layer).window,
                            .tiles = At<QueryTile>(layout_.tiles),
                            .num_tiles = shape_.num_decode_tiles,
                            .scratch = At<void>(layout_.attention_scratch),
                            .num_multiprocessors = c_.num_multiprocessors,
                            .deterministic = c_.job.deterministic,
                            .starts_early = StartsEarly()};
  if (shape_.is_decode)
    return RotateAndAttendDecode(c_.kernels.decode, rotation, params, c_.stream);
  RotateAndCache(rotation, c_.stream);
  AttendDecode(c_.kernels.decode, params, c_.stream);
  params.tiles += shape_.num_decode_tiles;
  params.num_tiles = shape_.num_prefill_tiles;
  AttendPrefill(c_.kernels.prefill, params, c_.stream);
}

void CudaOperations::MatMulReduce(Buffer in, const Linear& linear, const BlockEnd& end) {
  if (linear.gathers) {
    const Matrix input = {At<void>(layout_.reordered), linear.weight.columns};
    const Matrix own = {partial_.data, layout_.output_part_width};
    Gather(in, MatrixOf(in), linear.order, input);
    Multiply(Product(input, linear, own));
    Gather(Buffer::kResidual, own, nullptr, partial_);
  } else {
    Multiply(Product(InputOf(in, linear), linear, partial_));
    Reduce();
  }
  EndBlock(end, /*starts_residual=*/false);
}

void CudaOperations::ReadOut(Buffer in, const Linear& head) {
  const int num_readouts = shape_.num_readouts;
  if (num_readouts == 0) return;
  const auto* readouts = At<Readout>(layout_.readouts);
  auto* results = At<ReadoutResult>(layout_.results);

  for (int first = 0; first < num_readouts; first += layout_.logits_tile_rows) {
    const Range tile = {first, std::min(first + layout_.logits_tile_rows, num_readouts)};
    SwitchTo(stopwatch_, Activity::kHead);
    Matrix hidden = MatrixOf(in);
    if (!shape_.is_decode || first > 0) {
      hidden.data = At<void>(layout_.head_input);
      GatherRows({dtype_, readouts + first, tile.size(), MatrixOf(in), hidden}, c_.stream);
    }
    ReadOutTile(Reorder(hidden, tile.size(), head), head, tile);
  }
  // Every rank has sampled, but unlike GPUs could round differently, so rank 0's choice counts.
  SwitchToCollectives();
  if (status_.ok()) {
    status_ = c_.comm.BroadcastFromRankZero(results, num_readouts * int64_t{sizeof(ReadoutResult)});
  }
  SwitchTo(stopwatch_, Activity::kSampling);
  StoreSamples({readouts, results, num_readouts, rows_, history_}, c_.stream);
}

void CudaOperations::ReadOutTile(Matrix hidden, const Linear& head, Range readouts) {
  const int width = c_.job.LogitsWidth();
  const int64_t count = int64_t{readouts.size()} * width;
  auto* logits = At<float>(layout_.logits);
  MatMulParams product = Product(hidden, {head.weight}, {logits + c_.rank * count, width});
  product.num_tokens = readouts.size();
  product.out_dtype = DType::kFloat32;
  Multiply(product);
  SwitchToCollectives();
  if (status_.ok()) status_ = c_.comm.AllGather(product.out.data, logits, count, DType::kFloat32);

  SwitchTo(stopwatch_, Activity::kSampling);
  ReadLogits(c_.kernels.sampler,
             {.readouts = At<Readout>(layout_.readouts) + readouts.begin,
              .num_readouts = readouts.size(),
              .rows = rows_,
              .biases = At<LogitBias>(layout_.biases),
              .history = history_,
              .logits = logits,
              .vocab_of_rank = At<Range>(layout_.vocab_of_rank),
              .num_ranks = static_cast<int>(c_.job.ranks.size()),
              .shard_width = width,
              .vocab_size = c_.job.config.vocab_size,
              .logit_cap = c_.job.config.logit_cap,
              .scratch = At<void>(layout_.sampler_scratch),
              .results = At<ReadoutResult>(layout_.results) + readouts.begin},
             c_.stream);
}

Matrix CudaOperations::MatrixOf(Buffer buffer) const {
  return {At<void>(layout_.buffers[buffer]), layout_.widths[buffer]};
}

KvCache CudaOperations::CacheOf(int layer) const {
  const KvLayout& kv = c_.job.kv;
  const KvLayout::Group& group = kv.GroupOf(layer);
  const int first_block = kv.layer(layer).index_in_page * shard_.kv_heads.size();
  return {.first_page = c_.cache + first_block * c_.job.kv_format.bytes(),
          .page_bytes = c_.job.ranks[c_.rank].page_bytes,
          .row_width = Padded(c_.job.config.head_dim),
          .page_table = At<int32_t>(layout_.page_table) + group.first_entry,
          .entries_per_slot = kv.entries_per_slot(),
          .num_entries = group.num_entries,
          .codes = c_.job.kv_format.codes};
}

// What `linear` multiplies. It lasts until the next call.
Matrix CudaOperations::InputOf(Buffer in, const Linear& linear) {
  return Reorder(MatrixOf(in), shape_.num_rows, linear);
}

Matrix CudaOperations::Reorder(Matrix in, int num_rows, const Linear& linear) {
  if (linear.order == nullptr) return in;
  const Matrix out = {At<void>(layout_.reordered), linear.weight.columns};
  GatherColumns(
      {.dtype = dtype_, .num_rows = num_rows, .in = in, .order = linear.order, .out = out},
      c_.stream);
  return out;
}

// Makes whole rows of every rank's `own` part of `buffer`. All parts have the same stride.
void CudaOperations::Gather(Buffer buffer, Matrix own, const int32_t* order, Matrix out) {
  const Interlude gathering(stopwatch_, Activity::kCollectives);
  const Matrix all = {At<void>(layout_.gathered), own.stride};
  if (status_.ok()) {
    status_ = c_.comm.AllGather(own.data, all.data, int64_t{shape_.num_rows} * own.stride, dtype_);
  }
  GatherColumns({dtype_, shape_.num_rows, all, At<Range>(layout_.parts[buffer]),
                 static_cast<int>(c_.job.ranks.size()), order, out},
                c_.stream);
}

MatMulParams CudaOperations::Product(Matrix in, const Linear& linear, Matrix out) const {
  return {.dtype = dtype_,
          .input = in,
          .num_tokens = shape_.num_rows,
          .num_outputs = linear.weight.rows,
          .depth = linear.weight.columns,
          .weight = linear.weight.data,
          .bias = linear.bias,
          .quantization = linear.weight.quantization,
          .out = out,
          .out_dtype = dtype_};
}

// One rank has none, and so needs no event for them.
void CudaOperations::SwitchToCollectives() {
  if (c_.job.ranks.size() > 1) SwitchTo(stopwatch_, Activity::kCollectives);
}

void CudaOperations::Reduce() {
  SwitchToCollectives();
  if (status_.ok()) {
    status_ = c_.comm.AllReduce(partial_.data, int64_t{shape_.num_rows} * partial_.stride, dtype_);
  }
}

// With the block's output in `partial_`.
void CudaOperations::EndBlock(const BlockEnd& end, bool starts_residual) {
  SwitchTo(stopwatch_, Activity::kNorms);
  const bool marks = num_blocks_++ % (shape_.is_decode ? kDecodeBlocksPerMark : 1) == 0;
  AddNorm({.dtype = dtype_,
           .num_rows = shape_.num_rows,
           .size = c_.job.config.hidden_size,
           .epsilon = c_.job.config.norm_epsilon,
           .addend = partial_,
           .post_norm = end.post.weight,
           .residual = MatrixOf(Buffer::kResidual),
           .starts_residual = starts_residual,
           .next_norm = end.next.weight,
           .normed = MatrixOf(Buffer::kNormed),
           .next_bias = end.next.bias,
           .replaces_residual = end.replaces_residual,
           .mark = marks ? c_.mark : nullptr,
           .mark_value = num_blocks_,
           .starts_early = StartsEarly()},
          c_.stream);
}

}  // namespace lockstep::cuda
