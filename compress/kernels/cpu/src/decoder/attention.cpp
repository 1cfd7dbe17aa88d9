#include "attention.h"

#include <algorithm>
#include <vector>

#include "../isa.h"
#include "../linear.h"
#include "../scalar.h"
#include "../threads.h"

namespace compress {
namespace {

enum Basis { kKeys, kValues, kValuesBack };

// Some of one segment's queries in one head.
struct Queries {
  const Segment* segment;
  int64_t head, start, stop;
  bool tiled;
};

const DecoderLoops& loops() { return *current_isa().decoder; }

void change_basis(const LayerCache& cache, Basis basis, int kv_head, float* x) {
  const int64_t index = basis * cache.basis_heads + kv_head % cache.basis_heads;
  if (cache.bases)
    loops().change_basis(x, cache.bases + index * cache.width * cache.width, cache.width);
}

std::vector<Queries> divide_queries(const Batch& batch, int64_t heads, bool only_outputs) {
  std::vector<Queries> tasks;
  for (const Segment& segment : batch.segments) {
    const int64_t first = only_outputs ? segment.count - segment.outputs : 0;
    const int64_t tiled = std::max(first, segment.tiled);
    for (int64_t head = 0; head < heads; ++head) {
      for (int64_t start = first; start < tiled; start += kTileQueries)
        tasks.push_back({&segment, head, start, smaller(start + kTileQueries, tiled), true});
      if (tiled < segment.count) tasks.push_back({&segment, head, tiled, segment.count, false});
    }
  }
  return tasks;
}

}  // namespace

Head Attention::head_of(const LayerCache& cache, int kv_head) const {
  const int64_t bytes = cache.capacity * cache.width * (cache.type == CacheType::float32 ? 4 : 2);
  uint8_t* keys = cache.exact + kv_head * bytes;
  uint8_t* values = cache.is_latent ? keys : keys + kv_heads * bytes;
  return {keys, values, cache.type, cache.width, window, scale, softcap, cache.history, kv_head};
}

void Attention::check(const LayerCache* cache, int64_t past, int64_t count) const {
  require(cache && cache->kv_heads == kv_heads && cache->width == width && heads > 0 &&
              heads % kv_heads == 0 && (!cache->queries || cache->query_heads == heads),
          "the cache has the wrong shape");
  const int64_t exact_past = past - cache->history.tokens;
  require(exact_past >= 0 && exact_past <= cache->capacity - count, "the cache has no room");
}

void Attention::store(const Batch& batch, int64_t layer, float* qkv) const {
  const int64_t sharing = heads / kv_heads;
  // Without bases, a few tokens are not worth waking a thread for.
  const bool is_heavy = batch.segments[0].layers[layer].cache->bases || batch.tokens() > 8;
  parallel_for(batch.segments.size() * kv_heads, is_heavy ? batch.threads : 1, [&](int64_t task) {
    const Segment& segment = batch.segments[task / kv_heads];
    const LayerCache& cache = *segment.layers[layer].cache;
    const int kv_head = task % kv_heads;
    const Head head = head_of(cache, kv_head);
    const int64_t exact_past = segment.past - cache.history.tokens;
    for (int64_t token = 0; token < segment.count; ++token) {
      float* row = qkv + (segment.first + token) * (heads + 2 * kv_heads) * width;
      for (int64_t number = kv_head * sharing; number < (kv_head + 1) * sharing; ++number) {
        if (const int64_t ring = cache.kept_queries; token >= segment.count - ring)
          loops().store_row(cache.type, cache.queries,
                            number * ring + (segment.past + token) % ring, row + number * width,
                            width);
        change_basis(cache, kKeys, kv_head, row + number * width);
      }
      float *key = row + (heads + kv_head) * width, *value = key + kv_heads * width;
      change_basis(cache, kKeys, kv_head, key);
      change_basis(cache, kValues, kv_head, value);
      loops().store_row(cache.type, head.keys, exact_past + token, key, width);
      loops().store_row(cache.type, head.values, exact_past + token, value, width);
    }
  });
}

void Attention::attend(const Batch& batch, int64_t layer, PerToken all_queries, float* out,
                       bool only_outputs) const {
  const std::vector<Queries> tasks = divide_queries(batch, heads, only_outputs);
  parallel_for(tasks.size(), batch.threads, [&](int64_t index) {
    const auto [segment, number, start, stop, tiled] = tasks[index];
    const LayerCache& cache = *segment->layers[layer].cache;
    const int64_t exact_past = segment->past - cache.history.tokens;
    const int64_t stride = all_queries.width, out_stride = heads * width;
    Head head = head_of(cache, number / (heads / kv_heads));
    if (!sinks.empty()) head.sink = sinks[number];
    if (sees_whole_images && segment->is_image) head.image_end = exact_past + segment->count;
    const float* queries = all_queries[segment->first] + number * width;
    float* results = out + segment->first * out_stride + number * width;
    if (tiled)
      loops().attend_tile(head, exact_past + start, stop - start, queries + start * stride, stride,
                          results + start * out_stride, out_stride);
    for (int64_t token = start; token < stop; ++token) {
      float* result = results + token * out_stride;
      if (!tiled) loops().attend(head, exact_past + token, queries + token * stride, result);
      change_basis(cache, kValuesBack, head.number, result);
    }
  });
}

}  // namespace compress
