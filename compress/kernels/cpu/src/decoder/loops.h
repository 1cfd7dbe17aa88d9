// The decoder's inner loops, of which each instruction set has its own.
#pragma once

#include "cache_layout.h"

namespace compress {

constexpr int kTileQueries = 64;

enum class Activation { silu, gelu_tanh };

struct DecoderLoops {
  void (*normalise)(const float* x, const float* weight, float eps, int64_t count, float* out);
  // The first `half` values pair with the next `half`.
  void (*rotate)(float* x, const float* cos, const float* sin, int half);
  // x = x basis, for a width that is a multiple of 16.
  void (*change_basis)(float* x, const float* basis, int width);
  void (*gate)(Activation, const float* gate, const float* up, int64_t count, float* out);
  // Writes x as one of rows[positions, width].
  void (*store_row)(CacheType, void* rows, int64_t position, const float* x, int width);
  void (*attend)(const Head&, int64_t position, const float* query, float* out);
  // For up to kTileQueries queries from `position` on.
  void (*attend_tile)(const Head&, int64_t position, int count, const float* queries,
                      int64_t query_stride, float* out, int64_t out_stride);
};

}  // namespace compress
