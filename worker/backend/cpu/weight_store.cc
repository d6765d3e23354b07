#include "worker/backend/cpu/weight_store.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include <glog/logging.h>

#include "kernels/cpu/panels.h"
#include "kernels/cpu/quantized_matrix.h"
#include "worker/base/status.h"
#include "worker/plan/cpu_workspace.h"

namespace lockstep {
namespace {

template <typename T>
const T* LoadPadded(std::span<const T> values, Arena& memory) {
  const std::span<T> vector = memory.Take<T>(Padded(static_cast<int>(values.size())));
  std::ranges::copy(values, vector.begin());
  return vector.data();
}

}  // namespace

PackedMatrix WeightStore::AllocateMatrix(int num_rows, int num_columns,
                                         const Quantization& quantization) {
  return {memory_.Take<std::byte>(MatrixBytes(dtype_, quantization, num_rows, num_columns)).data(),
          dtype_, Padded(num_rows), Padded(num_columns), quantization};
}

// A few panels at a time, so that rows are packed while they are still in the cache.
absl::Status WeightStore::LoadRows(const MatrixSource& source, const PackedMatrix& matrix,
                                   int first_row) {
  constexpr int kStagingBytes = 128 << 10;
  const int row_bytes = source.num_columns * ElementBytes(source.dtype);
  const int batch_rows =
      RoundUp(std::max(CeilDiv(kStagingBytes, row_bytes), source.rows_per_read), kPanelRows);
  struct Loader {
    std::vector<std::byte> staging;
    absl::Status status;
  };
  std::vector<Loader> loaders(pool_.num_threads());
  pool_.Run(CeilDiv(source.num_rows, batch_rows), [&](int batch, int thread) {
    auto& [staging, status] = loaders[thread];
    const Range rows = {batch * batch_rows, std::min((batch + 1) * batch_rows, source.num_rows)};
    staging.resize(int64_t{rows.size()} * row_bytes);
    status.Update(source.read(rows, staging.data()));
    PackRows(staging.data(), source.dtype, rows.size(), source.num_columns, matrix,
             first_row + rows.begin);
  });
  for (const Loader& loader : loaders) RETURN_IF_ERROR(loader.status);
  return absl::OkStatus();
}

absl::Status WeightStore::LoadQuantizedRows(const QuantizedSource& source,
                                            const PackedMatrix& matrix, int first_row) {
  const QuantizedStaging staging(source.num_rows, matrix.columns, pool_.num_threads());
  std::vector<absl::Status> statuses(staging.num_loaders);
  std::atomic<int> next_row = 0;
  pool_.Run(staging.num_loaders, [&](int loader, int /*thread*/) {
    QuantizedRows batch;
    for (int row; (row = next_row.fetch_add(staging.batch_rows)) < source.num_rows;) {
      statuses[loader] =
          source.read({row, std::min(row + staging.batch_rows, source.num_rows)}, batch);
      if (!statuses[loader].ok()) return;
      PackQuantizedRows(batch, matrix, first_row + row);
    }
  });
  for (const absl::Status& status : statuses) RETURN_IF_ERROR(status);
  return absl::OkStatus();
}

const float* WeightStore::LoadVector(std::span<const float> values) {
  return LoadPadded(values, memory_);
}

const int32_t* WeightStore::LoadIndices(std::span<const int32_t> indices) {
  return LoadPadded(indices, memory_);
}

void WeightStore::FinishLoading() const {
  CHECK_EQ(memory_.bytes_left(), 0) << "the plan counts weights that were not loaded";
}

}  // namespace lockstep
