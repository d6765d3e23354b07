// Runs each wrapper of kernels/cuda/device.h on fixed inputs, and prints its name and the words
// that it made. Built for the GPU and for the emulator, it must print the same, bit for bit.

#include <array>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernels/cuda/common.h"
#include "kernels/random.h"

namespace lockstep::cuda {
namespace {

// One warp runs. Each lane has three uint4 of input, and one of output.
constexpr int kInputsPerLane = 3;

struct Params {
  const uint4* in;
  uint4* out;
};

// Beyond the 48 KiB that a kernel gets without asking.
struct Shared {
  uint4 unused[4096];
  uint4 rows[kInputsPerLane][kWarpSize];
};

LOCKSTEP_DEVICE const uint4* InputOf(const Params& p, int index) {
  return p.in + index * kWarpSize + LaneIndex();
}

__global__ void PackKernel(const Params p) {
  const auto pack = [](uint32_t low, uint32_t high) {
    return PackBFloat16(__uint_as_float(low), __uint_as_float(high));
  };
  const uint4 a = *InputOf(p, 0);
  const uint4 b = *InputOf(p, 1);
  p.out[LaneIndex()] = {pack(a.x, b.x), pack(b.y, a.y), pack(a.z, b.z), pack(b.w, a.w)};
}

// Two sums of small integers, and two products that turn a subnormal or small number into a normal.
__global__ void FmaKernel(const Params p) {
  const uint4 a = *InputOf(p, 0);
  const uint4 b = *InputOf(p, 1);
  const uint32_t small = LaneIndex() * 0x00100010 + 0x80000000;
  p.out[LaneIndex()] = {FmaBFloat16(a.x, a.y, a.z), FmaBFloat16(b.x, 0x3f803f80, b.z),
                        FmaBFloat16(small, 0x7b807b80, 0),
                        FmaBFloat16(small + 0x06000600, 0x7b807b80, 0)};
}

__global__ void MaskKernel(const Params p) {
  const uint4 a = *InputOf(p, 0);
  p.out[LaneIndex()] = {MaskAndSet(a.x, a.y, a.z), MaskAndSet(a.w, 0x000f000f, 0x43004300), 0, 0};
}

// The upper half of a choice is ignored.
__global__ void PickKernel(const Params p) {
  const uint4 a = *InputOf(p, 0);
  p.out[LaneIndex()] = {PickBytes(a.x, a.y, a.z & 0xffff7777), PickBytes(a.z, a.w, 0x5140), 0, 0};
}

__global__ void StreamingKernel(const Params p) {
  p.out[LaneIndex()] = LoadStreaming(InputOf(p, LaneIndex() % kInputsPerLane));
}

// Twice, so that the second starts from sums that are not zero.
__global__ void MmaKernel(const Params p) {
  const uint4 b = *InputOf(p, 2);
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint4 words = *InputOf(p, i);
    const uint32_t a[4] = {words.x, words.y, words.z, words.w};
    Mma(sums, a, i == 0 ? b.x : b.z, i == 0 ? b.y : b.w);
  }
  p.out[LaneIndex()] = {__float_as_uint(sums[0]), __float_as_uint(sums[1]),
                        __float_as_uint(sums[2]), __float_as_uint(sums[3])};
}

template <bool kTransposed>
__global__ void MatricesKernel(const Params p) {
  auto& rows = SharedMemory<Shared>().rows[0];
  rows[LaneIndex()] = *InputOf(p, 0);
  __syncthreads();
  const uint4* row = &rows[(5 * LaneIndex() + 3) % kWarpSize];
  uint32_t words[4];
  if (kTransposed) {
    LoadMatricesTransposed(words, row);
  } else {
    LoadMatrices(words, row);
  }
  p.out[LaneIndex()] = {words[0], words[1], words[2], words[3]};
}

// Two groups, each read by another lane as soon as its wait allows. Some copies write zeros.
__global__ void CopyKernel(const Params p) {
  auto& rows = SharedMemory<Shared>().rows;
#pragma unroll
  for (int group = 0; group < 2; ++group) rows[group][LaneIndex()] = *InputOf(p, 2);
  __syncthreads();
#pragma unroll
  for (int group = 0; group < 2; ++group) {
    CopyAsync(&rows[group][LaneIndex()], InputOf(p, group), LaneIndex() % 5 != group);
    CommitCopies();
  }
  WaitForCopies<1>();
  __syncthreads();
  const uint4 first = rows[0][LaneIndex() ^ 1];
  WaitForCopies<0>();
  __syncthreads();
  const uint4 second = rows[1][LaneIndex() ^ 2];
  p.out[LaneIndex()] = {first.x - second.x, first.y - second.y, first.z - second.z,
                        first.w - second.w};
}

using Words = std::vector<uint32_t>;

Words RandomWords() {
  Words words(4 * kInputsPerLane * kWarpSize);
  for (size_t i = 0; i < words.size(); ++i) words[i] = static_cast<uint32_t>(SplitMix(1, i));
  return words;
}

// Ties to either side, subnormals, signed zero, overflow, infinity and NaN, among random floats.
Words HardFloats() {
  constexpr std::array<uint32_t, 10> kCases = {0x3f808000, 0x3f818000, 0x3f808001, 0x00018000,
                                               0x00000001, 0x80000000, 0x7f7fffff, 0xff800000,
                                               0x7fc00000, 0xff800001};
  Words words = RandomWords();
  for (size_t i = 0; i < 2 * kCases.size(); ++i) words[i] = kCases[i / 2];
  return words;
}

// Pairs of bf16 whose products and sums are exact, however the tensor cores order and round them.
Words SmallIntegers() {
  const auto small = [](uint32_t bits) {
    return uint32_t{FloatToBFloat16(static_cast<float>(bits % 31) - 15)};
  };
  Words words = RandomWords();
  for (uint32_t& word : words) word = small(word) | small(word >> 16) << 16;
  return words;
}

void Check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
  std::exit(1);
}

void Print(const char* name, void (*kernel)(Params), const Words& inputs) {
  Words outputs(4 * kWarpSize);
  void* in = nullptr;
  void* out = nullptr;
  Check(cudaMalloc(&in, 4 * inputs.size()));
  Check(cudaMalloc(&out, 4 * outputs.size()));
  Check(cudaMemcpy(in, inputs.data(), 4 * inputs.size(), cudaMemcpyHostToDevice));
  Launch(kernel, 1, kWarpSize, sizeof(Shared), nullptr,
         Params{static_cast<uint4*>(in), static_cast<uint4*>(out)});
  Check(cudaGetLastError());
  Check(cudaMemcpy(outputs.data(), out, 4 * outputs.size(), cudaMemcpyDeviceToHost));
  Check(cudaFree(in));
  Check(cudaFree(out));

  std::printf("%s", name);
  for (const uint32_t word : outputs) std::printf(" %08x", word);
  std::printf("\n");
}

void PrintAll() {
  Print("PackBFloat16", PackKernel, HardFloats());
  Print("FmaBFloat16", FmaKernel, SmallIntegers());
  Print("MaskAndSet", MaskKernel, RandomWords());
  Print("PickBytes", PickKernel, RandomWords());
  Print("LoadStreaming", StreamingKernel, RandomWords());
  Print("Mma", MmaKernel, SmallIntegers());
  Print("LoadMatrices", MatricesKernel<false>, RandomWords());
  Print("LoadMatricesTransposed", MatricesKernel<true>, RandomWords());
  Print("CopyAsync", CopyKernel, RandomWords());
}

}  // namespace
}  // namespace lockstep::cuda

int main() { lockstep::cuda::PrintAll(); }
