// AWQ's GEMM layout. Everything is stored by column, and a word holds eight rows:
//
//   qweight [K, N / 8]    qzeros [groups, N / 8]    scales [groups, N]
#include "worker/base/status.h"
#include "worker/checkpoint/quantized/method.h"

namespace lockstep {
namespace {

class Awq final : public Method {
 public:
  explicit Awq(const ConfigReader& config) : skipped_(config, "modules_to_not_convert") {
    for (const absl::string_view key : {"version", "format", "checkpoint_format"}) {
      ReadChoice(config, key, {"gemm"});
    }
    if (config.String("backend") == "llm-awq") ReadChoice(config, "backend", {"autoawq"});
    const bool old = config.Has("w_bit");
    quantization_ = {
        .codes = ReadBits(config, old ? "w_bit" : "bits", {4}),
        .has_zeros = config.Bool("zero_point").value_or(true),
        .scale_dtype = DType::kFloat16,
        .group_size = ReadGroupSize(config, old ? "q_group_size" : "group_size").value_or(128)};
  }

  Scheme SchemeOf(const Module& module) const override {
    return {module.in_a_layer && !skipped_.Contains(module), quantization_};
  }

  absl::Status Open(const Scheme& /*scheme*/, QuantizedMatrix& matrix) const override {
    constexpr Packing kPacking = {
        .bits = 4, .words = Direction::kDown, .fields = Direction::kDown, .evens_first = true};
    const StoredModule& module = matrix.module;
    const int num_words = CeilDiv(module.rows(), 8);
    const int num_groups = matrix.num_groups();
    ASSIGN_OR_RETURN(const auto codes,
                     module.Get("qweight", {"I32"}, {module.columns(), num_words}));
    ASSIGN_OR_RETURN(const auto zeros, module.Get("qzeros", {"I32"}, {num_groups, num_words}));
    matrix.codes = PackedGrid(codes, kPacking);
    RETURN_IF_ERROR(matrix.AddScales("scales", {num_groups, module.rows()}, Direction::kDown));
    return matrix.AddZeros(PackedGrid(zeros, kPacking));
  }

 private:
  SkipList skipped_;
  Quantization quantization_;
};

}  // namespace

std::unique_ptr<Method> ReadAwq(const ConfigReader& config, DType /*model_dtype*/) {
  return std::make_unique<Awq>(config);
}

}  // namespace lockstep
