// Weights that are decoded to floats as they are multiplied. They keep the checkpoint's own layout:
// rows of codes one after another, and scales by row and group.
#pragma once

#include <cstdint>

namespace compress {

// Each has a decoder in tile_decoders.h.
enum class Leaf {
  float32,
  float16,
  bfloat16,
  float8,
  normal_float,
  table2,
  table3,
  table4,
  windowed,
  rf8,
  planes2,
  planes3,
  planes4,
  integer2,
  integer3,
  integer4,
  integer5,
  integer6,
  integer7,
  integer8
};

constexpr int kTileColumns = 16, kTileRows = 4, kTileBlockTokens = 48;

struct Tiles {
  Leaf leaf;
  int64_t rows, columns;
  int64_t group;       // Columns that share a scale: a multiple of 16.
  int64_t scale_rows;  // Rows that share their scales.
  int64_t row_bytes, scale_bytes;
  const uint8_t* codes;
  const uint8_t* scales;  // For a table leaf, each row's table.
};

// One level of a stack, for one row: signs, times left[rank] right[rank, columns] in BF16.
struct SignedRow {
  const uint8_t* signs;
  const uint16_t *left, *right;
  int rank;
};

}  // namespace compress
