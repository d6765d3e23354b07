// Random weights at the speed of a copy. Each kind of tensor has a small pool of values, and every
// run of 16 columns is copied from the place in the pool that its coordinates hash to.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <numbers>
#include <utility>

#include <glog/logging.h>

#include "worker/checkpoint/checkpoint.h"

namespace lockstep {
namespace {

constexpr int kRunLength = 16;
constexpr int kPoolSize = 4096;

// SplitMix64's output function.
uint64_t Mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Bell-shaped with variance 1, and within 3.5 of zero: the sum of four uniform numbers.
float Noise(int index) {
  const uint64_t bits = Mix(index + 1);
  float sum = 0;
  for (int shift = 0; shift < 64; shift += 16) sum += ((bits >> shift) & 0xffff) / 65535.0F;
  return (sum - 2) * std::numbers::sqrt3_v<float>;
}

// In the low bits. fp16 is rounded toward zero, and `value` must be in its range.
uint32_t Encode(float value, DType dtype) {
  if (dtype == DType::kFloat32) return std::bit_cast<uint32_t>(value);
  if (dtype == DType::kBFloat16) return FloatToBFloat16(value);
  const auto rebiased = std::bit_cast<uint32_t>(value * 0x1p-112F);
  return ((rebiased >> 16) & 0x8000) | ((rebiased >> 13) & 0x7fff);
}

// A ring of values, with its start repeated so that a run may begin anywhere. The second half
// mirrors the first: a mean that is slightly off would add up along a wide row.
std::vector<std::byte> MakePool(float mean, float deviation, DType dtype) {
  const size_t element_bytes = ElementBytes(dtype);
  std::vector<std::byte> pool((kPoolSize + kRunLength) * element_bytes);
  for (int i = 0; i < kPoolSize + kRunLength; ++i) {
    const float sign = i % kPoolSize < kPoolSize / 2 ? 1 : -1;
    const uint32_t bits = Encode(mean + sign * deviation * Noise(i % (kPoolSize / 2)), dtype);
    std::memcpy(&pool[i * element_bytes], &bits, element_bytes);
  }
  return pool;
}

template <size_t kElementBytes>
void FillRow(const std::byte* pool, uint64_t seed, Range columns, std::byte* out) {
  for (int column = columns.begin; column < columns.end;) {
    const int skipped = column % kRunLength;
    const int length = std::min(kRunLength - skipped, columns.end - column);
    const std::byte* run =
        pool + (Mix(seed + column / kRunLength) % kPoolSize + skipped) * kElementBytes;
    if (length == kRunLength) {
      std::memcpy(out, run, kRunLength * kElementBytes);  // A constant size is copied inline.
    } else {
      std::memcpy(out, run, length * kElementBytes);
    }
    column += length;
    out += length * kElementBytes;
  }
}

class RandomCheckpoint final : public Checkpoint {
 public:
  explicit RandomCheckpoint(ModelConfig config) : config_(std::move(config)) {
    for (const TensorSpec& spec : config_.tensors) {
      // Norms multiply by about 1, and a matrix keeps the variance of its input.
      pools_[{spec.role, false}] =
          spec.rows == Axis::kOne
              ? MakePool(1 - config_.norm_weight_offset, 0.02, config_.dtype)
              : MakePool(0, 1 / std::sqrt(config_.Extent(spec.columns)), config_.dtype);
      if (spec.has_bias) pools_[{spec.role, true}] = MakePool(0, 0.02, config_.dtype);
    }
  }

  TensorFormat format(TensorId /*tensor*/) const override { return {}; }
  DType dtype(TensorId /*tensor*/) const override { return config_.dtype; }

  absl::Status Read(TensorId tensor, Range rows, Range columns, std::byte* out) const override {
    CHECK(ShapeOf(config_, tensor).Contains(rows, columns)) << "a slice lies outside its tensor";
    const std::byte* pool = pools_.at({tensor.role, tensor.bias}).data();
    const uint64_t seed =
        Mix(tensor.layer << 9 | static_cast<int>(tensor.role) << 1 | (tensor.bias ? 1 : 0));
    const size_t element_bytes = ElementBytes(config_.dtype);
    const auto fill_row = element_bytes == 4 ? FillRow<4> : FillRow<2>;
    for (int row = rows.begin; row < rows.end; ++row, out += columns.size() * element_bytes) {
      fill_row(pool, Mix(seed + row), columns, out);
    }
    return absl::OkStatus();
  }

  absl::Status ReadQuantized(TensorId /*tensor*/, Range /*rows*/, Range /*columns*/,
                             QuantizedRows& /*out*/) const override {
    return OnlyFloats();
  }
  absl::StatusOr<std::vector<int32_t>> ReadColumnOrder(TensorId /*tensor*/) const override {
    return OnlyFloats();
  }

 private:
  static absl::Status OnlyFloats() {
    return absl::InternalError("random weights are floats until QuantizeOnLoad");
  }

  const ModelConfig config_;
  std::map<std::pair<Role, bool>, std::vector<std::byte>> pools_;  // By role, and whether a bias.
};

}  // namespace

std::unique_ptr<Checkpoint> DummyCheckpoint(const ModelConfig& config) {
  return std::make_unique<RandomCheckpoint>(config);
}

}  // namespace lockstep
