#include "worker/backend/cuda/step_inputs.h"

#include <algorithm>
#include <span>

#include <glog/logging.h>

#include "kernels/cuda/attention.h"
#include "kernels/cuda/step.h"
#include "worker/base/status.h"

namespace lockstep::cuda {
namespace {

// One array of the step, as it is filled in the mirror.
template <typename T>
class Array {
 public:
  Array(std::byte* mirror, int64_t begin, int64_t end)
      : offset_(begin), elements_(At<T>(mirror, begin), (end - begin) / sizeof(T)) {}

  int size() const { return size_; }

  void Add(const T& element) {
    CHECK_LT(size_, std::ssize(elements_)) << "a step is larger than the plan allows";
    elements_[size_++] = element;
  }

  absl::Status Upload(std::byte* device, cudaStream_t stream) const {
    if (size_ == 0) return absl::OkStatus();
    return ToStatus(cudaMemcpyAsync(device + offset_, elements_.data(), size_ * sizeof(T),
                                    cudaMemcpyHostToDevice, stream),
                    "copy a step");
  }

 private:
  int64_t offset_;
  std::span<T> elements_;
  int size_ = 0;
};

}  // namespace

// A row has at most one readout, and they come in the order of rows.
bool IsDecodeStep(const StepPlan& plan) {
  return plan.chunks.size() == plan.tokens.size() && plan.readouts.size() == plan.tokens.size();
}

absl::StatusOr<StepShape> UploadStep(const StepPlan& plan, int num_rows,
                                     const CudaWorkspace& workspace, std::byte* mirror,
                                     std::byte* device, cudaStream_t stream) {
  Array<RowInput> rows(mirror, workspace.rows, workspace.pages);
  Array<PageEntry> pages(mirror, workspace.pages, workspace.tiles);
  Array<QueryTile> tiles(mirror, workspace.tiles, workspace.readouts);
  Array<Readout> readouts(mirror, workspace.readouts, workspace.biases);
  Array<LogitBias> biases(mirror, workspace.biases, workspace.results);

  for (const auto& [index, page] : plan.pages) pages.Add({index, page});
  for (const Readout& readout : plan.readouts) readouts.Add(readout);
  for (const LogitBias& bias : plan.biases) biases.Add(bias);
  for (const auto& [slot, positions] : plan.chunks) {
    if (positions.size() == 1) tiles.Add({rows.size(), 1});
    for (int position = positions.begin; position < positions.end; ++position) {
      rows.Add({slot, position, plan.tokens[rows.size()]});
    }
  }
  for (int row = rows.size(); row < num_rows; ++row) {
    rows.Add({});
    tiles.Add({row, 1});
    readouts.Add({.row = row});
  }

  const int num_decode_tiles = tiles.size();
  int first_row = 0;
  for (const Chunk& chunk : plan.chunks) {
    const int size = chunk.positions.size();
    for (int done = 0; size > 1 && done < size; done += kMaxTileRows) {
      tiles.Add({first_row + done, std::min(size - done, kMaxTileRows)});
    }
    first_row += size;
  }

  RETURN_IF_ERROR(rows.Upload(device, stream));
  RETURN_IF_ERROR(pages.Upload(device, stream));
  RETURN_IF_ERROR(tiles.Upload(device, stream));
  RETURN_IF_ERROR(readouts.Upload(device, stream));
  RETURN_IF_ERROR(biases.Upload(device, stream));
  return StepShape{.num_rows = rows.size(),
                   .num_pages = pages.size(),
                   .num_decode_tiles = num_decode_tiles,
                   .num_prefill_tiles = tiles.size() - num_decode_tiles,
                   .num_readouts = readouts.size(),
                   .is_decode = IsDecodeStep(plan)};
}

absl::Status RestoreTokens(const StepPlan& plan, const CudaWorkspace& workspace, std::byte* mirror,
                           TokenTable table, cudaStream_t stream) {
  CHECK_LE(std::ssize(plan.restored_tokens) * int64_t{sizeof(TokenId)},
           workspace.mirror_bytes - workspace.restored_tokens)
      << "a step restores more tokens than the plan allows";
  auto* tokens = At<TokenId>(mirror, workspace.restored_tokens);
  std::ranges::copy(plan.restored_tokens, tokens);
  for (const auto& [slot, positions] : plan.restored) {
    RETURN_IF_ERROR(ToStatus(
        cudaMemcpyAsync(table.At(slot, positions.begin), tokens, positions.size() * sizeof(TokenId),
                        cudaMemcpyHostToDevice, stream),
        "copy a step"));
    tokens += positions.size();
  }
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
