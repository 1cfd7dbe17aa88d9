// 4-bit rows, where vectors are too short for a table of floats. A lone query meets them in 16-bit
// integers, since widening each level to a float would take longer than reading a 16-bit cache.
//
// The query and the softmax's weights are rounded to 14 and 15 bits. A 16-bit lane has four codes,
// so both the query and the sums of values are kept in the order of those: see `place_of`.
#pragma once

#include "../simd.h"
#include "cache_layout.h"

namespace compress::decoder_loops {
namespace {

constexpr int kNibbleColumns = 8 * kLanes;  // The codes in a vector.

ALWAYS_INLINE bool has_nibbles(const Rows& rows, int width) {
  return kLanes == 8 && rows.type == CacheType::table && rows.bits == 4 && rows.byte_levels &&
         rows.groups == 1 && !rows.offsets && !rows.exponents && !rows.channel_scales &&
         width % kNibbleColumns == 0;
}

// Where a column is, if each vector has `lanes` columns that lie four apart.
ALWAYS_INLINE int place_of(unsigned column, unsigned lanes) {
  return column / (4 * lanes) * 4 * lanes + column % 4 * lanes + column / 4 % lanes;
}

class NibbleLevels {
 public:
  ALWAYS_INLINE NibbleLevels(const Rows& rows, int head) {
    for (int code = 0; code < 16; ++code) table_[code] = rows.byte_levels[16 * head + code] ^ 0x80;
  }

  // Calls use(k, the levels plus 128 of each 16-bit lane's code k).
  template <class Use>
  ALWAYS_INLINE void for_each(Words codes, Use use) const {
    UNROLL for (int k = 0; k < 2; ++k) {
      const auto pair = (WrappingShorts)look_up_bytes(table_, codes >> 4 * k & 0x0F0F0F0Fu);
      use(k, (Ints)(pair & 0xFF));
      use(k + 2, (Ints)(pair >> 8));
    }
  }

 private:
  uint8_t table_[16];
};

// Gives out[count, width] in one pass, for a tile of queries.
ALWAYS_INLINE void widen_nibbles(const Rows& rows, int head, int64_t first, int count, int width,
                                 float* out) {
  uint8_t table[16];
  memcpy(table, rows.byte_levels + 16 * head, sizeof table);
  constexpr int kRun = sizeof(Words);
  for (int i = 0; i < width; i += kRun) {
    Floats offsets[4] = {};
    for (int v = 0; rows.channel_offsets && v < 4; ++v)
      offsets[v] = load_halves(rows.channel_offsets + head * width + i + v * kLanes);
    for (int row = 0; row < count; ++row) {
      const Floats scale = rows.scales ? splat_half(rows.scales + first + row) : splat<Floats>(1.0f);
      const uint8_t* codes = rows.codes + ((first + row) * width + i) / 2;
      UNROLL for (int v = 0; v < 4; ++v) {
        // Each lane's code goes to its top byte, whose level then keeps its sign in the shift.
        const Words nibbles = splat<Words>(load<uint32_t>(codes + v * kLanes / 2));
        const Words top = nibbles << (28 - 4 * (lane_numbers() % 8)) >> 4 & 0x0F000000u;
        const Ints levels = (Ints)look_up_bytes(table, top) >> 24;
        store(out + row * width + i + v * kLanes, to_floats(levels) * scale + offsets[v]);
      }
    }
  }
}

struct RoundedQuery {
  alignas(64) int16_t values[kMaxHeadWidth];
  float step;
  int32_t sum = 0;

  void round(const float* query, int width) {
    Floats peak{}, poison{};
    for (int i = 0; i < width; i += kLanes) {
      peak = larger(peak, absolute(load<Floats>(query + i)));
      poison += 0 * load<Floats>(query + i);  // NaN if any value is not finite.
    }
    step = largest_of(peak) / 8191 + sum_of(poison);
    for (int i = 0; i < width; i += kLanes) {
      const Ints rounded = step > 1e-30f ? round_to_ints(load<Floats>(query + i) / step) : Ints{};
      UNROLL for (int lane = 0; lane < kLanes; ++lane)
        sum += values[place_of(i + lane, 2 * kLanes)] = rounded[lane];
    }
  }
};

// The lanes of products[key] add up to the query's product with that key's levels plus 128.
ALWAYS_INLINE void multiply_nibbles(const NibbleLevels& levels, const RoundedQuery& query,
                                    const uint8_t* keys, int count, int width, Ints* products) {
  UNROLL for (int key = 0; key < kLanes; ++key) products[key] = Ints{};
  for (int i = 0; i < width; i += kNibbleColumns)
    UNROLL for (int key = 0; key < kLanes; ++key) {
      const Words codes = load<Words>(keys + (smaller(key, count - 1) * width + i) / 2);
      levels.for_each(codes, [&](int k, Ints four) ALWAYS_INLINE_LAMBDA {
        products[key] = dot_shorts(products[key], four, load<Ints>(query.values + i + k * 2 * kLanes));
      });
    }
}

// sums += the levels of `count` rows, times their weights. Whole vectors of weights are read.
template <int MostRows>
void add_nibbles(const NibbleLevels levels, const uint8_t* values, const uint8_t* ahead,
                 const float* weights, int count, int width, float* sums) {
  Floats peak{}, poison{};
  for (int key = 0; key < count; key += kLanes) {
    peak = larger(peak, absolute(load<Floats>(weights + key)));
    poison += 0 * load<Floats>(weights + key);
  }
  const float step = largest_of(peak) / 32767 + sum_of(poison);
  const float inverse = step > 1e-30f ? 1 / step : 0;
  alignas(64) int16_t rounded[MostRows];
  Ints total{};
  for (int key = 0; key < count; key += kLanes) {
    const Ints each = round_to_ints(load<Floats>(weights + key) * inverse) << 16 >> 16;
    store(rounded + key, __builtin_convertvector(each, Halves));
    total += each;
  }
  const int row_bytes = width / 2;
  for (int i = 0; i < width; i += kNibbleColumns) {
    Ints parts[8];
    UNROLL for (Ints& part : parts) part = splat<Ints>(-128 * sum_of(total));
    for (int key = 0; key < count; key += 2) {  // The weight after the last is zero.
      const uint8_t* first = values + key * row_bytes + i / 2;
      const uint8_t* second = key + 1 < count ? first + row_bytes : first;
      __builtin_prefetch(ahead + key * row_bytes + i, 0, 2);
      const Ints pair = splat<Ints>(load<int32_t>(rounded + key));
      UNROLL for (int half = 0; half < 2; ++half) {
        const int at = half * 2 * kLanes;
        const Words codes = load_shorts(first + at) | load_shorts(second + at) << 16;
        levels.for_each(codes, [&](int k, Ints four) ALWAYS_INLINE_LAMBDA {
          parts[4 * half + k] = dot_shorts(parts[4 * half + k], four, pair);
        });
      }
    }
    UNROLL for (int v = 0; v < 8; ++v)
      store(sums + i + v * kLanes, load<Floats>(sums + i + v * kLanes) + to_floats(parts[v]) * step);
  }
}

}  // namespace
}  // namespace compress::decoder_loops
