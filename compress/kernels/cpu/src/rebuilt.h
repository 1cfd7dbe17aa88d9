// Weights whose rows are rebuilt as they are multiplied. What they point to must outlive them.
#pragma once

#include <vector>

#include "tiles.h"

namespace compress {

// Loads sparse and computes dense, as Flash-LLM does.
class MaskedLinear : public TiledLinear {
 public:
  MaskedLinear(const Linear& values, int64_t columns, std::span<const uint8_t> bitmaps);
  void decode_row(int64_t row, float* out) const override;

 private:
  void multiply_rows(int64_t row, const float* x, int64_t x_stride, int tokens, float* y,
                     int64_t y_stride) const override;

  const Linear& values_;
  const uint8_t* const bitmaps_;
  const TileLinear* two_of_four_;  // The values, if the quicker way is open.
};

class StackLinear : public TiledLinear {
 public:
  // Each level points at its first row.
  StackLinear(int64_t rows, int64_t columns, std::vector<SignedRow> levels)
      : TiledLinear(rows, columns), levels_(std::move(levels)) {}
  void decode_row(int64_t row, float* out) const override;

 private:
  const std::vector<SignedRow> levels_;
};

}  // namespace compress
