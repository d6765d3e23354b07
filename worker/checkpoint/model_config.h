// What the decoder needs to know about a model, with every family's spelling resolved.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/activation.h"
#include "kernels/quantization.h"
#include "kernels/types.h"

namespace lockstep {

// What a tensor's dimension counts. It gives both the extent and the way ranks cut it.
enum class Axis : uint8_t {
  kOne,  // The single row of a vector.
  kHidden,
  kHeadDim,
  kQueries,  // num_heads * head_dim
  kKeys,     // num_kv_heads * head_dim
  kFfn,
  kVocab,
  kEmbedded,   // A token's embedding: kHidden, unless it is projected to that.
  kPositions,  // The rows of a table of learned positions.
};

// What the decoder does with a tensor, whatever its family calls it.
enum class Role : uint8_t {
  // Once in a model.
  kEmbedding,
  kProjectIn,  // From kEmbedded to kHidden.
  kPositionEmbedding,
  kFinalNorm,
  kProjectOut,  // Back again.
  kHead,
  // Once in a layer.
  kAttentionNorm,
  kQuery,
  kKey,
  kValue,
  kQueryNorm,
  kKeyNorm,
  kAttentionOutput,
  kPostAttentionNorm,  // On the attention's output, before it joins the residual.
  kFfnNorm,
  kGate,
  kUp,
  kDown,
  kPostFfnNorm,
};

inline constexpr int kNumRoles = static_cast<int>(Role::kPostFfnNorm) + 1;

// A weight of shape [rows, columns], and perhaps a bias for each of its outputs. A norm's is
// [kOne, columns]; with a bias it is a LayerNorm, and without one an RMS norm.
struct TensorSpec {
  Role role;
  // Without the model's and the layer's prefix, or ".weight". Matrices that share one are stored as
  // one, with their rows in the order of the family's table.
  std::string name;
  Axis rows;
  Axis columns;
  bool has_bias = false;
  bool transposed = false;  // In the files, while it is in floats.

  bool in_each_layer() const { return role >= Role::kAttentionNorm; }
  bool is_table() const { return role == Role::kEmbedding || role == Role::kPositionEmbedding; }
  Axis outputs() const { return rows == Axis::kOne ? columns : rows; }

  // The fewest that are worth reading. Those of a transposed matrix take a read for each column.
  int rows_per_read() const { return transposed ? 128 : 16; }
};

// How one matrix is quantized, if it is.
struct TensorFormat {
  Quantization quantization;
  // Set if its groups are not runs of consecutive columns (GPTQ's act-order), so that the columns
  // are read in another order. It names the first matrix of the layer that has this same order.
  std::optional<Role> column_order;

  bool operator==(const TensorFormat&) const = default;
};

enum class LayerKind : uint8_t { kFull, kSliding };

// Rotary embedding with the scaling applied. Element i pairs with i + head_dim / 2. Where positions
// are learned, every frequency is 0, and nothing turns.
struct Rope {
  std::vector<float> frequencies;  // [head_dim / 2], in radians per position.
  float scale = 1;                 // Multiplies both cosine and sine.
};

struct ModelConfig {
  std::string family;              // config.json's model_type.
  DType dtype = DType::kBFloat16;  // As config.json declares it; the files have the last word.

  int vocab_size = 0;
  int hidden_size = 0;
  int embedding_size = 0;
  int ffn_size = 0;
  int num_heads = 0;
  int num_kv_heads = 0;  // Divides num_heads.
  int head_dim = 0;      // Even.
  int max_positions = 0;
  int position_offset = 0;  // The row of kPositionEmbedding for position 0.

  std::vector<LayerKind> layers;
  int window = 0;            // Keys that a sliding layer's query sees, its own too; else 0.
  std::array<Rope, 2> rope;  // By LayerKind.

  Activation activation = Activation::kSilu;
  float score_scale = 0;
  bool scores_shrink_by_layer = false;
  bool norms_follow_blocks = false;  // x = norm(x + block(x)), and not x += block(norm(x)).
  float norm_epsilon = 0;
  float norm_weight_offset = 0;  // A norm multiplies by (offset + weight).
  float embedding_scale = 1;     // Before any rounding to the activations' type.
  float logit_cap = 0;           // Logits become cap * tanh(logit / cap); 0 leaves them alone.

  // The tensors that this model has. With tied embeddings there is no kHead.
  std::vector<TensorSpec> tensors;

  // The quant_method of a quantized checkpoint, or empty.
  std::string quant_method;
  // By layer, then role; those outside the layers are at layer 0. Empty if all are floats. As with
  // `dtype`, config.json predicts them and the files have the last word.
  std::vector<std::array<TensorFormat, kNumRoles>> formats;

  TensorFormat format(Role role, int layer) const;
  void set_format(Role role, int layer, const TensorFormat& format);

  int num_layers() const { return static_cast<int>(layers.size()); }
  float ScoreScale(int layer) const;
  int Extent(Axis axis) const;
  const TensorSpec* Find(Role role) const;  // Null if the model has none.
};

// Reads `folder`/config.json and any older quantization config beside it, but no weights.
absl::StatusOr<ModelConfig> ReadModelConfig(const std::filesystem::path& folder);

}  // namespace lockstep
