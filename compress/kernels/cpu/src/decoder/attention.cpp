#include "attention.h"

#include <algorithm>

#include "../isa.h"
#include "../scalar.h"
#include "../threads.h"

namespace compress {
namespace {

enum Basis { kKeys, kValues, kValuesBack };

const DecoderLoops& loops() { return *current_isa().decoder; }

void change_basis(const LayerCache& cache, Basis basis, int key_head, float* x) {
  const int64_t index = basis * cache.basis_heads + key_head % cache.basis_heads;
  if (cache.bases)
    loops().change_basis(x, cache.bases + index * cache.width * cache.width, cache.width);
}

}  // namespace

Head Attention::head_of(const LayerCache& cache, const Tokens& step, int64_t sequence,
                        int key_head) const {
  const int64_t bytes = cache.capacity * cache.width * (cache.type == CacheType::float32 ? 4 : 2);
  uint8_t* keys = cache.exact + (sequence * cache.key_heads + key_head) * bytes;
  return {keys,
          keys + step.sequences * cache.key_heads * bytes,
          cache.type,
          cache.width,
          step.visible ? step.visible + sequence * step.visible_stride : nullptr,
          window,
          scale,
          softcap,
          cache.histories ? cache.histories[sequence] : History{},
          key_head};
}

void Attention::remember(const LayerCache& cache, const Tokens& step, float* qkv) const {
  const int width = cache.width, key_heads = cache.key_heads, sharing = heads / key_heads;
  // Without bases, a few tokens are not worth waking a thread for.
  const int threads = cache.bases || step.tokens > 8 ? step.threads : 1;
  parallel_for(step.sequences * key_heads, threads, [&](int64_t task) {
    const int64_t sequence = task / key_heads, key_head = task % key_heads;
    const Head head = head_of(cache, step, sequence, key_head);
    for (int64_t token = 0; token < step.tokens; ++token) {
      float* row = qkv + (sequence * step.tokens + token) * (heads + 2 * key_heads) * width;
      for (int64_t number = key_head * sharing; number < (key_head + 1) * sharing; ++number) {
        if (const int64_t ring = cache.kept_queries; token >= step.tokens - ring)
          loops().store_row(cache.type, cache.queries,
                            (sequence * heads + number) * ring + (step.seen + token) % ring,
                            row + number * width, width);
        change_basis(cache, kKeys, key_head, row + number * width);
      }
      float *key = row + (heads + key_head) * width, *value = key + key_heads * width;
      change_basis(cache, kKeys, key_head, key);
      change_basis(cache, kValues, key_head, value);
      loops().store_row(cache.type, head.keys, step.past + token, key, width);
      loops().store_row(cache.type, head.values, step.past + token, value, width);
    }
  });
}

void Attention::attend(const LayerCache& cache, const Tokens& step, const float* qkv, float* out,
                       int64_t kept) const {
  const int64_t width = cache.width, sharing = heads / cache.key_heads;
  const int64_t stride = (heads + 2 * cache.key_heads) * width, out_stride = heads * width;
  const int64_t first = step.tokens - kept, tiled = std::max(first, step.tiled);
  const int64_t tiles = divide_up(tiled - first, kTileQueries),
                parts = tiles + (tiled < step.tokens);
  parallel_for(step.sequences * heads * parts, step.threads, [&](int64_t task) {
    const int64_t part = task % parts, number = task / parts % heads,
                  sequence = task / parts / heads;
    Head head = head_of(cache, step, sequence, number / sharing);
    if (sinks) head.sink = sinks[number];
    const float* queries = qkv + sequence * step.tokens * stride + number * width;
    float* results = out + sequence * step.tokens * out_stride + number * width;
    const int64_t start = part < tiles ? first + part * kTileQueries : tiled;
    const int64_t stop = part < tiles ? smaller(start + kTileQueries, tiled) : step.tokens;
    if (part < tiles)
      loops().attend_tile(head, step.past + start, stop - start, queries + start * stride, stride,
                          results + start * out_stride, out_stride);
    for (int64_t token = start; token < stop; ++token) {
      float* result = results + token * out_stride;
      if (part >= tiles) loops().attend(head, step.past + token, queries + token * stride, result);
      change_basis(cache, kValuesBack, head.number, result);
    }
  });
}

}  // namespace compress
