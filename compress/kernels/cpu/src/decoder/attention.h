// One layer's attention: new keys and values go into its cache, and queries read all of it.
#pragma once

#include "loops.h"
#include "step.h"

namespace compress {

struct Attention {
  int64_t heads, kv_heads, width, window;
  float scale, softcap;
  std::vector<float> sinks = {};  // [heads], or none.
  bool sees_whole_images = false;

  // Throws unless the cache can take `count` tokens after `past`.
  void check(const LayerCache*, int64_t past, int64_t count) const;
  // Stores the keys and values of qkv[tokens, heads + 2 KV heads, width], which is changed.
  void store(const Batch&, int64_t layer, float* qkv) const;
  // Fills out[tokens, heads, width], for all tokens or only for the segments' outputs.
  void attend(const Batch&, int64_t layer, PerToken queries, float* out, bool only_outputs) const;

 private:
  Head head_of(const LayerCache&, int kv_head) const;
};

}  // namespace compress
