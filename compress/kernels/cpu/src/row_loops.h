// Weights whose rows are rebuilt before they are multiplied, and the quicker way for 2:4.
#pragma once

#include "tile_loops.h"

namespace compress {
namespace {

// The marks of kLanes columns.
ALWAYS_INLINE unsigned marks_at(const uint8_t* bitmap, int64_t column) {
  if (kLanes == 16) return load<uint16_t>(bitmap + column / 8);
  return bitmap[column / 8] >> column % 8 & ((1 << kLanes) - 1);
}

// Puts `values` where the bitmap marks, and zeros between. It reads a vector past the last value.
void spread_row(const float* values, const uint8_t* bitmap, int64_t columns, float* out) {
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
    const unsigned marks = marks_at(bitmap, column);
    store(out + column, spread(load<Words>(values), marks));
    values += __builtin_popcount(marks);
  }
  for (; column < columns; ++column)
    out[column] = bitmap[column / 8] >> column % 8 & 1 ? *values++ : 0;
}

// By four marks: the place of the first that is set, and two bits up, that of the second.
constexpr uint8_t kPlaces[16] = {0, 0, 0, 4, 0, 8, 9, 0, 0, 12, 13, 0, 14, 0, 0, 0};

// One token's product with four rows of a 2:4 weight, whose columns are a multiple of 32. Each
// value picks its input from registers, so there is no work for the zeros.
void multiply_two_of_four(const Tiles& values, const uint8_t* bitmaps, int64_t row, const float* x,
                          float* y) {
  const Words run = lane_numbers() / 2 * 4, second = lane_numbers() % 2 * 2;
  const uint8_t* marks[kTileRows];
  UNROLL for (int r = 0; r < kTileRows; ++r)
    marks[r] = bitmaps + smaller(row + r, values.rows - 1) * (values.columns / 4);
  with_decoder(values.leaf, [&](auto decoder) {
    Floats sums[kTileRows] = {};
    decode_tiles<decltype(decoder), kTileRows>(
        values, row, 0, values.columns, [&](int r, uint64_t at, Floats v) {
          if (r == 0 && at % 16 == 0) __builtin_prefetch(marks[0] + 2 * values.columns + at, 0, 2);
          const Words all = splat<Words>(load<uint32_t>(marks[r] + at / 16 * 4));
          const Words own = all >> (run + uint32_t(kLanes < 16 ? at % 16 * 2 : 0));
          sums[r] += v * pick_of_four(x + 2 * at, look_up_bytes(kPlaces, own & 15) >> second);
        });
    for (int r = 0; r < smaller(kTileRows, values.rows - row); ++r) y[r] = sum_of(sums[r]);
  });
}

void add_signed_row(const SignedRow& level, int64_t columns, float* out) {
  const auto widen = [](uint16_t bits) {
    const uint32_t wide = uint32_t(bits) << 16;
    return load<float>(&wide);
  };
  int64_t column = 0;
  for (; column + kLanes <= columns; column += kLanes) {
    Floats size{};
    for (int k = 0; k < level.rank; ++k)
      size +=
          widen(level.left[k]) * (Floats)(load_shorts(level.right + k * columns + column) << 16);
    const Words signs = splat<Words>(marks_at(level.signs, column)) >> lane_numbers() << 31;
    store(out + column, load<Floats>(out + column) + (Floats)((Words)size ^ signs));
  }
  for (; column < columns; ++column) {
    float size = 0;
    for (int k = 0; k < level.rank; ++k)
      size += widen(level.left[k]) * widen(level.right[k * columns + column]);
    out[column] += level.signs[column / 8] >> column % 8 & 1 ? -size : size;
  }
}

}  // namespace
}  // namespace compress
