// The short convolution, and the recurrence that Gated DeltaNet and Mamba-2 share.
#pragma once

#include "../simd.h"
#include "loops.h"

namespace compress::decoder_loops {
namespace {

void convolve(const float* const* rows, int taps, const float* weight, const float* bias,
              int64_t channels, float* out) {
  int64_t i = 0;
  for (; i + kLanes <= channels; i += kLanes) {
    Floats sum = load<Floats>(bias + i);
    for (int tap = 0; tap < taps; ++tap)
      sum += load<Floats>(weight + tap * channels + i) * load<Floats>(rows[tap] + i);
    store(out + i, sum);
  }
  for (; i < channels; ++i) {
    out[i] = bias[i];
    for (int tap = 0; tap < taps; ++tap) out[i] += weight[tap * channels + i] * rows[tap][i];
  }
}

constexpr int kStripVectors = kStrip / kLanes;

// state = decay * state + key (strength * (value - recalled))ᵀ, and out = stateᵀ query. The delta
// rule recalls (decay * state)ᵀ key, which the pass for the token before has added up already.
template <bool IsDelta>
void scan_strip(const Scan& s) {
  const float* state = s.before;
  Floats recalled[kStripVectors] = {};
  for (int row = 0; IsDelta && row < s.rows; ++row)
    UNROLL for (int v = 0; v < kStripVectors; ++v) recalled[v] +=
        s.keys[row] * load<Floats>(state + row * kStrip + v * kLanes);
  for (int64_t token = 0; token < s.tokens; ++token, state = s.after) {
    const float *query = s.queries + token * s.stride, *key = s.keys + token * s.stride;
    const float* next_key = token + 1 < s.tokens ? key + s.stride : key;
    const float decay = s.decays[token * s.factor_stride];
    float line[kStrip] = {};
    const float* value = s.values + token * s.stride;
    if (s.columns < kStrip) value = (const float*)memcpy(line, value, s.columns * sizeof(float));
    Floats written[kStripVectors], out[kStripVectors] = {};
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      written[v] = s.strengths[token * s.factor_stride] *
                   (load<Floats>(value + v * kLanes) - decay * recalled[v]);
      recalled[v] = Floats{};
    }
    float* const after = s.after;
    for (int row = 0, rows = s.rows; row < rows; ++row) {
      __builtin_prefetch(state + (rows + row) * kStrip);
      const float q = query[row], k = key[row], next = next_key[row];
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const int at = row * kStrip + v * kLanes;
        const Floats cell = decay * load<Floats>(state + at) + k * written[v];
        store(after + at, cell);
        out[v] += q * cell;
        if (IsDelta) recalled[v] += next * cell;
      }
    }
    float* result = s.out + token * s.out_stride;
    UNROLL for (int v = 0; v < kStripVectors; ++v)
      store((s.columns < kStrip ? line : result) + v * kLanes, out[v]);
    if (s.columns < kStrip) memcpy(result, line, s.columns * sizeof(float));
  }
}

void scan(const Scan& s) { s.is_delta ? scan_strip<true>(s) : scan_strip<false>(s); }

}  // namespace
}  // namespace compress::decoder_loops
