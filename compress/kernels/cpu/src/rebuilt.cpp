#include "rebuilt.h"

#include <bit>

#include "isa.h"

namespace compress {

MaskedLinear::MaskedLinear(const Linear& values, int64_t columns, std::span<const uint8_t> bitmaps)
    : TiledLinear(values.rows, columns),
      values_(values),
      bitmaps_(bitmaps.data()),
      two_of_four_(columns % 32 ? nullptr : dynamic_cast<const TileLinear*>(&values)) {
  const int64_t row_bytes = divide_up(columns, 8);
  require(int64_t(bitmaps.size()) == rows * row_bytes, "the mask has the wrong size");
  uint8_t marks_in[256], is_two_of_four[256], all = 1;
  for (unsigned byte = 0; byte < 256; ++byte) {
    marks_in[byte] = std::popcount(byte);
    is_two_of_four[byte] = std::popcount(byte & 15) == 2 && std::popcount(byte >> 4) == 2;
  }
  for (int64_t row = 0; row < rows; ++row) {
    int64_t count = 0;
    for (const uint8_t byte : bitmaps.subspan(row * row_bytes, row_bytes))
      count += marks_in[byte], all &= is_two_of_four[byte];
    require(count == values.columns, "the mask does not mark as many places as there are values");
  }
  if (!all) two_of_four_ = nullptr;
}

void MaskedLinear::decode_row(int64_t row, float* out) const {
  const Temporary kept(values_.columns + kTileColumns);
  values_.decode_row(row, kept.data);
  current_isa().spread_row(kept.data, bitmaps_ + row * divide_up(columns, 8), columns, out);
}

void MaskedLinear::multiply_rows(int64_t row, const float* x, int64_t x_stride, int tokens,
                                 float* y, int64_t y_stride) const {
  if (tokens == 1 && two_of_four_)
    current_isa().multiply_two_of_four(two_of_four_->tiles(), bitmaps_, row, x, y);
  else
    TiledLinear::multiply_rows(row, x, x_stride, tokens, y, y_stride);
}

void StackLinear::decode_row(int64_t row, float* out) const {
  std::fill_n(out, columns, 0.0f);
  for (SignedRow level : levels_) {
    level.signs += row * divide_up(columns, 8), level.left += row * level.rank;
    current_isa().add_signed_row(level, columns, out);
  }
}

}  // namespace compress
