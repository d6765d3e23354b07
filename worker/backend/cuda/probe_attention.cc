#include <cmath>
#include <cstring>

#include "kernels/cuda/attention.h"
#include "kernels/kv_codes.h"
#include "kernels/random.h"
#include "worker/backend/cuda/device_array.h"
#include "worker/backend/cuda/probe_values.h"
#include "worker/backend/cuda/probes.h"

namespace lockstep::cuda {
namespace {

constexpr int kNumHeads = 2;
constexpr float kElementLimit = 2;

struct Problem {
  KvBlockFormat format;
  int window;
  std::vector<RowInput> rows;
  std::vector<QueryTile> tiles;
  void* scratch = nullptr;
  bool deterministic = false;
  bool rotates = false;  // And caches, so only one row may have a slot.
};

// A block for each page. Every format holds the same numbers, as nearly as it can.
std::vector<std::byte> RandomPages(const KvBlockFormat& format, int num_pages) {
  std::vector<std::byte> pages(num_pages * format.bytes());
  const std::vector<uint16_t> elements =
      RandomBFloat16(1, num_pages * 2 * kBlockTokens * format.head_dim, kElementLimit);
  if (!format.is_quantized()) {
    std::memcpy(pages.data(), elements.data(), pages.size());
    return pages;
  }
  const int width = format.head_dim;
  for (int row = 0; row < num_pages * 2 * kBlockTokens; ++row) {
    std::byte* block = &pages[row / (2 * kBlockTokens) * format.bytes()];
    KvScales& scales = format.Scales(block);
    float& scale = (row / kBlockTokens % 2 == 0 ? scales.keys : scales.values)[row % kBlockTokens];
    scale = KvScale(format.codes, MagnitudeBits(static_cast<float>(2 + 4 * UniformDraw(3, row))));
    for (int i = 0; i < width; ++i) {
      const KvByte code =
          ToKvByte(format.codes, BFloat16ToFloat(elements[row * width + i]) / scale);
      block[row % (2 * kBlockTokens) * width + KvCodeIndex(i)] = std::byte{code.bits};
    }
  }
  return pages;
}

// All rows read one ring of pages, in which pages repeat so that a long context needs few numbers.
std::vector<float> Solve(decltype(AttendPrefill) attend, Variant variant, const Problem& problem) {
  constexpr int kPages = 3;
  const DeviceArray page_table(std::vector<int32_t>{2, 0, 1, 1, 0, 2, 1, 2, 0, 0, 1});
  const Heads heads = {.num_heads = kNumHeads,
                       .num_kv_heads = 1,
                       .head_dim = problem.format.head_dim,
                       .group_size = 3,
                       .first_in_group = 1};
  const int width = heads.first_key();
  const int num_elements = static_cast<int>(problem.rows.size()) * width;
  const DeviceArray pages(RandomPages(problem.format, kPages));
  const DeviceArray queries(
      RandomBFloat16(2, problem.rotates ? 2 * num_elements : num_elements, kElementLimit));
  const DeviceArray out(std::vector<uint16_t>(num_elements, FloatToBFloat16(1)));
  const DeviceArray rows(problem.rows);
  const DeviceArray tiles(problem.tiles);

  const AttentionParams params = {
      .dtype = DType::kBFloat16,
      .qkv = {queries.data(), problem.rotates ? 2 * width : width},
      .out = {out.data(), width},
      .rows = rows.data(),
      .heads = heads,
      .cache = {.first_page = pages.data(),
                .page_bytes = problem.format.bytes(),
                .row_width = heads.head_dim,
                .page_table = page_table.data(),
                .entries_per_slot = page_table.size(),
                .num_entries = page_table.size(),
                .codes = problem.format.codes},
      // Sharp enough that a few keys decide each output, which therefore is not small.
      .scale = 2 / std::sqrt(static_cast<float>(heads.head_dim)),
      .window = problem.window,
      .tiles = tiles.data(),
      .num_tiles = tiles.size(),
      .scratch = problem.scratch,
      .num_multiprocessors = 16,
      .deterministic = problem.deterministic,
      .starts_early = problem.rotates};
  const DeviceArray frequencies(std::vector<float>(heads.head_dim / 2, 0.1F));
  if (problem.rotates) {
    RotateAndAttendDecode(variant,
                          {.dtype = params.dtype,
                           .rows = rows.data(),
                           .num_rows = rows.size(),
                           .qkv = params.qkv,
                           .heads = heads,
                           .frequencies = frequencies.data(),
                           .rope_scale = 1,
                           .cache = params.cache},
                          params, nullptr);
  } else {
    attend(variant, params, nullptr);
  }

  std::vector<float> outputs;
  for (const uint16_t bits : out.Read()) outputs.push_back(BFloat16ToFloat(bits));
  return outputs;
}

}  // namespace

// A tile for two warps, with steps at both edges of its window and between them; and a first token.
std::vector<float> ProbePrefill(Variant variant, const KvBlockFormat& format) {
  constexpr int kRows = 10;
  Problem problem = {.format = format, .window = 130, .tiles = {{0, kRows}, {kRows, 1}}};
  for (int i = 0; i < kRows; ++i) problem.rows.push_back({.slot = 0, .position = 380 + i});
  problem.rows.push_back({.slot = 0, .position = 0});
  return Solve(AttendPrefill, variant, problem);
}

// A sequence that is split, one that leaves warps without keys, and padding; then one whose few
// keys include its own, which it has to rotate.
std::vector<float> ProbeDecode(Variant variant, const KvBlockFormat& format) {
  const DeviceArray scratch(std::vector<std::byte>(DecodeScratchBytes(format.head_dim)));
  std::vector<float> outputs =
      Solve(AttendDecode, variant,
            {.format = format,
             .window = 300,
             .rows = {{.slot = 0, .position = 500}, {.slot = 0, .position = 20}, {}},
             .tiles = {{0, 1}, {1, 1}, {2, 1}},
             .scratch = scratch.data()});
  const std::vector<float> rotated = Solve(AttendDecode, variant,
                                           {.format = format,
                                            .window = 300,
                                            .rows = {{.slot = 0, .position = 1}},
                                            .tiles = {{0, 1}},
                                            .scratch = scratch.data(),
                                            .rotates = true});
  outputs.insert(outputs.end(), rotated.begin(), rotated.end());
  return outputs;
}

// The rows lie on both sides of the position where the strands start over. Prefill masks keys that
// decode never loads, so this also checks that a weight of zero adds nothing in the tensor cores.
std::vector<float> ProbeDeterministicAttention(Variant variant, const KvBlockFormat& format) {
  constexpr int kRows = 10;
  const DeviceArray scratch(
      std::vector<std::byte>(StrandScratchBytes(format.head_dim, kNumHeads, kRows, kRows)));
  Problem problem = {.format = format,
                     .window = kSplitKeys + 10,
                     .scratch = scratch.data(),
                     .deterministic = true};
  for (int i = 0; i < kRows; ++i) {
    problem.rows.push_back({.slot = 0, .position = kNumStrands * kSplitKeys - kRows / 2 + i});
    problem.tiles.push_back({i, 1});
  }
  const std::vector<float> decoded = Solve(AttendDecode, variant, problem);
  problem.tiles.assign(1, {0, kRows});
  std::vector<float> outputs = Solve(AttendPrefill, variant, problem);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i] != decoded[i]) outputs[i] = NAN;
  }
  return outputs;
}

}  // namespace lockstep::cuda
