// `fp8` and `fbgemm_fp8`: a weight [N, K] in E4M3, with a scale for the tensor, each row or each
// block. The scale multiplies, even when it is called weight_scale_inv.
#include "worker/base/status.h"
#include "worker/checkpoint/quantized/method.h"

namespace lockstep {
namespace {

class Fp8 final : public Method {
 public:
  explicit Fp8(const ConfigReader& config)
      : ignored_(config, "ignored_layers"), skipped_(config, "modules_to_not_convert") {
    ReadChoice(config, "fmt", {"e4m3"});
    ReadChoice(config, "scale_fmt", {"float", "ue8m0"});
    if (config.Has("weight_block_size")) ReadBlockShape(config, "weight_block_size", scheme_);
  }

  Scheme SchemeOf(const Module& module) const override {
    Scheme scheme = scheme_;
    scheme.applies = module.is_linear && module.role != Role::kHead && !ignored_.Contains(module) &&
                     !skipped_.Contains(module);
    return scheme;
  }

  absl::Status Open(const Scheme& scheme, QuantizedMatrix& matrix) const override {
    const StoredModule& module = matrix.module;
    ASSIGN_OR_RETURN(const auto codes,
                     module.Get("weight", {"F8_E4M3"}, {module.rows(), module.columns()}));
    matrix.codes = ByteGrid(codes);
    // Where there is neither, the one that is usual for the scheme is reported missing.
    const bool is_inv = module.Find("weight_scale_inv") ||
                        (!module.Find("weight_scale") && scheme.quantization.group_size != 0);
    return matrix.AddBlockScales(is_inv ? "weight_scale_inv" : "weight_scale", scheme.block_rows)
        .status();
  }

 private:
  SkipList ignored_;
  SkipList skipped_;
  Scheme scheme_ = {.quantization = {Codes::kFp8}};
};

}  // namespace

std::unique_ptr<Method> ReadFp8(const ConfigReader& config, DType /*model_dtype*/) {
  return std::make_unique<Fp8>(config);
}

}  // namespace lockstep
