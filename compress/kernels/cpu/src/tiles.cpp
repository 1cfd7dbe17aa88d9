#include "tiles.h"

#include <algorithm>

#include "isa.h"
#include "threads.h"

namespace compress {
namespace {

struct Sizes {
  int code_bits, group_bytes;
};

// By Leaf.
constexpr Sizes kSizes[] = {{32, 0}, {16, 0},  {16, 0}, {8, 4}, {4, 2}, {2, 8}, {3, 16},
                            {4, 32}, {12, 16}, {8, 4},  {2, 4}, {3, 6}, {4, 8}, {2, 4},
                            {3, 4},  {4, 4},   {5, 4},  {6, 4}, {7, 4}, {8, 4}};

}  // namespace

TileLinear::TileLinear(Leaf leaf, int64_t rows, int64_t columns, int64_t group, int64_t scale_rows,
                       Memory codes, Memory scales)
    : TiledLinear(rows, columns) {
  if (group >= columns) group = divide_up(columns, kTileColumns) * kTileColumns;
  require(group > 0 && group % kTileColumns == 0, "the group size must be a multiple of 16");
  require(scale_rows > 0 && scale_rows <= rows, "bad number of rows to a scale");
  const Sizes sizes = kSizes[int(leaf)];
  const int64_t row_bytes = leaf == Leaf::windowed ? divide_up(columns, 16) * 24
                                                   : divide_up(columns * sizes.code_bits, 8);
  const int64_t scale_bytes = divide_up(columns, group) * sizes.group_bytes;
  const int slack = sizes.code_bits >= 16 && columns % kTileColumns == 0 ? 0 : kSlack;
  require(int64_t(codes.size()) >= rows * row_bytes + slack, "there are too few codes");
  require(int64_t(scales.size()) >= divide_up(rows, scale_rows) * scale_bytes, "too few scales");
  tiles_ = {leaf,      rows,        columns,      group,        scale_rows,
            row_bytes, scale_bytes, codes.data(), scales.data()};
}

void TileLinear::decode_row(int64_t row, float* values) const {
  current_isa().decode_tile_row(tiles_, row, values);
}

void TileLinear::multiply_rows(int64_t row, const float* x, int64_t x_stride, int tokens, float* y,
                               int64_t y_stride) const {
  current_isa().multiply_tiles(tiles_, row, x, x_stride, tokens, y, y_stride);
}

void TiledLinear::multiply_rows(int64_t row, const float* x, int64_t x_stride, int tokens, float* y,
                                int64_t y_stride) const {
  const int64_t count = smaller(kTileRows, rows - row);
  const Temporary rebuilt(count * x_stride);
  for (int64_t r = 0; r < count; ++r) {
    decode_row(row + r, rebuilt.data + r * x_stride);
    std::fill(rebuilt.data + r * x_stride + columns, rebuilt.data + (r + 1) * x_stride, 0.0f);
  }
  const auto* codes = reinterpret_cast<const uint8_t*>(rebuilt.data);
  const Tiles tiles{Leaf::float32, count, columns, x_stride, 1, 4 * x_stride, 0, codes, codes};
  current_isa().multiply_tiles(tiles, 0, x, x_stride, tokens, y, y_stride);
}

void TiledLinear::multiply(const float* x, int64_t tokens, float* y, int64_t y_stride,
                           int threads) const {
  // An odd number of cache lines, or a tile's tokens would evict each other.
  const int64_t stride = (divide_up(columns, kTileColumns) | 1) * kTileColumns;
  const int64_t tiles = divide_up(rows, kTileRows);
  in_passes(tokens, [&](int64_t start, int64_t count) {
    const Temporary padded(count * stride);
    parallel_for(divide_up(count, 8), threads, [&](int64_t task) {
      for (int64_t token = task * 8; token < smaller(task * 8 + 8, count); ++token) {
        float* to = padded.data + token * stride;
        std::fill(std::copy_n(x + (start + token) * columns, columns, to), to + stride, 0.0f);
      }
    });
    const int64_t runs = smaller(tiles, int64_t(threads) * (count == 1 ? 1 : 2));
    parallel_for(runs * divide_up(count, kTileBlockTokens), threads, [&](int64_t task) {
      const int64_t part = task % runs, first = task / runs * kTileBlockTokens;
      for (int64_t tile = tiles * part / runs; tile < tiles * (part + 1) / runs; ++tile)
        multiply_rows(tile * kTileRows, padded.data + first * stride, stride,
                      smaller(kTileBlockTokens, count - first),
                      y + (start + first) * y_stride + tile * kTileRows, y_stride);
    });
  });
}

}  // namespace compress
