#include <cmath>

#include "kernels/cuda/attention.h"
#include "kernels/random.h"
#include "worker/backend/cuda/device_array.h"
#include "worker/backend/cuda/probes.h"

namespace lockstep::cuda {
namespace {

struct Problem {
  int head_dim;
  int window;
  std::vector<RowInput> rows;
  std::vector<QueryTile> tiles;
  void* scratch = nullptr;
};

std::vector<uint16_t> RandomElements(uint64_t key, int count) {
  std::vector<uint16_t> values(count);
  for (int i = 0; i < count; ++i) {
    values[i] = FloatToBFloat16(static_cast<float>(4 * UniformDraw(key, i) - 2));
  }
  return values;
}

// All rows read one ring of pages, in which pages repeat so that a long context needs few numbers.
std::vector<float> Solve(decltype(AttendPrefill) attend, Variant variant, const Problem& problem) {
  constexpr int kPages = 3;
  const DeviceArray page_table(std::vector<int32_t>{2, 0, 1, 1, 0, 2, 1, 2, 0, 0, 1});
  const Heads heads = {.num_heads = 2,
                       .num_kv_heads = 1,
                       .head_dim = problem.head_dim,
                       .group_size = 3,
                       .first_in_group = 1};
  const int width = heads.first_key();
  const int page_elements = 2 * kBlockTokens * heads.head_dim;
  const int num_elements = static_cast<int>(problem.rows.size()) * width;
  const DeviceArray pages(RandomElements(1, kPages * page_elements));
  const DeviceArray queries(RandomElements(2, num_elements));
  const DeviceArray out(std::vector<uint16_t>(num_elements, FloatToBFloat16(1)));
  const DeviceArray rows(problem.rows);
  const DeviceArray tiles(problem.tiles);

  attend(variant,
         {.dtype = DType::kBFloat16,
          .qkv = {queries.data(), width},
          .out = {out.data(), width},
          .rows = rows.data(),
          .heads = heads,
          .cache = {.first_page = reinterpret_cast<std::byte*>(pages.data()),
                    .page_bytes = int64_t{page_elements} * ElementBytes(DType::kBFloat16),
                    .row_width = heads.head_dim,
                    .page_table = page_table.data(),
                    .entries_per_slot = page_table.size(),
                    .num_entries = page_table.size()},
          // Sharp enough that a few keys decide each output, which therefore is not small.
          .scale = 2 / std::sqrt(static_cast<float>(heads.head_dim)),
          .window = problem.window,
          .tiles = tiles.data(),
          .num_tiles = tiles.size(),
          .scratch = problem.scratch,
          .num_multiprocessors = 4},
         nullptr);

  std::vector<float> outputs;
  for (const uint16_t bits : out.Read()) outputs.push_back(BFloat16ToFloat(bits));
  return outputs;
}

}  // namespace

// A tile for two warps, with steps at both edges of its window and between them; and a first token.
std::vector<float> ProbePrefill(Variant variant, int head_dim) {
  constexpr int kRows = 10;
  Problem problem = {.head_dim = head_dim, .window = 130, .tiles = {{0, kRows}, {kRows, 1}}};
  for (int i = 0; i < kRows; ++i) problem.rows.push_back({.slot = 0, .position = 380 + i});
  problem.rows.push_back({.slot = 0, .position = 0});
  return Solve(AttendPrefill, variant, problem);
}

// A sequence that is split, one that leaves warps without keys, and padding.
std::vector<float> ProbeDecode(Variant variant, int head_dim) {
  const DeviceArray scratch(std::vector<std::byte>(DecodeScratchBytes(head_dim)));
  return Solve(AttendDecode, variant,
               {.head_dim = head_dim,
                .window = 300,
                .rows = {{.slot = 0, .position = 500}, {.slot = 0, .position = 20}, {}},
                .tiles = {{0, 1}, {1, 1}, {2, 1}},
                .scratch = scratch.data()});
}

}  // namespace lockstep::cuda
