// A stack of encoder blocks, on a ragged batch. Activations are FP32 [tokens, width].
#pragma once

#include <span>
#include <vector>

#include "block.h"

namespace compress {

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
