#include <algorithm>

#include "kernels/cuda/common.h"
#include "kernels/cuda/step.h"

namespace lockstep::cuda {
namespace {

constexpr int kThreads = 128;

LOCKSTEP_DEVICE int ItemIndex() { return static_cast<int>(blockIdx.x) * kThreads + ThreadIndex(); }

__global__ void BeginStepKernel(const BeginStepParams p) {
  const int i = ItemIndex();
  if (i < p.num_pages) p.page_table[p.pages[i].index] = static_cast<int32_t>(p.pages[i].page);
  if (i >= p.num_rows) return;
  const RowInput row = p.rows[i];
  if (row.slot >= 0 && row.token != kSampled) *p.history.At(row.slot, row.position) = row.token;
}

__global__ void StoreSamplesKernel(const StoreSamplesParams p) {
  const int i = ItemIndex();
  if (i >= p.num_readouts || p.readouts[i].target != kSampled) return;
  const RowInput row = p.rows[p.readouts[i].row];
  if (row.slot >= 0) *p.history.At(row.slot, row.position + 1) = p.results[i].chosen.token;
}

}  // namespace

void BeginStep(const BeginStepParams& params, Stream stream) {
  Launch(BeginStepKernel, CeilDiv(std::max({params.num_rows, params.num_pages, 1}), kThreads),
         kThreads, 0, stream, params);
}

void StoreSamples(const StoreSamplesParams& params, Stream stream) {
  Launch(StoreSamplesKernel, CeilDiv(params.num_readouts, kThreads), kThreads, 0, stream, params);
}

}  // namespace lockstep::cuda
