// A step over a ragged batch, and what the layers remember of its sequences.
#pragma once

#include <span>
#include <vector>

#include "cache_layout.h"

namespace compress {

// One layer's keys and values for one sequence: packed pages, and after them the exact part.
// A sliding layer that has dropped its first tokens has a history with no pages.
struct LayerCache {
  uint8_t* exact;  // [(keys, values), KV heads, capacity, width]
  CacheType type;
  int64_t capacity;
  int kv_heads, width;
  History history = {};
  bool is_latent = false;  // It has only keys, which are its values too.
  // [(keys, values, values back), 1 or KV heads, width, width]. All is stored in these bases.
  const float* bases = nullptr;
  int basis_heads = 1;
  uint8_t* queries = nullptr;  // [query_heads, kept_queries, width]: a ring of the latest.
  int64_t query_heads = 0, kept_queries = 0;
};

// A recurrent layer's states, each laid out as kv/recurrent.py says. They can't be taken back, so
// a step that checks a draft leaves one for each place at which the text may go on.
struct RecurrentCache {
  int64_t size;
  const float* before;
  std::vector<float*> after;  // After each of the last tokens. Only the first may be `before`.
};

// A layer has one of these, or neither.
struct LayerState {
  const LayerCache* cache = nullptr;
  const RecurrentCache* recurrent = nullptr;
};

// One sequence's part of a step. The segments' tokens lie end to end, with no padding.
struct Segment {
  int64_t first, count;  // Its tokens among those of the step.
  int64_t past;          // The tokens that its layers have read already.
  // The first tokens attend in tiles. The others get exactly what single steps would give.
  int64_t tiled;
  int64_t outputs;           // The last tokens, whose results are wanted.
  const LayerState* layers;  // [layers]
  bool is_image = false;     // All its tokens are then tiled.
};

struct Batch {
  std::span<const Segment> segments;
  int threads;

  int64_t tokens() const { return segments.back().first + segments.back().count; }
};

// [tokens, width]
struct PerToken {
  const float* values = nullptr;
  int64_t width = 0;

  const float* operator[](int64_t token) const { return values + token * width; }
};

struct Step : Batch {
  PerToken rotations;          // Each table's cosines, and then its sines.
  PerToken layer_inputs = {};  // An equal part for each block.
  PerToken additions = {};     // What is added to the hidden states after each of the first blocks.
};

}  // namespace compress
