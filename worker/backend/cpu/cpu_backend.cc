#include "worker/backend/cpu/cpu_backend.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <glog/logging.h>

#include "kernels/cpu/panels.h"
#include "kernels/cpu/quantized_matrix.h"
#include "worker/backend/cpu/exchange.h"
#include "worker/backend/cpu/kernel_choice.h"
#include "worker/backend/cpu/kv_memory.h"
#include "worker/backend/cpu/matmul.h"
#include "worker/backend/cpu/output_head.h"
#include "worker/backend/cpu/paged_attention.h"
#include "worker/backend/cpu/rows.h"
#include "worker/backend/cpu/weight_store.h"
#include "worker/base/arena.h"
#include "worker/base/sizes.h"
#include "worker/base/status.h"
#include "worker/base/thread_pool.h"
#include "worker/cluster/host.h"
#include "worker/cluster/host_memory.h"
#include "worker/plan/row_parts.h"

namespace lockstep {
namespace {

// Runs a step to its end inside Launch. Activations are fp32.
class CpuBackend final : public Backend, private Operations, private RankMemory {
 public:
  CpuBackend(const JobPlan& job, int rank, const CpuKernels& kernels,
             std::unique_ptr<ThreadPool> pool, std::unique_ptr<Exchange> exchange, Arena weights,
             Arena workspace, std::unique_ptr<KvMemory> cache, LogitsObserver observer)
      : job_(job),
        rank_(job.ranks[rank]),
        sizes_(job, rank),
        kernels_(kernels),
        pool_(std::move(pool)),
        exchange_(std::move(exchange)),
        weights_(std::move(weights), job.weight_dtype, *pool_),
        workspace_(std::move(workspace)),
        cache_(std::move(cache)),
        matmul_(kernels, job.precision == Precision::kFloat32, *pool_,
                workspace_.Take<float>(sizes_.matmul_input)),
        attention_(job, rank_, sizes_, kernels, *pool_, workspace_, cache_->pages()),
        head_(job, rank, sizes_, kernels, *pool_, matmul_, *exchange_, workspace_,
              std::move(observer)),
        gathered_rows_{workspace_.Take<float>(pool_->num_threads() * sizes_.gathered_row).data(),
                       static_cast<int>(sizes_.gathered_row)} {
    for (const Buffer buffer : kGatheredBuffers) parts_[buffer] = RowParts(job, buffer);
    for (const Buffer buffer : kBuffers) {
      buffers_[buffer] = {workspace_.Take<float>(sizes_.buffers[buffer]).data(),
                          sizes_.widths[buffer]};
    }
    CHECK_EQ(workspace_.bytes_left(), 0) << "the plan counts workspace that nothing uses";
    places_.reserve(job.limits.max_num_tokens);
  }

  std::string Describe() const override {
    return absl::StrCat("cpu, ", kernels_.name, ", ", pool_->num_threads(),
                        pool_->num_threads() == 1 ? " thread" : " threads");
  }

  RankMemory& memory() override { return *this; }

  absl::Status GrowKv(int64_t bytes) override {
    ThreadPool alone(1);  // The others belong to the steps.
    return cache_->Grow(bytes, alone);
  }

  void ShrinkKv(int64_t bytes) override { cache_->Shrink(bytes); }

  MeasuredMemory Measure() override {
    MeasuredMemory memory = {
        .weights_bytes = weights_.used_bytes(),
        .workspace_bytes = workspace_.bytes_taken() + exchange_->allocated_bytes(),
        .kv_committed_bytes = cache_->committed_bytes()};
    if (const std::optional<int64_t> resident = ResidentBytes()) {
      const int64_t counted = memory.weights_bytes + memory.workspace_bytes +
                              memory.kv_committed_bytes + cache_->resident_swap_bytes();
      memory.overhead_bytes = std::max<int64_t>(*resident - counted, 0);
    }
    return memory;
  }

  PackedMatrix AllocateMatrix(int num_rows, int num_columns,
                              const Quantization& quantization) override {
    return weights_.AllocateMatrix(num_rows, num_columns, quantization);
  }
  absl::Status LoadRows(const MatrixSource& source, const PackedMatrix& matrix,
                        int first_row) override {
    return weights_.LoadRows(source, matrix, first_row);
  }
  absl::Status LoadQuantizedRows(const QuantizedSource& source, const PackedMatrix& matrix,
                                 int first_row) override {
    return weights_.LoadQuantizedRows(source, matrix, first_row);
  }
  const float* LoadVector(std::span<const float> values) override {
    return weights_.LoadVector(values);
  }
  const int32_t* LoadIndices(std::span<const int32_t> indices) override {
    return weights_.LoadIndices(indices);
  }

  DeviceStopwatch* StartProfiling(Stopwatch& host) override {
    stopwatch_ = &host;
    head_.set_stopwatch(stopwatch_);
    return nullptr;
  }

  absl::Status WarmUp(Forward /*forward*/) override {
    weights_.FinishLoading();
    return absl::OkStatus();
  }

  int pipeline_depth() const override { return 1; }

  absl::Status Launch(const StepPlan& plan, Forward forward) override {
    CHECK_LE(plan.num_rows(), job_.limits.max_num_tokens);
    cache_->Copy(plan.copies, *pool_);
    head_.BeginStep(plan);
    places_.clear();
    for (const auto& [slot, positions] : plan.chunks) {
      for (int position = positions.begin; position < positions.end; ++position) {
        const TokenId input = plan.tokens[places_.size()];
        places_.push_back({slot, position});
        if (input != kSampled) head_.token(places_.back()) = input;
      }
    }
    attention_.BeginStep(plan, places_);
    plan_ = &plan;
    if (!places_.empty()) forward(*this);
    plan_ = nullptr;
    return absl::OkStatus();
  }

  absl::StatusOr<std::span<const ReadoutResult>> Wait() override { return head_.results(); }

  // A projection is linear, so it can come before the sum over ranks.
  void Embed(const Embedding& embedding, Norm next) override {
    const PackedMatrix& table = embedding.tokens;
    const bool projects = embedding.projection.weight.data != nullptr;
    const Rows partial = projects ? buffers_[Buffer::kEmbedded] : Outbox();
    const Rows residual = buffers_[Buffer::kResidual];
    const Range vocab = rank_.shard.vocab;
    ForEachRow([&](int row) {
      if (embedding.positions.data) {
        UnpackRow(embedding.positions, places_[row].position, residual[row]);
      } else {
        std::fill_n(residual[row], residual.stride, 0.0F);
      }
      const std::span<float> values(partial[row], partial.stride);
      if (const TokenId token = head_.token(places_[row]); vocab.contains(token)) {
        (table.quantization ? UnpackQuantizedRow : UnpackRow)(table, token - vocab.begin,
                                                              values.data());
        for (float& value : values) value *= embedding.scale;
      } else {
        std::ranges::fill(values, 0.0F);
      }
    });
    if (projects) Multiply(Buffer::kEmbedded, embedding.projection, Outbox());
    ReduceAddNorm({.next = next});
  }

  void MatMul(Buffer in, const Linear& linear, Buffer out) override {
    Multiply(in, linear, {buffers_[out].data + linear.first_output, buffers_[out].stride});
  }

  void MatMulActivate(Buffer in, const Linear& gate, const Linear& up, Buffer out) override {
    MatMulTask gating = {.activation = job_.config.activation};
    if (gate.weight.quantization == up.weight.quantization && gate.order == up.order) {
      gating.gate = gate.weight;
      gating.gate_bias = gate.bias;
    } else if (gate.weight.data) {
      MatMul(in, gate, out);
      gating.out_holds_gates = true;
    }
    Multiply(in, up, buffers_[out], gating);
  }

  void Attend(Buffer qkv, const AttentionLayer& layer, Buffer out) override {
    attention_.Attend(buffers_[qkv], layer, buffers_[out]);
  }

  void MatMulReduce(Buffer in, const Linear& linear, const BlockEnd& end) override {
    if (linear.gathers) return GatherMultiplyAddNorm(in, linear, end);
    Multiply(in, linear, Outbox());
    ReduceAddNorm(end);
  }

  void ReadOut(Buffer in, const Linear& head) override {
    head_.ReadOut(*plan_, places_, buffers_[in], head);
  }

 private:
  int num_rows() const { return static_cast<int>(places_.size()); }

  // For this rank's share of a sum that is as wide as the residual.
  Rows Outbox() { return {exchange_->outbox<float>(), buffers_[Buffer::kResidual].stride}; }
  Rows Outbox(const RowParts& parts) { return {exchange_->outbox<float>(), parts.stride}; }

  void ForEachRow(absl::FunctionRef<void(int row)> visit) {
    pool_->RunRanges(num_rows(), kRowsPerThread, [&](Range range) {
      for (int row = range.begin; row < range.end; ++row) visit(row);
    });
  }

  // `product` brings only what concerns a gate and an activation.
  void Multiply(Buffer in, const Linear& linear, Rows out, const MatMulTask& product = {}) {
    Multiply([&](int row, int /*thread*/) { return buffers_[in][row]; }, linear, out, product);
  }

  void Multiply(absl::FunctionRef<const float*(int row, int thread)> in, const Linear& linear,
                Rows out, MatMulTask product = {}) {
    product.num_tokens = num_rows();
    product.weight = linear.weight;
    product.bias = linear.bias;
    product.out = out.data;
    product.out_stride = out.stride;
    matmul_.Run({in, linear.order}, product);
  }

  void Share(Rows outbox) {
    const Interlude sharing(stopwatch_, Activity::kCollectives);
    exchange_->Share(num_rows() * int64_t{outbox.stride} * int64_t{sizeof(float)});
  }

  void ReduceAddNorm(const BlockEnd& end) {
    const int64_t stride = Outbox().stride;
    Share(Outbox());
    AddNorm(end, [&](int row, float* scratch) {
      const float* sum = exchange_->inbox<float>(0) + row * stride;
      for (int rank = 1; rank < std::ssize(job_.ranks); ++rank) {
        kernels_.add(sum, exchange_->inbox<float>(rank) + row * stride, job_.config.hidden_size,
                     scratch);
        sum = scratch;
      }
      return sum;
    });
  }

  void GatherMultiplyAddNorm(Buffer in, const Linear& linear, const BlockEnd& end) {
    const Rows inputs = Outbox(parts_[in]);
    ForEachRow([&](int row) { std::copy_n(buffers_[in][row], buffers_[in].stride, inputs[row]); });
    Share(inputs);

    const RowParts& output_parts = parts_[Buffer::kResidual];
    const Rows outputs = Outbox(output_parts);
    Multiply([&](int row, int thread) { return Join(parts_[in], row, gathered_rows_[thread]); },
             linear, outputs);
    Share(outputs);
    AddNorm(end, [&](int row, float* scratch) { return Join(output_parts, row, scratch); });
  }

  // Puts the ranks' parts of a row, as they last shared them, side by side in `out`, padded.
  const float* Join(const RowParts& parts, int row, float* out) const {
    for (int rank = 0; rank < std::ssize(parts.columns); ++rank) {
      const Range columns = parts.columns[rank];
      std::copy_n(exchange_->inbox<float>(rank) + int64_t{row} * parts.stride, columns.size(),
                  out + columns.begin);
    }
    const int size = parts.columns.back().end;
    std::fill(out + size, out + Padded(size), 0.0F);
    return out;
  }

  // `output` gives a row of the block's output, which it may put in `scratch`.
  void AddNorm(const BlockEnd& end,
               absl::FunctionRef<const float*(int row, float* scratch)> output) {
    SwitchTo(stopwatch_, Activity::kNorms);
    const int size = job_.config.hidden_size;
    ForEachRow([&](int row) {
      float* residual = buffers_[Buffer::kResidual][row];
      float* normed = buffers_[Buffer::kNormed][row];  // Scratch until the last norm.
      const float* addend = output(row, normed);
      if (end.post.weight) {
        Normalize(addend, end.post, normed);
        addend = normed;
      }
      kernels_.add(residual, addend, size, residual);
      Normalize(residual, end.next, normed);
      if (end.replaces_residual) std::copy_n(normed, size, residual);
    });
  }

  void Normalize(const float* row, Norm norm, float* out) const {
    const int size = job_.config.hidden_size;
    const float epsilon = job_.config.norm_epsilon;
    if (norm.bias) {
      kernels_.layer_norm(row, norm.weight, norm.bias, size, epsilon, out);
    } else if (norm.weight) {
      kernels_.rms_norm(row, norm.weight, size, epsilon, out);
    } else {
      std::copy_n(row, size, out);
    }
  }

  const JobPlan& job_;
  const RankPlan& rank_;
  const CpuWorkspace sizes_;
  const CpuKernels& kernels_;
  std::unique_ptr<ThreadPool> pool_;
  std::unique_ptr<Exchange> exchange_;
  WeightStore weights_;
  Arena workspace_;
  std::unique_ptr<KvMemory> cache_;
  ParallelMatMul matmul_;
  PagedAttention attention_;
  OutputHead head_;
  PerBuffer<Rows> buffers_;
  PerBuffer<RowParts> parts_;
  const Rows gathered_rows_;  // By thread.
  Stopwatch* stopwatch_ = nullptr;

  // The step being launched.
  const StepPlan* plan_ = nullptr;
  std::vector<RowPlace> places_;
};

// Collective, so that no rank takes its memory before the others on its host have looked.
absl::Status CheckRoomOnHost(const JobPlan& job, World& world) {
  const Ledger& ledger = job.ranks[world.rank()].ledger;
  const std::vector<std::string> hosts = world.AllGatherText(HostName());
  const std::vector<int64_t> needs = world.AllGatherValue(
      ledger.weights_bytes + ledger.workspace_bytes + ledger.kv_floor_bytes +
      std::max<int64_t>(ledger.overhead_bytes - ResidentBytes().value_or(0), 0));
  int64_t needed = 0;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (hosts[rank] == hosts[world.rank()]) needed += needs[rank];
  }
  const int64_t spare = SpareHostBytes();
  if (needed <= spare) return world.Agree(absl::OkStatus());
  return world.Agree(absl::OutOfRangeError(
      absl::StrCat("the model does not fit: it needs ", FormatBytes(needed), " on ",
                   hosts[world.rank()], " to start, but only ", FormatBytes(spare),
                   " is free; stop what else uses the memory, or lower --max-model-len or "
                   "--max-num-batched-tokens")));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateCpuBackend(const JobPlan& job, World& world,
                                                          LogitsObserver observer) {
  const RankPlan& rank = job.ranks[world.rank()];
  const CpuWorkspace sizes(job, world.rank());
  RETURN_IF_ERROR(CheckRoomOnHost(job, world));
  ASSIGN_OR_RETURN(auto exchange, world.Agree(Exchange::Create(world, sizes.exchange_bytes)));
  ASSIGN_OR_RETURN(const CpuKernels* kernels, world.Agree(ChooseCpuKernels(job.precision)));
  if (job.deterministic) RETURN_IF_ERROR(CheckSameKernels(*kernels, world));
  auto pool = std::make_unique<ThreadPool>(rank.num_threads);
  ASSIGN_OR_RETURN(auto cache, KvMemory::Reserve(rank));
  if (const absl::Status floor = cache->Grow(rank.ledger.kv_floor_bytes, *pool); !floor.ok()) {
    return absl::OutOfRangeError(absl::StrCat("the model does not fit: ", floor.message()));
  }
  ASSIGN_OR_RETURN(Arena workspace, Arena::Allocate(sizes.private_bytes, *pool));
  ASSIGN_OR_RETURN(Arena weights, Arena::Allocate(rank.ledger.weights_bytes, *pool));
  return std::make_unique<CpuBackend>(job, world.rank(), *kernels, std::move(pool),
                                      std::move(exchange), std::move(weights), std::move(workspace),
                                      std::move(cache), std::move(observer));
}

}  // namespace lockstep
