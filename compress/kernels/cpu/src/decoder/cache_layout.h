// Keys and values as attention reads them. formats/cache.py defines what the numbers mean.
#pragma once

#include <cstdint>

namespace compress {

constexpr int kMaxHeadWidth = 576;  // DeepSeek's latent, with its rotated part.

// How a row holds its values. The first three are also the types of a cache's exact part.
enum class CacheType { float32, bfloat16, float16, int8, float8, table, sparse };

// Keys or values, one a row: (code's level * scale + offset) * channel scale + channel offset.
// Factors are FP16, and any may be null.
struct Rows {
  CacheType type;
  const uint8_t* codes;
  int64_t row_bytes;
  int bits = 0;                   // Of a table's codes.
  const float* levels = nullptr;  // [heads, 16], which repeat after 2^bits.
  int groups = 1;
  const uint16_t *scales = nullptr, *offsets = nullptr;                  // [rows, groups]
  const uint8_t* exponents = nullptr;  // Scales, as powers of two.
  const uint16_t *channel_scales = nullptr, *channel_offsets = nullptr;  // [heads, width]
  const uint8_t* byte_levels = nullptr;  // The levels as INT8, if they are whole numbers.
};

// Some tokens of one sequence. Head h has the rows from starts[h] to starts[h + 1].
struct Page {
  Rows keys, values;
  const int32_t* starts;
  int64_t first;  // The tokens before it.
};

// The packed part of one sequence, which comes before the exact part.
struct History {
  const Page* const* pages = nullptr;
  int64_t count = 0, tokens = 0;
};

constexpr float kHidden = -3e38f;  // A masked score. Unlike -inf, it can be taken from itself.

// One head's keys and values for one sequence. Positions count from the start of the exact part.
struct Head {
  void *keys, *values;  // The exact part, each [positions, width].
  CacheType type;
  int width;
  int64_t window;  // A query sees this many positions, up to its own.
  float scale, softcap;
  History history = {};
  int number = 0;        // Which of a page's heads it is.
  float sink = kHidden;  // The score of a key that has no value.
  // In an image, a tile's queries see all positions before this one, the later ones too.
  int64_t image_end = 0;
};

}  // namespace compress
