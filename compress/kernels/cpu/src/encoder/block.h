// A block in the manner of BERT or T5. Activations are FP32 [tokens, width].
#pragma once

#include <vector>

#include "../decoder/layers.h"
#include "loops.h"

namespace compress {

// With no bias, it is an RMS norm.
struct LayerNorm {
  std::vector<float> weight, bias;
  float eps;

  void apply(const float* x, float* out) const;
};

// Attention or an MLP, with what joins it to the residual stream.
struct Sublayer {
  Projection first, second;  // Queries, keys and values, then the output; or up, then down.
  LayerNorm norm;
  std::vector<float> gains;  // Of the output's channels. There may be none.
  bool norms_first;          // Otherwise the norm follows the residual sum, as in BERT.

  // The first projection, of the residual stream.
  void project(const float* hidden, int64_t count, float* out, int threads) const;
  // Adds the second projection, of x, to the residual stream.
  void join(const float* x, int64_t count, float* hidden, int threads) const;
  // Whether the first projection gives this many inputs of the second.
  bool fits(int64_t parts, int64_t width) const;
};

struct EncoderBlock {
  Sublayer attention, mlp;  // An MLP with a gate has that before its up projection.
  int heads;
  float scale;  // Of the attention's scores.
  Nonlinearity nonlinearity;

  int head_width() const { return attention.second.columns / heads; }
  void add_mlp(float* hidden, int64_t count, int threads) const;
  void check(int64_t width) const;
};

}  // namespace compress
