// The product of decoded weights (tile_decoders.h) with FP32 activations, four rows at a time.
//
// One token is bound by memory, or for narrow codes by decoding: weights go from the decoder to the
// sums. Many tokens are bound by arithmetic: a stretch of the rows is decoded once, stays in L1,
// and meets a register tile of tokens at a time. Both add in the same order.
#pragma once

#include "tile_decoders.h"

namespace compress {
namespace {

constexpr int kStretch = 512, kFloatTokens = kRegisters == 32 ? 6 : 2;

// Calls use(row, column, weights) for columns [start, stop). Rows past the end repeat the last.
template <class Decoder, int Rows, class Use>
ALWAYS_INLINE void decode_tiles(const Tiles& w, int64_t first, int64_t start, int64_t stop,
                                Use use) {
  const uint8_t *codes[Rows], *scales[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) {
    const uint32_t row = smaller(first + r, w.rows - 1);
    codes[r] = w.codes + row * w.row_bytes;
    scales[r] = w.scales + row / uint32_t(w.scale_rows) * w.scale_bytes;
  }
  // The rows that come next are prefetched as one straight stream.
  const uintptr_t ahead = uintptr_t(codes[0]) + 2 * Rows * w.row_bytes;
  constexpr int kStepBytes = Rows * Decoder::kBits * kTileColumns / 8;
  const int64_t width = w.group;
  for (int64_t group = start ? start / width : 0, column = start; column < stop; ++group) {
    Decoder decoders[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) decoders[r].open(scales[r], group);
    for (const int64_t end = smaller((group + 1) * width, stop); column < end;
         column += kTileColumns) {
      const uintptr_t next = ahead + uint64_t(column) / kTileColumns * kStepBytes;
      UNROLL for (int line = 0; line < kStepBytes; line += 64)
        __builtin_prefetch((void*)(next + line), 0, 2);
      const int64_t whole = column & -kTileColumns;  // So that the compiler knows it too.
      UNROLL for (int part = 0; part < kTileColumns; part += kLanes) {
        UNROLL for (int r = 0; r < Rows; ++r)
          use(r, whole + part, decoders[r](codes[r], whole + part));
      }
    }
  }
}

// Fills values[rows, kStretch] for kTileRows rows.
void decode_stretch(const Tiles& w, int64_t row, int64_t start, int64_t stop, float* values) {
  with_decoder(w.leaf, [&](auto decoder) {
    decode_tiles<decltype(decoder), kTileRows>(
        w, row, start, stop,
        [=](int r, int64_t at, Floats v) { store(values + r * kStretch + (at - start), v); });
  });
}

void decode_tile_row(const Tiles& w, int64_t row, float* values) {
  const int64_t columns = w.columns;
  with_decoder(w.leaf, [&](auto decoder) {
    decode_tiles<decltype(decoder), 1>(w, row, 0, columns, [=](int, int64_t at, Floats v) {
      if (at + kLanes <= columns)
        store(values + at, v);
      else
        for (int lane = 0; at + lane < columns; ++lane) values[at + lane] = v[lane];
    });
  });
}

template <int Tokens>
ALWAYS_INLINE void add_stretch(const float* weights, const float* x, int64_t x_stride, int count,
                               Floats (*sums)[kTileRows]) {
  Floats tile[Tokens][kTileRows];
  UNROLL for (int t = 0; t < Tokens; ++t) {
    UNROLL for (int r = 0; r < kTileRows; ++r) tile[t][r] = sums[t][r];
  }
  for (int i = 0; i < count; i += kLanes) {
    Floats w[kTileRows];
    UNROLL for (int r = 0; r < kTileRows; ++r) w[r] = load<Floats>(weights + r * kStretch + i);
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const Floats inputs = load<Floats>(x + t * x_stride + i);
      UNROLL for (int r = 0; r < kTileRows; ++r) tile[t][r] += w[r] * inputs;
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t) {
    UNROLL for (int r = 0; r < kTileRows; ++r) sums[t][r] = tile[t][r];
  }
}

void multiply_tiles(const Tiles& w, int64_t row, const float* x, int64_t x_stride, int tokens,
                    float* y, int64_t y_stride) {
  Floats sums[kTileBlockTokens][kTileRows];
  if (tokens == 1) {
    with_decoder(w.leaf, [&](auto decoder) {
      Floats tile[kTileRows] = {};
      decode_tiles<decltype(decoder), kTileRows>(
          w, row, 0, w.columns,
          [&](int r, int64_t at, Floats v) { tile[r] += v * load<Floats>(x + at); });
      UNROLL for (int r = 0; r < kTileRows; ++r) sums[0][r] = tile[r];
    });
  } else {
    memset(sums, 0, tokens * sizeof sums[0]);
    alignas(64) float weights[kTileRows * kStretch];
    for (int64_t start = 0; start < w.columns; start += kStretch) {
      const int count =
          smaller(kStretch, divide_up(w.columns - start, kTileColumns) * kTileColumns);
      decode_stretch(w, row, start, start + count, weights);
      for (int t = 0; t < tokens; t += kFloatTokens)
        with_constant<1, kFloatTokens>(smaller(kFloatTokens, tokens - t), [&](auto tile) {
          add_stretch<tile.value>(weights, x + t * x_stride + start, x_stride, count, sums + t);
        });
    }
  }
  for (int t = 0, rows = smaller(kTileRows, w.rows - row); t < tokens; ++t)
    for (int r = 0; r < rows; ++r) y[t * y_stride + r] = sum_of(sums[t][r]);
}

}  // namespace
}  // namespace compress
