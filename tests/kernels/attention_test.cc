// The cache and attention over it, against the formulas in double precision.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/kv_store.h"
#include "tests/kernels/kernels_to_test.h"
#include "tests/kernels/support.h"

namespace lockstep {
namespace {

class Attention : public KernelTest {
 protected:
  // A query at a time, as in decoding; and a span at a time, as when threads share a sequence.
  void ExpectTheSameBitsInPieces(const AttentionTask& task, std::vector<float>& out) const {
    const AttentionKernel& kernel = kernels_.AttentionFor(task.format);
    const std::vector<float> whole = out;
    std::ranges::fill(out, NAN);
    AttentionTask single = task;
    for (single.num_queries = 1; single.queries < task.queries + task.num_queries;
         ++single.queries) {
      kernel.attend(single);
    }
    EXPECT_EQ(out, whole);

    std::ranges::fill(out, NAN);
    const Range spans = task.spans();
    std::vector<float> results(
        spans.size() * task.num_queries * SpanResultFloats(task.format.head_dim), NAN);
    for (int span = spans.end; span > spans.begin; --span) {
      kernel.attend_to_spans(task, {span - 1, span}, results.data());
    }
    kernel.merge_spans(task, results.data());
    EXPECT_EQ(out, whole);
  }
};

// What a quantized block holds for one token.
void ReadKv(const KvBlockFormat& format, std::byte* block, int token, float* key, float* value) {
  const auto read = [&](const std::byte* half, int row, int column, int num_columns) {
    const auto code =
        static_cast<uint8_t>(half[row / 16 * 16 * num_columns + column * 16 + row % 16]);
    return format.codes == Codes::kFp8 ? Fp8ToFloat(code)
                                       : static_cast<float>(static_cast<int8_t>(code));
  };
  const KvScales& scales = format.Scales(block);
  for (int i = 0; i < format.head_dim; ++i) {
    key[i] = read(block, token, i, Padded(format.head_dim)) * scales.keys[token];
    value[i] = read(format.Values(block), i, token, kBlockTokens) * scales.values[token];
  }
}

TEST_P(Attention, OverShuffledPages) {
  struct Case {
    DType dtype;
    int head_dim, first_position, window;
    float scale;
    Codes codes = Codes::kNone;
  };
  for (const auto& [dtype, head_dim, first_position, window, scale, codes] :
       {Case{DType::kBFloat16, 64, 0, 1000, 0.5F}, Case{DType::kFloat32, 24, 500, 1000, 1},
        Case{DType::kBFloat16, 128, 250, 5, 0.3F}, Case{DType::kBFloat16, 256, 510, 260, 0.2F},
        Case{DType::kBFloat16, 64, 0, 1000, 0.5F, Codes::kInt8},
        Case{DType::kBFloat16, 256, 510, 260, 0.2F, Codes::kInt8},
        Case{DType::kBFloat16, 24, 500, 1000, 1, Codes::kFp8},
        Case{DType::kBFloat16, 128, 250, 5, 0.3F, Codes::kFp8},
        Case{DType::kFloat32, 64, 300, 1000, 30}}) {  // The last is nearly one-hot.
    constexpr int kQueries = 41;
    const int num_keys = first_position + kQueries;
    std::vector<float> keys = Random(num_keys * head_dim);
    std::vector<float> values = Random(num_keys * head_dim);
    std::ranges::transform(keys, keys.begin(), RoundToBFloat16);
    std::ranges::transform(values, values.begin(), RoundToBFloat16);

    const KvBlockFormat format = {dtype, head_dim, codes};
    std::vector<int32_t> pages(CeilDiv(num_keys, kBlockTokens));
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, random_);
    std::vector<std::byte> cache(pages.size() * format.bytes());
    if (format.is_quantized()) std::ranges::fill(cache, std::byte{0xff});  // Scales of NaN.
    for (int key = 0; key < num_keys; ++key) {
      std::byte* block = &cache[pages[key / kBlockTokens] * format.bytes()];
      const int token = key % kBlockTokens;
      const int first = key * head_dim;
      StoreKv(format, &keys[first], &values[first], block, token);
      if (format.is_quantized()) ReadKv(format, block, token, &keys[first], &values[first]);
    }

    const std::vector<float> vectors = Random(kQueries * head_dim);
    std::vector<float> out(vectors.size());
    std::vector<AttentionTask::Query> queries;
    for (int i = 0; i < kQueries; ++i) {
      queries.push_back({&vectors[i * head_dim], first_position + i, &out[i * head_dim]});
    }
    const AttentionTask task = {queries.data(), kQueries,     scale,
                                window,         format,       cache.data(),
                                format.bytes(), pages.data(), static_cast<int>(pages.size())};
    kernels_.AttentionFor(format).attend(task);

    for (const auto& [vector, position, result] : queries) {
      std::vector<double> expected(head_dim);
      double total = 0;
      for (int key = std::max(position + 1 - window, 0); key <= position; ++key) {
        const double weight = std::exp(
            scale * std::inner_product(vector, vector + head_dim, &keys[key * head_dim], 0.0));
        total += weight;
        for (int i = 0; i < head_dim; ++i) expected[i] += weight * values[key * head_dim + i];
      }
      for (int i = 0; i < head_dim; ++i) {
        ASSERT_NEAR(result[i], expected[i] / total, (1 + scale) * head_dim * kEpsilon) << position;
      }
    }
    ExpectTheSameBitsInPieces(task, out);
  }
}

TEST_P(Attention, PassesOnAQuantizedKeyOrValueThatIsNotFinite) {
  constexpr int kDim = 32;
  for (const Codes codes : {Codes::kInt8, Codes::kFp8}) {
    for (const auto& [place, bad] :
         {std::pair(3, NAN), {4, -INFINITY}, {kDim + 3, NAN}, {kDim + 4, INFINITY}}) {
      const KvBlockFormat format = {DType::kBFloat16, kDim, codes};
      std::vector<std::byte> block(format.bytes());
      std::vector<float> both = Random(2 * kDim);
      StoreKv(format, both.data(), &both[kDim], block.data(), 0);
      both[place] = bad;
      StoreKv(format, both.data(), &both[kDim], block.data(), 1);

      const std::vector<float> vector = Random(kDim);
      std::array<std::array<float, kDim>, 2> out;
      const AttentionTask::Query queries[] = {{vector.data(), 0, out[0].data()},
                                              {vector.data(), 1, out[1].data()}};
      const int32_t page = 0;
      kernels_.attention.attend({queries, 2, 1, 9, format, block.data(), format.bytes(), &page, 1});
      EXPECT_THAT(out[0], testing::Each(testing::FloatNear(0, 1.001F)));
      EXPECT_THAT(out[1], testing::Each(testing::IsNan()));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Isa, Attention, testing::ValuesIn(KernelsToTest()), NameOfKernels);

TEST(KvCodes, AreWithinHalfAStepAtAnyMagnitude) {
  constexpr int kDim = 80;
  std::mt19937 random(1);
  for (const Codes codes : {Codes::kInt8, Codes::kFp8}) {
    for (const float size : {0.0F, 1e-9F, 1.0F, 1e37F}) {
      const KvBlockFormat format = {DType::kBFloat16, kDim, codes};
      std::vector<std::byte> block(format.bytes());
      std::array<std::array<float, kDim>, 2> given, stored;
      for (int i = 0; i < 2 * kDim; ++i) {  // Some are below the smallest code.
        given[i % 2][i / 2] = std::ldexp(size * std::normal_distribution<float>()(random), -i % 19);
      }
      StoreKv(format, given[0].data(), given[1].data(), block.data(), 21);
      ReadKv(format, block.data(), 21, stored[0].data(), stored[1].data());
      for (int i = 0; i < 2 * kDim; ++i) {
        const double x = given[i % 2][i / 2];
        const auto [least, most] = std::ranges::minmax(given[i % 2]);
        const double largest = std::max(-least, most);
        const double bound =
            codes == Codes::kInt8 ? largest / 254 : std::max(std::abs(x) / 16, largest / 448 / 64);
        ASSERT_NEAR(stored[i % 2][i / 2], x, bound + 2 * kEpsilon * largest) << size;
      }
    }
  }
}

TEST(KvCodes, MixingIsOrthogonalAndSpreadsEachChannel) {
  for (const unsigned size : {2, 24, 64, 80, 128}) {
    std::vector rows(size, std::vector<float>(size));
    for (unsigned i = 0; i < size; ++i) {
      rows[i][i] = 1;
      MixChannels(static_cast<int>(size), rows[i].data());
      for (unsigned j = 0; j <= i; ++j) {
        ASSERT_NEAR(std::inner_product(rows[i].begin(), rows[i].end(), rows[j].begin(), 0.0),
                    i == j, 16 * kEpsilon);
      }
      for (const float x : rows[i]) ASSERT_LE(x * x, 1.0 / std::bit_floor(size) + 16 * kEpsilon);
    }
  }
}

}  // namespace
}  // namespace lockstep
