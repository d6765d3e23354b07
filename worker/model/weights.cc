#include "worker/model/weights.h"

#include <algorithm>
#include <initializer_list>

#include "worker/base/status.h"

namespace lockstep {
namespace {

// Keeps the first failure and reads nothing after it, so that its caller can list tensors plainly.
class Loader {
 public:
  Loader(const ModelConfig& config, const Shard& shard, const Checkpoint& checkpoint,
         Backend& backend)
      : config_(config), shard_(shard), checkpoint_(checkpoint), backend_(backend) {}

  const absl::Status& status() const { return status_; }

  Norm LoadNorm(Role role, int layer = 0) {
    const TensorSpec* spec = config_.Find(role);
    if (spec == nullptr) return {};
    std::vector<float> values = ReadVector({role, layer}, Slice(spec->columns));
    for (float& value : values) value += config_.norm_weight_offset;
    return {backend_.LoadVector(values)};
  }

  // Stacks matrices that take the same input, so that one matmul serves them. Each is padded.
  Linear LoadLinear(std::initializer_list<Role> roles, int layer = 0) {
    int num_rows = 0;
    for (const Role role : roles) num_rows += Padded(Slice(config_.Find(role)->rows).size());
    const Range columns = Slice(config_.Find(*roles.begin())->columns);
    const PackedMatrix matrix = backend_.AllocateMatrix(num_rows, columns.size());

    std::vector<float> bias;
    int first_row = 0;
    for (const Role role : roles) {
      const TensorSpec& spec = *config_.Find(role);
      const Range rows = Slice(spec.rows);
      LoadSlice({role, layer}, rows, columns, matrix, first_row);
      if (shard_.HoldsBias(spec)) {
        bias.resize(num_rows);
        std::ranges::copy(ReadVector({role, layer, /*bias=*/true}, rows), &bias[first_row]);
      }
      first_row += Padded(rows.size());
    }
    return {matrix, bias.empty() ? nullptr : backend_.LoadVector(bias)};
  }

 private:
  Range Slice(Axis axis) const { return shard_.Slice(config_, axis); }

  void LoadSlice(TensorId tensor, Range rows, Range columns, const PackedMatrix& matrix,
                 int first_row) {
    if (!status_.ok()) return;
    const auto read = [&](Range part, std::byte* out) {
      return checkpoint_.Read(tensor, {rows.begin + part.begin, rows.begin + part.end}, columns,
                              out);
    };
    status_ = backend_.LoadRows({checkpoint_.dtype(tensor), rows.size(), columns.size(), read},
                                matrix, first_row);
  }

  std::vector<float> ReadVector(TensorId tensor, Range range) {
    const DType dtype = checkpoint_.dtype(tensor);
    std::vector<std::byte> stored(int64_t{range.size()} * ElementBytes(dtype));
    if (status_.ok()) status_ = checkpoint_.Read(tensor, {0, 1}, range, stored.data());
    std::vector<float> values(range.size());
    for (int i = 0; i < range.size(); ++i) values[i] = ElementToFloat(stored.data(), dtype, i);
    return values;
  }

  const ModelConfig& config_;
  const Shard& shard_;
  const Checkpoint& checkpoint_;
  Backend& backend_;
  absl::Status status_;
};

}  // namespace

absl::StatusOr<Weights> LoadWeights(const ModelConfig& config, const Shard& shard,
                                    const Checkpoint& checkpoint, Backend& backend) {
  using enum Role;
  Loader loader(config, shard, checkpoint, backend);
  Weights weights;
  weights.embedding = loader.LoadLinear({kEmbedding}).weight;
  for (int layer = 0; layer < config.num_layers(); ++layer) {
    weights.layers.push_back({.attention_norm = loader.LoadNorm(kAttentionNorm, layer),
                              .qkv = loader.LoadLinear({kQuery, kKey, kValue}, layer),
                              .query_norm = loader.LoadNorm(kQueryNorm, layer),
                              .key_norm = loader.LoadNorm(kKeyNorm, layer),
                              .attention_output = loader.LoadLinear({kAttentionOutput}, layer),
                              .post_attention_norm = loader.LoadNorm(kPostAttentionNorm, layer),
                              .ffn_norm = loader.LoadNorm(kFfnNorm, layer),
                              .gate = loader.LoadLinear({kGate}, layer),
                              .up = loader.LoadLinear({kUp}, layer),
                              .down = loader.LoadLinear({kDown}, layer),
                              .post_ffn_norm = loader.LoadNorm(kPostFfnNorm, layer)});
  }
  weights.final_norm = loader.LoadNorm(kFinalNorm);
  weights.head = config.Find(kHead) ? loader.LoadLinear({kHead}).weight : weights.embedding;
  RETURN_IF_ERROR(loader.status());
  return weights;
}

DType StoredDType(const ModelConfig& config, const Checkpoint& checkpoint) {
  const DType first = checkpoint.dtype({Role::kEmbedding});
  for (const TensorSpec& tensor : config.tensors) {
    if (tensor.rows == Axis::kOne) continue;
    for (int layer = 0; layer < (tensor.in_each_layer() ? config.num_layers() : 1); ++layer) {
      if (checkpoint.dtype({tensor.role, layer}) != first) return DType::kFloat32;
    }
  }
  return first;
}

}  // namespace lockstep
