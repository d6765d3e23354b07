// Kernels for quantized weights, which lie as quantized_layout.h says.
#pragma once

#include "kernels/cuda/matmul.h"
#include "kernels/cuda/quantized_layout.h"
#include "kernels/cuda/rows.h"

namespace lockstep::cuda {

// Every 32 tokens take a pass over the weights. Two passes move fewer bytes than it takes to write
// the weights out as floats and read them back.
inline constexpr int kMaxQuantizedTokens = 64;

// `data` is the product's weight or its gate.
inline QuantizedMatrix ViewOf(const void* data, const MatMulParams& product) {
  return QuantizedMatrix::Of({static_cast<std::byte*>(const_cast<void*>(data)), product.dtype,
                              product.num_outputs, product.depth, product.quantization});
}

// With no gate, `gate` is the weight again.
struct QuantizedProduct {
  static QuantizedProduct Of(const MatMulParams& p) {
    return {p, ViewOf(p.weight, p), ViewOf(p.gate ? p.gate : p.weight, p)};
  }

  MatMulParams product;
  QuantizedMatrix weight;
  QuantizedMatrix gate;
};

// At most kMaxQuantizedTokens. The plain variant rounds no weight. The fast one, which only bf16
// has, rounds NF4's and FP4's tables to bf16; both apply scales in fp32. It has one tile.
void QuantizedMatMul(Variant variant, const MatMulParams& params, const SkinnyOptions& options,
                     Stream stream);

// InvariantMatMul for quantized weights. It rounds what QuantizedMatMul does, at every size.
void InvariantQuantizedMatMul(Variant variant, const MatMulParams& params, Stream stream);

// out[i] = the weights of row rows.begin + i, rounded to `dtype`.
struct DequantizeParams {
  DType dtype;
  QuantizedMatrix matrix;
  Range rows;  // Whole strips.
  Matrix out;
};
void Dequantize(const DequantizeParams& params, Stream stream);

// As Embed, but from `table`, whose first `size` columns are not padding.
struct QuantizedEmbedParams {
  EmbedParams embed;
  QuantizedMatrix table;
  int size;
};
void EmbedQuantized(const QuantizedEmbedParams& params, Stream stream);

}  // namespace lockstep::cuda
