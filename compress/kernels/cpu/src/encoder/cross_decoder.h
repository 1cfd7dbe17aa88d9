// The decoder of an encoder-decoder, for one new token of each sequence.
#pragma once

#include <span>

#include "block.h"

namespace compress {

// One attention's keys and values, each [sequences, heads, length, width].
struct StackCache {
  uint8_t *keys, *values;
  CacheType type;
  int64_t length;
};

struct CrossInputs {
  int64_t sequences;
  // For each block. Its own cache has a last row for the new token, which the step fills.
  std::span<const StackCache> own, encoded;
  std::span<const int64_t> encoded_lengths;  // Of each sequence, without its padding.
  const float* bias;  // [heads, length], added to the scores of the own cache, or null
};

class CrossDecoder {
 public:
  // `crosses` has each block's attention to the encoder, whose first projection is the queries'.
  CrossDecoder(std::vector<EncoderBlock> blocks, std::vector<Sublayer> crosses);

  // `hidden` is [sequences, width], and is changed in place.
  void step(const CrossInputs& inputs, float* hidden, int threads) const;

  const std::vector<EncoderBlock> blocks;
  const std::vector<Sublayer> crosses;
  const int64_t width;
};

}  // namespace compress
