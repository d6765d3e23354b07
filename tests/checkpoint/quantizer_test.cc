#include "worker/checkpoint/quantizer.h"

#include <cmath>
#include <cstring>
#include <random>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "worker/checkpoint/safetensors.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using enum Codes;

std::unique_ptr<Checkpoint> Quantized(const fs::path& folder, const Quantization& format) {
  ModelConfig config = ReadModelConfig(folder).value();
  std::unique_ptr<Checkpoint> stored = OpenCheckpoint(folder, config).value();
  for (const TensorId tensor : ListTensors(config)) {
    if (ShapeOf(config, tensor).rows > 1) config.set_format(tensor.role, tensor.layer, {format});
  }
  return QuantizeOnLoad(std::move(stored), config);
}

template <typename T>
std::vector<T> Copy(std::span<T> values) {
  return {values.begin(), values.end()};
}

TEST(Quantizer, GivesTheCodesAndScalesOfBitsAndBytes) {
  for (const auto& [name, codes] : {std::pair("bnb_nf4", kNf4), {"bnb_fp4", kFp4}}) {
    const fs::path packed = Fixture("quantized") / name;
    const ModelConfig config = ReadModelConfig(packed).value();
    ASSERT_OK_AND_ASSIGN(const auto theirs, OpenCheckpoint(packed, config));
    const auto ours =
        Quantized(Fixture("quantized_sources/bnb"), {codes, false, DType::kFloat32, 64});
    int num_rows = 0;
    for (const TensorId tensor : ListTensors(config)) {
      if (!theirs->format(tensor).quantization) continue;
      const auto [rows, columns] = ShapeOf(config, tensor);
      QuantizedRows expected;
      QuantizedRows found;
      ASSERT_OK(theirs->ReadQuantized(tensor, {0, rows}, {0, columns}, expected));
      ASSERT_OK(ours->ReadQuantized(tensor, {0, rows}, {0, columns}, found));
      for (int row = 0; row < rows; ++row, ++num_rows) {
        ASSERT_EQ(Copy(found.codes(row)), Copy(expected.codes(row))) << name << ", row " << row;
        ASSERT_EQ(Copy(found.scales(row)), Copy(expected.scales(row))) << name << ", row " << row;
      }
    }
    EXPECT_EQ(num_rows, 960);  // Of all seven matrices.
  }
}

// E4M3 as the OCP's specification of 8-bit floats defines it.
TEST(Fp8, RoundsToTheNearestCodeWithTiesToEven) {
  const auto value = [](int code) {
    return code < 8 ? std::ldexp(code / 8.0F, -6) : std::ldexp(1 + code % 8 / 8.0F, code / 8 - 7);
  };
  for (int code = 0; code < 0x7e; ++code) {
    EXPECT_EQ(Fp8ToFloat(code), value(code));
    EXPECT_EQ(Fp8ToFloat(code | 0x80), -value(code));
    const float tie = (value(code) + value(code + 1)) / 2;
    EXPECT_EQ(FloatToFp8(std::nextafter(tie, 0.0F)), code);
    EXPECT_EQ(FloatToFp8(tie), code + code % 2);
    EXPECT_EQ(FloatToFp8(-std::nextafter(tie, 500.0F)), (code + 1) | 0x80);
  }
  EXPECT_EQ(Fp8ToFloat(FloatToFp8(1e9)), 448);
}

TEST(Quantizer, PutsEachWeightWithinHalfAStepOfAnInteger) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 600; ++trial) {
    const Quantization format = {trial % 2 == 0 ? kInt4 : kInt8, trial % 4 < 2,
                                 static_cast<DType>(trial % 3)};
    // From all zeros and far below fp16's range, to all of one sign.
    const float spread = trial < 12 ? 0 : std::pow(10.0F, -static_cast<float>(random() % 9));
    std::normal_distribution<float> normal(static_cast<float>(random() % 9) - 4);
    std::vector<float> weights(1 + random() % 70);
    for (float& weight : weights) weight = spread * normal(random);

    std::vector<uint8_t> codes(weights.size());
    const auto [scale, zero] = QuantizeGroup(format, weights, codes.data());
    for (size_t i = 0; i < weights.size(); ++i) {
      ASSERT_LT(std::max(codes[i], zero), 1 << format.bits());
      ASSERT_LE(std::abs((codes[i] - zero) * scale - weights[i]), 0.5001 * scale) << trial;
    }
    // The step is no longer than it must be, but for the rounding of the scale.
    const auto [least, greatest] = std::ranges::minmax(weights);
    EXPECT_LE(scale, 1.01 * std::max(greatest, -least) / (format.default_zero() - 1) + 0x1p-24);
  }
}

TEST(Quantizer, GivesASliceTheValuesOfTheWhole) {
  constexpr TensorId kDown = {Role::kDown};  // 42 rows of 75.
  for (const Quantization format : {Quantization{kInt8},
                                    {kFp8},
                                    {kInt4, true, DType::kBFloat16, 32},
                                    {kNf4, false, DType::kFloat32, 64}}) {
    const auto checkpoint = Quantized(Fixture("models/llama_bias"), format);
    QuantizedRows whole;
    QuantizedRows slice;
    ASSERT_OK(checkpoint->ReadQuantized(kDown, {0, 42}, {0, 75}, whole));
    ASSERT_OK(checkpoint->ReadQuantized(kDown, {5, 40}, {37, 70}, slice));
    for (int row = 5; row < 40; ++row) {
      for (int column = 37; column < 70; ++column) {
        const int group = format.GroupOf(column);
        ASSERT_EQ(slice.Weight(format.codes, row - 5, column - 37, group - format.GroupOf(37)),
                  whole.Weight(format.codes, row, column, group));
      }
    }
  }
}

TEST(Quantizer, RefusesAWeightThatIsNotFinite) {
  const TempFolder copy;
  fs::copy(Fixture("models/llama2"), copy.path());
  const fs::path path = copy.path() / "model.safetensors";
  const auto file = SafetensorsFile::Open(path);
  std::string bytes = *ReadTextFile(path);
  std::memset(&bytes[file->Find("model.layers.1.mlp.up_proj.weight")->file_offset], 0xff, 4);
  copy.Write(path, bytes);
  QuantizedRows rows;
  EXPECT_THAT(Quantized(copy.path(), {kInt8})->ReadQuantized({Role::kUp, 1}, {0, 1}, {8, 16}, rows),
              FailsWith(absl::StatusCode::kInvalidArgument, "up_proj in layer 1"));
}

}  // namespace
}  // namespace lockstep
