// One layer's attention: new keys and values go into its cache, and queries read all of it.
#pragma once

#include "loops.h"

namespace compress {

// What a step works on: `tokens` new ones for each of `sequences`, after `past` exact ones.
struct Tokens {
  int64_t sequences, tokens, past;
  // The first tokens that attend in tiles. The others get exactly what single steps would give.
  int64_t tiled;
  const bool* visible;  // [sequences, visible_stride], or null
  int64_t visible_stride;
  int threads;
  int64_t seen = 0;  // All tokens before the new ones, which tells where their queries are kept.
};

struct LayerCache {
  uint8_t* exact;  // [(keys, values), sequences, key heads, capacity, width]
  CacheType type;
  int64_t capacity;
  int key_heads, width;
  const History* histories = nullptr;  // [sequences]
  // [(keys, values, values back), 1 or key heads, width, width]. All is stored in these bases.
  const float* bases = nullptr;
  int basis_heads = 1;
  uint8_t* queries = nullptr;  // [sequences, heads, kept_queries, width]: a ring of the latest.
  int64_t kept_queries = 0;
};

struct Attention {
  int64_t heads, window;
  float scale, softcap;
  const float* sinks = nullptr;  // [heads]

  // qkv is [sequences, tokens, heads + 2 key heads, width], and is changed.
  void remember(const LayerCache&, const Tokens&, float* qkv) const;
  // Fills the last `kept` tokens of out[sequences, tokens, heads, width].
  void attend(const LayerCache&, const Tokens&, const float* qkv, float* out, int64_t kept) const;

 private:
  Head head_of(const LayerCache&, const Tokens&, int64_t sequence, int key_head) const;
};

}  // namespace compress
