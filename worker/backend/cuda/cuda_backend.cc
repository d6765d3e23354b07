#include "worker/backend/cuda/cuda_backend.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <glog/logging.h>

#include "worker/backend/cuda/blas_checks.h"
#include "worker/backend/cuda/event_stopwatch.h"
#include "worker/backend/cuda/kv_memory.h"
#include "worker/backend/cuda/operations.h"
#include "worker/backend/cuda/page_copies.h"
#include "worker/backend/cuda/weight_store.h"
#include "worker/base/status.h"
#include "worker/cluster/watchdog.h"
#include "worker/plan/row_parts.h"

namespace lockstep::cuda {
namespace {

constexpr int kPipelineDepth = 2;
static_assert(kPipelineDepth == EventStopwatch::kNumTurns);

// Decode steps are padded to one of these. Up to 16 rows the padding is free, and beyond that it is
// at most a third.
std::vector<int> GraphBatchSizes(int max_num_seqs) {
  std::vector<int> sizes;
  for (const int size : {1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 224, 256}) {
    sizes.push_back(std::min(size, max_num_seqs));
    if (size >= max_num_seqs) break;
  }
  return sizes;
}

// In the order of creation, so that each is destroyed before what it depends on.
struct Resources {
  OwnedStream stream;
  DeviceMemory workspace;
  std::unique_ptr<KvMemory> cache;
  PinnedMemory swap;
  PinnedMemory mark;
  std::optional<WeightStore> weights;
  std::array<Staging, kPipelineDepth> mirrors;  // One for each step in flight.
  std::optional<Blas> blas;
  std::optional<NcclComm> comm;
  std::optional<EventStopwatch> stopwatch;
  // By number of rows. Only with a stopwatch does the second turn have graphs of its own.
  std::array<std::map<int, OwnedGraph>, kPipelineDepth> graphs;
};

// Queues each step on one stream and returns, so the next is planned while it runs.
class CudaBackend final : public Backend, private RankMemory {
 public:
  CudaBackend(const JobPlan& job, const EngineOptions& options, const cudaDeviceProp& gpu,
              const ProcessMeter& meter, World& world)
      : job_(job),
        options_(options),
        gpu_(gpu),
        meter_(meter),
        world_(world),
        rank_(world.rank()),
        layout_(job, rank_) {}

  // Freeing waits for the device, and NCCL for its peers; after a failure, or a start that was
  // given up, either may take for ever. The process is about to exit anyway.
  ~CudaBackend() override {
    world_.pulse().FollowDevice(nullptr);
    if (!status_.ok()) std::ignore = own_.release();
  }

  absl::Status Start() {
    ASSIGN_OR_RETURN(KernelChoice kernels, world_.Agree(ChooseKernels(job_)));
    if (options_.profile) kernels.start_early = false;  // Events come between them.
    if (job_.deterministic) {
      kernels = CommonChoice(world_.AllGatherValue(kernels));
      WarnOfUnlikeGpus();
    }
    RETURN_IF_ERROR(world_.Agree(Allocate(kernels)));
    return Together(
        [&] { return own_->comm->Connect(world_, workspace() + layout_.library_scratch); });
  }

  std::string Describe() const override {
    return absl::StrCat(gpu_.name, ", sm_", gpu_.major, gpu_.minor);
  }

  RankMemory& memory() override { return *this; }

  PackedMatrix AllocateMatrix(int num_rows, int num_columns,
                              const Quantization& quantization) override {
    const Quantization format =
        multiplies_fp8_ ? ByRowsIfFp8(quantization, num_columns) : quantization;
    return own_->weights->AllocateMatrix(num_rows, num_columns, format);
  }
  absl::Status LoadRows(const MatrixSource& source, const PackedMatrix& matrix,
                        int first_row) override {
    return own_->weights->LoadRows(source, matrix, first_row);
  }
  absl::Status LoadQuantizedRows(const QuantizedSource& source, const PackedMatrix& matrix,
                                 int first_row) override {
    return own_->weights->LoadQuantizedRows(source, matrix, first_row);
  }
  const int32_t* LoadIndices(std::span<const int32_t> indices) override {
    return own_->weights->LoadIndices(indices);
  }
  const float* LoadVector(std::span<const float> values) override {
    return own_->weights->LoadVector(values);
  }

  DeviceStopwatch* StartProfiling(Stopwatch& /*host*/) override {
    operations_->set_stopwatch(&own_->stopwatch.emplace(stream()));
    return &*own_->stopwatch;
  }

  absl::Status WarmUp(Forward forward) override { return status_ = RunEveryShape(forward); }

  int pipeline_depth() const override { return kPipelineDepth; }

  absl::Status Launch(const StepPlan& plan, Forward forward) override {
    CHECK_LT(num_launched_ - num_waited_, kPipelineDepth);
    const int turn = static_cast<int>(num_launched_++ % kPipelineDepth);
    num_results_[turn] = plan.readouts.size();
    const Pulse::Waiting waiting = world_.pulse().AwaitDevice();  // Its queue may be full.
    return status_ = Enqueue(plan, turn, forward);
  }

  absl::StatusOr<std::span<const ReadoutResult>> Wait() override {
    const int turn = static_cast<int>(num_waited_++ % kPipelineDepth);
    const Staging& mirror = own_->mirrors[turn];
    const Pulse::Waiting waiting = world_.pulse().AwaitDevice();
    status_ = own_->comm->Await([&] { return cudaEventQuery(mirror.done.get()); },
                                absl::InfiniteDuration());
    RETURN_IF_ERROR(status_);
    return std::span<const ReadoutResult>(At<ReadoutResult>(mirror.memory.get(), layout_.results),
                                          num_results_[turn]);
  }

 private:
  absl::Status GrowKv(int64_t bytes) override { return own_->cache->Grow(bytes); }
  void ShrinkKv(int64_t bytes) override { own_->cache->Shrink(bytes); }

  MeasuredMemory Measure() override {
    MeasuredMemory measured = {.weights_bytes = own_->weights->used_bytes(),
                               .workspace_bytes = layout_.total_bytes,
                               .kv_committed_bytes = own_->cache->committed_bytes()};
    const int64_t allocated =
        measured.weights_bytes + measured.workspace_bytes + measured.kv_committed_bytes;
    // Less would be some other process's reading, such as an MPS server's.
    if (const auto charged = meter_.Read(); charged >= allocated) {
      measured.overhead_bytes = *charged - allocated;
    }
    return measured;
  }

  cudaStream_t stream() const { return own_->stream.get(); }
  std::byte* workspace() const { return own_->workspace.get(); }

  absl::Status Allocate(const KernelChoice& kernels) {
    Resources& own = *own_;
    ASSIGN_OR_RETURN(own.stream, CreateStream());
    ASSIGN_OR_RETURN(own.weights, WeightStore::Create(job_, rank_, stream()));
    ASSIGN_OR_RETURN(own.workspace, AllocateOnDevice(layout_.total_bytes, "workspace"));
    const Ledger& ledger = job_.ranks[rank_].ledger;
    ASSIGN_OR_RETURN(own.cache, KvMemory::Create(ledger));
    if (ledger.swap_bytes > 0) {
      ASSIGN_OR_RETURN(own.swap, AllocatePinned(ledger.swap_bytes, "; lower --swap-space"));
    }
    for (Staging& mirror : own.mirrors) {
      ASSIGN_OR_RETURN(mirror, Staging::Create(layout_.mirror_bytes));
    }
    if (!job_.deterministic) {
      ASSIGN_OR_RETURN(own.blas, Blas::Create({workspace() + layout_.library_scratch,
                                               CudaWorkspace::kBlasBytes}));
      RETURN_IF_ERROR(CheckBlas(*own.blas, stream()));
    }
    ASSIGN_OR_RETURN(multiplies_fp8_, ChooseFp8MatMul(job_, options_, gpu_, kernels,
                                                      own.blas ? &*own.blas : nullptr, stream()));
    ASSIGN_OR_RETURN(own.mark, AllocatePinned(sizeof(uint32_t), ""));
    auto* mark = At<uint32_t>(own.mark.get(), 0);
    *mark = 0;
    world_.pulse().FollowDevice(mark);
    own.comm.emplace(stream(), absl::Seconds(options_.distributed_timeout_seconds));
    operations_.emplace(OperationContext{job_, rank_, layout_, workspace(), own.cache->data(),
                                         stream(), own.blas ? &*own.blas : nullptr, *own.comm,
                                         kernels, gpu_.multiProcessorCount, mark});
    return FillWorkspace();
  }

  // Zeros for the padding and the kernels' counters, then the constants.
  absl::Status FillWorkspace() {
    RETURN_IF_ERROR(ToStatus(cudaMemsetAsync(workspace(), 0, layout_.library_scratch, stream()),
                             "clear memory"));
    const auto copy = [&]<typename T>(const std::vector<T>& values, int64_t offset) {
      return ToStatus(cudaMemcpyAsync(workspace() + offset, values.data(),
                                      values.size() * sizeof(T), cudaMemcpyHostToDevice, stream()),
                      "copy");
    };
    std::vector<float> frequencies;
    for (const Rope& rope : job_.config.rope) {
      frequencies.insert(frequencies.end(), rope.frequencies.begin(), rope.frequencies.end());
    }
    RETURN_IF_ERROR(copy(frequencies, layout_.frequencies));
    for (const Buffer buffer : kGatheredBuffers) {
      RETURN_IF_ERROR(copy(RowParts(job_, buffer).columns, layout_.parts[buffer]));
    }
    std::vector<Range> vocab_of_rank;
    for (const RankPlan& rank : job_.ranks) vocab_of_rank.push_back(rank.shard.vocab);
    return copy(vocab_of_rank, layout_.vocab_of_rank);
  }

  // Tensor cores of different generations round differently. Collective.
  void WarnOfUnlikeGpus() {
    const std::vector<int> all = world_.AllGatherValue(gpu_.major * 10 + gpu_.minor);
    const auto [oldest, newest] = std::ranges::minmax(all);
    LOG_IF(WARNING, rank_ == 0 && oldest != newest)
        << "the GPUs range from sm_" << oldest << " to sm_" << newest << ", so --deterministic "
        << "answers hold in any batch, but only for these GPUs in this order and with these shares";
  }

  // A phase of start-up in which the ranks' GPUs wait for each other. NcclComm's deadline ends most
  // freezes, but a kernel's first launch can block the very thread that polls for it.
  absl::Status Together(absl::FunctionRef<absl::Status()> phase) {
    constexpr absl::Duration kGrace = absl::Seconds(10);
    const absl::Duration limit = 2 * absl::Seconds(options_.distributed_timeout_seconds) + kGrace;
    const Watchdog frozen(limit, world_,
                          absl::DeadlineExceededError(absl::StrCat(
                              "stuck on its GPU for ", absl::FormatDuration(limit), kNcclAdvice)));
    const Phase outer = world_.pulse().Enter(Phase::kConnectingGpus);
    const absl::Cleanup leave = [&] { world_.pulse().Enter(outer); };
    const absl::Status status = phase();
    if (status.ok()) return world_.Agree(status);
    // The others may be stuck waiting for this rank, and then only it can say why.
    const Watchdog unheard(kGrace, world_, status);
    return world_.Agree(status);
  }

  // Kernels load at their first use, and take device memory. So before the server is ready, each
  // size of decode step runs, eagerly and as a graph, and so do prefills of a range of lengths, and
  // each matrix product at every size.
  absl::Status RunEveryShape(Forward forward) {
    RETURN_IF_ERROR(world_.Agree(own_->weights->FinishLoading()));
    for (const int num_rows : GraphBatchSizes(job_.limits.max_num_seqs)) {
      RETURN_IF_ERROR(Together([&] { return RunEagerly({}, num_rows, forward); }));
      if (num_rows == 1) {
        RETURN_IF_ERROR(Together([&] { return operations_->PickTiles(gpu_.l2CacheSize); }));
      }
      if (options_.enforce_eager) continue;
      for (int turn = 0; turn < (own_->stopwatch ? kPipelineDepth : 1); ++turn) {
        RETURN_IF_ERROR(Together([&] { return CaptureAndReplay(num_rows, turn, forward); }));
      }
    }
    int length = std::min(job_.limits.max_num_tokens, job_.limits.max_model_len);
    do {
      RETURN_IF_ERROR(Together([&] { return RunEagerly(Prefill(length), 0, forward); }));
    } while ((length /= 2) >= 256);
    return Together([&] {
      operations_->RunProductsAtEverySize();
      RETURN_IF_ERROR(LaunchStatus());
      return own_->comm->AwaitStream();
    });
  }

  // Slot 0 and the floor's pages are free, since no request has come yet. Where they are too few,
  // blocks share them: the result does not matter.
  StepPlan Prefill(int length) const {
    const KvPool& pool = job_.pool;
    StepPlan plan = {.chunks = {{0, {0, length}}},
                     .tokens = std::vector<TokenId>(length),
                     .readouts = {{.row = length - 1}}};
    if (length == 1) plan.readouts.clear();  // Or it would be a decode step.
    for (const KvLayout::Group& group : job_.kv.groups()) {
      for (int block = 0; block < CeilDiv(length, kBlockTokens); ++block) {
        plan.pages.push_back(
            {job_.kv.TableIndex(0, group, block), std::ssize(plan.pages) % pool.floor_pages});
      }
    }
    using enum PageCopy::Route;
    if (pool.swap_pages > 0) plan.copies = {{kToSwap, 0, 0}, {kFromSwap, 0, 0}};
    if (pool.floor_pages > 1) plan.copies.push_back({kWithinCache, 0, 1});
    return plan;
  }

  absl::Status RunEagerly(const StepPlan& plan, int num_rows, Forward forward) {
    RETURN_IF_ERROR(BeginStep(plan, num_rows, own_->mirrors[0]));
    RETURN_IF_ERROR(Issue(forward));
    return own_->comm->AwaitStream();
  }

  // Records the operations for the shape of the step that was begun last.
  absl::Status CaptureAndReplay(int num_rows, int turn, Forward forward) {
    constexpr char kAction[] = "capture a graph (--enforce-eager does without)";
    RETURN_IF_ERROR(
        ToStatus(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), kAction));
    if (own_->stopwatch) own_->stopwatch->BeginCapture(turn);
    const absl::Status issued = Issue(forward);
    cudaGraph_t graph = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(stream(), &graph);
    const Owned<cudaGraph_t, cudaGraphDestroy> recording(graph);
    RETURN_IF_ERROR(issued);
    RETURN_IF_ERROR(ToStatus(ended, kAction));

    cudaGraphExec_t executable = nullptr;
    RETURN_IF_ERROR(ToStatus(cudaGraphInstantiateWithFlags(&executable, graph, 0), kAction));
    own_->graphs[turn][num_rows].reset(executable);
    if (own_->stopwatch) own_->stopwatch->EndCapture(executable);
    RETURN_IF_ERROR(ToStatus(cudaGraphLaunch(executable, stream()), kAction));
    return own_->comm->AwaitStream();
  }

  absl::Status Enqueue(const StepPlan& plan, int turn, Forward forward) {
    const Staging& mirror = own_->mirrors[turn];
    std::optional<EventStopwatch>& stopwatch = own_->stopwatch;
    const auto& graphs = own_->graphs[stopwatch ? turn : 0];
    const auto graph = graphs.lower_bound(plan.num_rows());
    if (stopwatch) stopwatch->BeginStep();
    if (plan.num_rows() == 0) {
      RETURN_IF_ERROR(BeginStep(plan, 0, mirror));
    } else if (IsDecodeStep(plan) && graph != graphs.end()) {
      RETURN_IF_ERROR(BeginStep(plan, graph->first, mirror));
      RETURN_IF_ERROR(ToStatus(cudaGraphLaunch(graph->second.get(), stream()), "launch a graph"));
      if (stopwatch) stopwatch->Replay(graph->second.get());
    } else {
      RETURN_IF_ERROR(BeginStep(plan, plan.num_rows(), mirror));
      RETURN_IF_ERROR(Issue(forward));
    }
    if (!plan.readouts.empty()) {
      RETURN_IF_ERROR(ToStatus(
          cudaMemcpyAsync(mirror.memory.get() + layout_.results, workspace() + layout_.results,
                          plan.readouts.size() * sizeof(ReadoutResult), cudaMemcpyDeviceToHost,
                          stream()),
          "copy results"));
    }
    if (stopwatch) stopwatch->EndStep();
    return ToStatus(cudaEventRecord(mirror.done.get(), stream()), "record an event");
  }

  // All that comes before the forward pass, and is never part of a graph.
  absl::Status BeginStep(const StepPlan& plan, int num_rows, const Staging& mirror) {
    const PageAreas areas = {own_->cache->data(), own_->swap.get(), job_.ranks[rank_].page_bytes};
    RETURN_IF_ERROR(CopyPages(plan.copies, areas, stream()));
    RETURN_IF_ERROR(
        RestoreTokens(plan, layout_, mirror.memory.get(), operations_->history(), stream()));
    ASSIGN_OR_RETURN(const StepShape shape, UploadStep(plan, num_rows, layout_, mirror.memory.get(),
                                                       workspace(), stream()));
    operations_->BeginStep(shape);
    return LaunchStatus();
  }

  absl::Status Issue(Forward forward) {
    forward(*operations_);
    return LaunchStatus();
  }

  absl::Status LaunchStatus() const {
    RETURN_IF_ERROR(operations_->status());
    return ToStatus(cudaGetLastError(), "launch a kernel");
  }

  const JobPlan& job_;
  const EngineOptions options_;
  const cudaDeviceProp gpu_;
  const ProcessMeter meter_;
  World& world_;
  const int rank_;
  const CudaWorkspace layout_;
  std::unique_ptr<Resources> own_ = std::make_unique<Resources>();
  std::optional<CudaOperations> operations_;
  bool multiplies_fp8_ = false;

  int64_t num_launched_ = 0;
  int64_t num_waited_ = 0;
  std::array<size_t, kPipelineDepth> num_results_ = {};
  absl::Status status_ = absl::FailedPreconditionError("not warmed up");  // Then the first failure.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> CreateCudaBackend(const JobPlan& job,
                                                           const EngineOptions& options,
                                                           const cudaDeviceProp& gpu,
                                                           const ProcessMeter& meter,
                                                           World& world) {
  auto backend = std::make_unique<CudaBackend>(job, options, gpu, meter, world);
  RETURN_IF_ERROR(backend->Start());
  return backend;
}

}  // namespace lockstep::cuda
