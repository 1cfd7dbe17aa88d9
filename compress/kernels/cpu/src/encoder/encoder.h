// A stack of encoder blocks, on a ragged batch. Activations are FP32 [tokens, width].
#pragma once

#include <span>
#include <vector>

#include "../decoder/layers.h"
#include "loops.h"

namespace compress {

struct LayerNorm {
  std::vector<float> weight, bias;
  float eps;
};

// Attention or an MLP, with what joins it to the residual stream.
struct Sublayer {
  Projection first, second;  // Queries, keys and values, then the output; or up, then down.
  LayerNorm norm;
  std::vector<float> gains;  // Of the output's channels. There may be none.
};

struct EncoderBlock {
  Sublayer attention, mlp;
  int heads;
  Nonlinearity nonlinearity;
  bool norms_first;  // Otherwise each norm follows its residual sum, as in BERT.
};

// What a position of a padded batch is.
enum class Role : uint8_t { padding, query, token };  // A query is masked, but not padding.

struct EncoderInputs {
  const float* hidden;  // [sequences, length, width]
  const Role* roles;    // [sequences, length], or null if all are tokens
  const float* bias;    // [heads, length, length], added to the scores, or null
  int64_t sequences, length;
  // For each block, the fraction of a sequence's tokens that is left after its attention. If there
  // are none, all stay. The first token always does, and the rest go by the attention received.
  std::span<const float> kept;
};

class Encoder {
 public:
  explicit Encoder(std::vector<EncoderBlock> blocks);

  // `out` is like `hidden`. Padding gets zeros, and a pruned token the last state that it had.
  void run(const EncoderInputs& inputs, float* out, int threads) const;

  const std::vector<EncoderBlock> blocks;
  const int64_t width;
};

}  // namespace compress
