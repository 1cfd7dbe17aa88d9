// The encoder's inner loops, of which each instruction set has its own.
#pragma once

#include <cstdint>

#include "../decoder/cache_layout.h"

namespace compress {

enum class Nonlinearity { gelu, gelu_tanh, relu, silu };

// One head of one sequence. Every query attends to every key.
struct EncoderHead {
  const float* queries;  // [tokens, width], with rows `stride` apart
  const float* keys;     // [key_count, width]
  const float* values;   // [key_count, width]
  float* out;            // [tokens, width], with rows `out_stride` apart
  int64_t stride, out_stride, key_count;
  int width;
  float scale;
  // If not null, bias[positions[query], positions[key]] is added to each score.
  const float* bias;
  const int32_t* positions;
  int64_t bias_stride;
  float* received;  // If not null, each key's attention from these queries is added to it.
};

// One head of a decoder's cache, for a lone query.
struct CachedHead {
  uint8_t *keys, *values;  // [count, width]
  CacheType type;
  int64_t count;
  int width;  // A multiple of 16.
  float scale;
  const float* bias;  // [count], added to the scores, or null
};

// The floats of working memory that `attend` needs.
constexpr int64_t attention_work(int64_t keys, int width) { return 32 * (keys + 2 * width); }

struct EncoderLoops {
  // A layer norm. It may be in place.
  void (*normalise)(const float* x, const float* weight, const float* bias, float eps,
                    int64_t count, float* out);
  // sum += x * gains, where no `gains` are 1.
  void (*add)(float* sum, const float* x, const float* gains, int64_t count);
  void (*activate)(Nonlinearity, float* x, int64_t count);
  // For `count` queries from `first` on. `work` is aligned to 64 bytes.
  void (*attend)(const EncoderHead&, int64_t first, int64_t count, float* work);
  // `work` has 16 floats more than there are keys.
  void (*attend_cached)(const CachedHead&, const float* query, float* work, float* out);
  // sums[count] = weights[count, columns] x[columns], exactly.
  void (*multiply_exactly)(const int8_t* weights, int64_t count, int64_t columns, const int16_t* x,
                           int32_t* sums);
};

}  // namespace compress
