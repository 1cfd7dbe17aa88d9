// Norms, rotations and gates, in FP32.
#pragma once

#include <initializer_list>

#include "../simd.h"
#include "loops.h"

namespace compress::decoder_loops {
namespace {

// Within 3e-7 of the true value, relatively, and exactly 0 below -87.
ALWAYS_INLINE Floats exponential(Floats x) {
  const Floats clamped = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
  const Ints twos = round_to_ints(clamped * 1.44269504f);
  const Floats r = clamped - to_floats(twos) * 0.693359375f + to_floats(twos) * 2.12194440e-4f;
  Floats series = splat<Floats>(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * r + term;
  return x < -87.0f ? 0.0f : series * (Floats)(((Words)twos + 127) << 23);
}

ALWAYS_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

void normalise(const float* x, const float* weight, float eps, int64_t count, float* out) {
  Floats squares{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) squares += load<Floats>(x + i) * load<Floats>(x + i);
  float total = sum_of(squares);
  for (; i < count; ++i) total += x[i] * x[i];
  const float inverse = 1 / __builtin_sqrtf(total / count + eps);
  for (i = 0; i < count; ++i) out[i] = x[i] * inverse * weight[i];
}

void rotate(float* __restrict x, const float* cos, const float* sin, int half) {
  for (int i = 0; i < half; ++i) {
    const float a = x[i], b = x[half + i];
    x[i] = a * cos[i] - b * sin[i];
    x[half + i] = b * cos[i] + a * sin[i];
  }
}

void change_basis(float* x, const float* basis, int width) {
  float turned[kMaxHeadWidth];
  for (int i = 0; i < width; i += kLanes) {
    Floats sums[4] = {};
    for (int j = 0; j < width; j += 4)
      UNROLL for (int k = 0; k < 4; ++k)
        sums[k] += x[j + k] * load<Floats>(basis + (j + k) * width + i);
    store(turned + i, sums[0] + sums[1] + (sums[2] + sums[3]));
  }
  memcpy(x, turned, width * sizeof(float));
}

// Calls body(first, bytes) for each vector of `count` floats, of which the last may be short.
template <class Body>
ALWAYS_INLINE void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, sizeof(Floats));
  if (i < count) body(i, (count - i) * sizeof(float));
}

ALWAYS_INLINE Floats activated(Activation activation, Floats x) {
  if (activation == Activation::silu) return x * sigmoid(x);
  if (activation == Activation::sigmoid) return sigmoid(x);
  if (activation == Activation::relu2) return x < 0.0f ? 0.0f : x * x;
  return x * sigmoid(x * (1.5957691f + 0.07135481f * x * x));
}

void gate(Activation activation, const float* gate, const float* up, int64_t count, float* out) {
  for_vectors(count, [&](int64_t first, int bytes) __attribute__((always_inline)) {
    Floats x{}, y = splat<Floats>(1.0f);
    memcpy(&x, gate + first, bytes);
    if (up) memcpy(&y, up + first, bytes);
    y *= activated(activation, x);
    memcpy(out + first, &y, bytes);
  });
}

void gate_clamped(Clamp clamp, const float* pairs, int64_t count, float* out) {
  for_vectors(count, [&](int64_t first, int bytes) __attribute__((always_inline)) {
    float both[2 * kLanes] = {};
    memcpy(both, pairs + 2 * first, 2 * bytes);
    Floats x, y;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      x[lane] = both[2 * lane];
      y[lane] = both[2 * lane + 1];
    }
    x = x > clamp.limit ? clamp.limit : x;
    y = y > clamp.limit ? clamp.limit : y < -clamp.limit ? -clamp.limit : y;
    y = (y + 1) * x * sigmoid(clamp.alpha * x);
    memcpy(out + first, &y, bytes);
  });
}

}  // namespace
}  // namespace compress::decoder_loops
