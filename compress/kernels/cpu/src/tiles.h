// A weight in the layout of tile_layout.h. Its activations are not rounded.
#pragma once

#include <span>

#include "linear.h"
#include "tile_layout.h"

namespace compress {

// A weight that is multiplied four rows at a time, with FP32 activations.
class TiledLinear : public Linear {
 public:
  using Linear::Linear;
  void multiply(const float* x, int64_t tokens, float* y, int64_t y_stride,
                int threads) const override;

 protected:
  // As Isa::multiply_tiles. This one rebuilds the rows by decode_row.
  virtual void multiply_rows(int64_t row, const float* x, int64_t x_stride, int tokens, float* y,
                             int64_t y_stride) const;
};

class TileLinear : public TiledLinear {
 public:
  using Memory = std::span<const uint8_t>;

  // Decoders read whole tiles, and so up to this many bytes past the last row. They must be zeros.
  // Plain floats in rows of whole tiles need none.
  static constexpr int kSlack = 64;

  // The memory must outlive this object.
  TileLinear(Leaf leaf, int64_t rows, int64_t columns, int64_t group, int64_t scale_rows,
             Memory codes, Memory scales);

  void decode_row(int64_t row, float* values) const override;
  const Tiles& tiles() const { return tiles_; }

 private:
  void multiply_rows(int64_t row, const float* x, int64_t x_stride, int tokens, float* y,
                     int64_t y_stride) const override;

  Tiles tiles_;
};

}  // namespace compress
