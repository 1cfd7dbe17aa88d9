// The decoder's inner loops, of which each instruction set has its own.
#pragma once

#include "cache_layout.h"

namespace compress {

constexpr int kTileQueries = 64;
constexpr int kStrip = 16;  // The columns of a recurrent state that lie together: one cache line.

enum class Activation { silu, gelu_tanh, relu2, sigmoid };

struct Clamp {
  float alpha, limit;
};

// Some tokens' pass over a strip [rows, kStrip] of one head's recurrent state.
struct Scan {
  const float* before;
  float* after;
  int rows, columns;
  int64_t tokens;
  bool is_delta;
  const float *queries, *keys, *values;
  int64_t stride;
  const float *decays, *strengths;
  int64_t factor_stride;
  float* out;
  int64_t out_stride;
};

// Ascending levels, for vectors that are scaled to a root mean square of `deviation`.
struct LevelGrid {
  int bits;
  float deviation, levels[16], upper_edges[16];
};

struct DecoderLoops {
  void (*normalise)(const float* x, const float* weight, float eps, int64_t count, float* out);
  // The first `half` values pair with the next `half`.
  void (*rotate)(float* x, const float* cos, const float* sin, int half);
  // x = x basis, for a width that is a multiple of 16.
  void (*change_basis)(float* x, const float* basis, int width);
  // out = activation(gate) * up, where no `up` is 1.
  void (*gate)(Activation, const float* gate, const float* up, int64_t count, float* out);
  void (*gate_clamped)(Clamp, const float* pairs, int64_t count, float* out);
  void (*convolve)(const float* const* rows, int taps, const float* weight, const float* bias,
                   int64_t channels, float* out);
  void (*scan)(const Scan&);
  // Writes x as one of rows[positions, width].
  void (*store_row)(CacheType, void* rows, int64_t position, const float* x, int width);
  void (*attend)(const Head&, int64_t position, const float* query, float* out);
  // For up to kTileQueries queries from `position` on.
  void (*attend_tile)(const Head&, int64_t position, int count, const float* queries,
                      int64_t query_stride, float* out, int64_t out_stride);
  // Writes packed codes, and the means of x^2, x level and level^2, for a multiple of 16 values.
  void (*round_to_levels)(const LevelGrid&, const float* x, int width, uint8_t* codes,
                          float* moments);
};

}  // namespace compress
