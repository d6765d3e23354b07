#include "worker/model/decoder.h"

#include <utility>

namespace lockstep {
namespace {

// The reference rounds the factor to the model's type, and Gemma 3 was trained with it so.
float EmbeddingScale(const JobPlan& job) {
  const float scale = job.config.embedding_scale;
  const bool in_bf16 = job.weight_dtype == DType::kBFloat16 && job.precision != Precision::kFloat32;
  return in_bf16 ? BFloat16ToFloat(FloatToBFloat16(scale)) : scale;
}

}  // namespace

Decoder::Decoder(const JobPlan& job, Weights weights, Backend& backend)
    : weights_(std::move(weights)), embedding_scale_(EmbeddingScale(job)), backend_(backend) {}

absl::Status Decoder::WarmUp() {
  return backend_.WarmUp([this](Operations& ops) { Run(ops); });
}

absl::Status Decoder::Launch(const StepPlan& plan) {
  return backend_.Launch(plan, [this](Operations& ops) { Run(ops); });
}

void Decoder::Run(Operations& ops) const {
  using enum Buffer;
  const std::vector<LayerWeights>& layers = weights_.layers;
  const int num_layers = static_cast<int>(layers.size());

  ops.Embed(weights_.embedding, embedding_scale_, layers[0].attention_norm);
  for (int i = 0; i < num_layers; ++i) {
    const LayerWeights& layer = layers[i];
    const Norm next = i + 1 < num_layers ? layers[i + 1].attention_norm : weights_.final_norm;

    for (const Linear& part : layer.qkv) ops.MatMul(kNormed, part, kQkv);
    ops.Attend(kQkv, {i, layer.query_norm, layer.key_norm}, kAttended);
    ops.MatMulReduce(kAttended, layer.attention_output,
                     {.post = layer.post_attention_norm, .next = layer.ffn_norm});

    ops.GatedMatMul(kNormed, layer.gate, layer.up, kFfn);
    ops.MatMulReduce(kFfn, layer.down, {.post = layer.post_ffn_norm, .next = next});
  }
  ops.ReadOut(kNormed, weights_.head);
}

}  // namespace lockstep
