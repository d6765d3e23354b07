// Kernels on one row of activations or logits. CpuKernels says what each computes.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/cpu/vector.h"

namespace lockstep {

template <typename Isa>
struct RowKernels {
  using S = Simd<Isa>;
  using Vec = typename S::Vec;

  static void RmsNorm(const float* x, const float* weight, int size, float epsilon, float* out) {
    Vec squares{};
    S::ForEach(x, size, 0, [&](Vec v) { squares = S::Fma(v, v, squares); });
    const float mean = S::SumLanes(squares) / static_cast<float>(size);
    // An overflow must reach the logits as a NaN, not be divided away into zeros.
    const float inverse_rms = 1 / sqrtf(mean + epsilon) + mean * 0;
    for (int i = 0; i < size; ++i) out[i] = x[i] * inverse_rms * weight[i];
  }

  // The mean comes off before the squares are taken, or a large one would cancel their digits.
  static void LayerNorm(const float* x, const float* weight, const float* bias, int size,
                        float epsilon, float* out) {
    Vec totals{};
    S::ForEach(x, size, 0, [&](Vec v) { totals += v; });
    const float mean = S::SumLanes(totals) / static_cast<float>(size);
    for (int i = 0; i < size; ++i) out[i] = x[i] - mean;
    RmsNorm(out, weight, size, epsilon, out);
    Add(out, bias, size, out);
  }

  static void Add(const float* a, const float* b, int size, float* out) {
    for (int i = 0; i < size; ++i) out[i] = a[i] + b[i];
  }

  static void Rotate(const float* __restrict turn, int size, float* __restrict x) {
    const int half = size / 2;
    for (int i = 0; i < half; ++i) {
      const float first = x[i];
      const float second = x[half + i];
      x[i] = first * turn[i] - second * turn[half + i];
      x[half + i] = second * turn[i] + first * turn[half + i];
    }
  }

  static void SoftCap(float cap, int size, float* x) {
    S::Transform(x, size, 0, x, [&](Vec v) {
      const Vec growth = S::Exp(v * (2 / cap));
      return cap * ((growth - 1.0F) / (growth + 1.0F));
    });
  }

  static float Max(const float* x, int size) {
    Vec maxima = S::Splat(x[0]);
    Vec poison{};  // Zero times an infinity or a NaN is a NaN.
    S::ForEach(x, size, x[0], [&](Vec v) {
      maxima = S::Max(maxima, v);
      poison = S::Fma(v, Vec{}, poison);
    });
    return S::MaxLane(maxima) + S::SumLanes(poison);
  }

  static float Exponentiate(const float* x, int size, float shift, float scale, float* out) {
    Vec totals{};
    S::Transform(x, size, -std::numeric_limits<float>::infinity(), out, [&](Vec v) {
      const Vec power = S::Exp((v - shift) * scale);
      totals += power;
      return power;
    });
    return S::SumLanes(totals);
  }

  static float CountFrom(const float* x, int size, float floor) {
    Vec counts{};
    S::ForEach(x, size, 0, [&](Vec v) { counts += v >= floor ? S::Splat(1) : Vec{}; });
    return S::SumLanes(counts);
  }

  static float SumFrom(const float* x, int size, float floor) {
    Vec totals{};
    S::ForEach(x, size, 0, [&](Vec v) { totals += v >= floor ? v : Vec{}; });
    return S::SumLanes(totals);
  }
};

}  // namespace lockstep
