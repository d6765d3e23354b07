#include "worker/backend/cuda/weight_store.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <glog/logging.h>

#include "worker/base/status.h"

namespace lockstep::cuda {
namespace {

constexpr int64_t kMaxStagingBytes = 32 << 20;
constexpr int kReadBytes = 1 << 20;
constexpr int kMaxReaders = 8;

void Convert(const std::byte* source, DType from, int64_t count, DType to, std::byte* out) {
  for (int64_t i = 0; i < count; ++i) StoreElement(ElementToFloat(source, from, i), out, to, i);
}

}  // namespace

absl::StatusOr<WeightStore> WeightStore::Create(const JobPlan& job, int rank, cudaStream_t stream) {
  const int64_t bytes = job.ranks[rank].ledger.weights_bytes;
  WeightStore store;
  store.stream_ = stream;
  store.dtype_ = job.weight_dtype;
  store.free_end_ = store.num_bytes_ = bytes;
  ASSIGN_OR_RETURN(store.memory_, AllocateOnDevice(bytes, "weights"));
  RETURN_IF_ERROR(ToStatus(cudaMemsetAsync(store.memory_.get(), 0, bytes, stream), "clear memory"));

  store.staging_bytes_ = std::min(bytes, kMaxStagingBytes);
  for (Staging& staging : store.staging_) {
    ASSIGN_OR_RETURN(staging, Staging::Create(store.staging_bytes_));
  }
  store.readers_ = std::make_unique<ThreadPool>(std::min(job.ranks[rank].num_threads, kMaxReaders));
  return store;
}

PackedMatrix WeightStore::AllocateMatrix(int num_rows, int num_columns,
                                         const Quantization& quantization) {
  std::byte* data = memory_.get() + free_begin_;
  free_begin_ += MatrixBytes(dtype_, quantization, num_rows, num_columns);
  CHECK_LE(free_begin_, free_end_) << "a matrix is missing from the plan";
  return {data, dtype_, Padded(num_rows), Padded(num_columns), quantization};
}

absl::Status WeightStore::WithStaging(absl::FunctionRef<absl::Status(std::byte*)> stage) {
  const auto& [pinned, copied] = staging_[0];
  RETURN_IF_ERROR(ToStatus(cudaEventSynchronize(copied.get()), "copy weights"));
  RETURN_IF_ERROR(stage(pinned.get()));
  RETURN_IF_ERROR(ToStatus(cudaEventRecord(copied.get(), stream_), "copy weights"));
  std::swap(staging_[0], staging_[1]);
  return absl::OkStatus();
}

absl::Status WeightStore::LoadRows(const MatrixSource& source, const PackedMatrix& matrix,
                                   int first_row) {
  const int64_t row_bytes = int64_t{source.num_columns} * ElementBytes(dtype_);
  const int64_t pitch = int64_t{matrix.columns} * ElementBytes(dtype_);
  const int batch_rows = static_cast<int>(staging_bytes_ / row_bytes);
  for (int first = 0; first < source.num_rows; first += batch_rows) {
    const Range rows = {first, std::min(first + batch_rows, source.num_rows)};
    RETURN_IF_ERROR(WithStaging([&](std::byte* pinned) {
      RETURN_IF_ERROR(ReadRows(source, rows, pinned));
      return ToStatus(
          cudaMemcpy2DAsync(matrix.data + (first_row + first) * pitch, pitch, pinned, row_bytes,
                            row_bytes, rows.size(), cudaMemcpyHostToDevice, stream_),
          "copy weights");
    }));
  }
  return absl::OkStatus();
}

absl::Status WeightStore::ReadRows(const MatrixSource& source, Range rows, std::byte* out) {
  const int64_t row_bytes = int64_t{source.num_columns} * ElementBytes(dtype_);
  const int num_parts =
      CeilDiv(rows.size(), static_cast<int>(CeilDiv<int64_t>(kReadBytes, row_bytes)));
  std::vector<absl::Status> outcomes(num_parts);
  readers_->Run(num_parts, [&](int index, int /*thread*/) {
    const Range part = EvenPart(rows.size(), num_parts, index);
    const Range part_rows = {rows.begin + part.begin, rows.begin + part.end};
    std::byte* part_out = out + part.begin * row_bytes;
    if (source.dtype == dtype_) {
      outcomes[index] = source.read(part_rows, part_out);
      return;
    }
    const int64_t count = int64_t{part.size()} * source.num_columns;
    std::vector<std::byte> stored(count * ElementBytes(source.dtype));
    outcomes[index] = source.read(part_rows, stored.data());
    Convert(stored.data(), source.dtype, count, dtype_, part_out);
  });
  for (const absl::Status& outcome : outcomes) RETURN_IF_ERROR(outcome);
  return absl::OkStatus();
}

// A batch of strips is packed as a small matrix, whose three parts then go to their places.
absl::Status WeightStore::LoadQuantizedRows(const QuantizedSource& source,
                                            const PackedMatrix& matrix, int first_row) {
  CHECK_EQ(first_row % kStripRows, 0);
  const QuantizedSizes strip(matrix.quantization, kStripRows, matrix.columns);
  const int64_t strip_bytes = strip.codes_bytes + strip.scales_bytes + strip.zeros_bytes;
  const int batch_rows = static_cast<int>(staging_bytes_ / strip_bytes) * kStripRows;
  const QuantizedMatrix target = QuantizedMatrix::Of(matrix);
  for (int first = 0; first < source.num_rows; first += batch_rows) {
    const Range rows = {first, std::min(first + batch_rows, source.num_rows)};
    const int first_strip = (first_row + first) / kStripRows;
    const int num_strips = CeilDiv(rows.size(), kStripRows);
    const auto copy = [&](std::byte* to, const std::byte* from, int64_t bytes_per_strip) {
      if (bytes_per_strip == 0) return absl::OkStatus();
      return ToStatus(
          cudaMemcpyAsync(to + first_strip * bytes_per_strip, from, num_strips * bytes_per_strip,
                          cudaMemcpyHostToDevice, stream_),
          "copy weights");
    };
    RETURN_IF_ERROR(WithStaging([&](std::byte* pinned) {
      std::fill_n(pinned, num_strips * strip_bytes, std::byte{});
      const QuantizedMatrix batch = QuantizedMatrix::Of(
          {pinned, dtype_, num_strips * kStripRows, matrix.columns, matrix.quantization});
      RETURN_IF_ERROR(ReadStrips(source, rows, batch));
      RETURN_IF_ERROR(copy(target.codes, batch.codes, strip.codes_bytes));
      RETURN_IF_ERROR(copy(target.scales, batch.scales, strip.scales_bytes));
      return copy(target.zeros, batch.zeros, strip.zeros_bytes);
    }));
  }
  return absl::OkStatus();
}

absl::Status WeightStore::ReadStrips(const QuantizedSource& source, Range rows,
                                     const QuantizedMatrix& out) {
  const int part_rows =
      Padded(CeilDiv(QuantizedSource::kBatchWeights, out.num_slices * kSliceColumns));
  const int num_parts = CeilDiv(rows.size(), part_rows);
  std::vector<QuantizedRows> unpacked(readers_->num_threads());
  std::vector<absl::Status> outcomes(num_parts);
  readers_->Run(num_parts, [&](int index, int thread) {
    const int first = rows.begin + index * part_rows;
    outcomes[index] = source.read({first, std::min(first + part_rows, rows.end)}, unpacked[thread]);
    if (outcomes[index].ok()) PackQuantizedRows(unpacked[thread], out, index * part_rows);
  });
  for (const absl::Status& outcome : outcomes) RETURN_IF_ERROR(outcome);
  return absl::OkStatus();
}

const float* WeightStore::LoadVector(std::span<const float> values) {
  return At<float>(LoadWords(values.data(), values.size()), 0);
}

const int32_t* WeightStore::LoadIndices(std::span<const int32_t> indices) {
  return At<int32_t>(LoadWords(indices.data(), indices.size()), 0);
}

std::byte* WeightStore::LoadWords(const void* words, size_t count) {
  free_end_ -= Padded(static_cast<int>(count)) * int64_t{sizeof(uint32_t)};
  CHECK_LE(free_begin_, free_end_) << "a vector is missing from the plan";
  std::byte* vector = memory_.get() + free_end_;
  // CUDA has taken its own copy of pageable memory by the time that this returns.
  vector_status_.Update(ToStatus(
      cudaMemcpyAsync(vector, words, count * sizeof(uint32_t), cudaMemcpyHostToDevice, stream_),
      "copy weights"));
  return vector;
}

absl::Status WeightStore::FinishLoading() {
  CHECK_EQ(free_begin_, free_end_) << "the plan counts weights that were not loaded";
  RETURN_IF_ERROR(vector_status_);
  RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream_), "copy weights"));
  staging_ = {};
  readers_.reset();
  return absl::OkStatus();
}

}  // namespace lockstep::cuda
