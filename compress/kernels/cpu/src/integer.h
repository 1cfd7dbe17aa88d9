// A weight of integer codes in groups, held in the layout of integer_layout.h.
#pragma once

#include <span>
#include <vector>

#include "input_layout.h"
#include "integer_layout.h"
#include "linear.h"

namespace compress {

// The tensors of the checkpoint. Each row of codes is a little-endian stream of bits.
struct StoredIntegers {
  uint8_t* codes;   // [rows, row_bytes]
  uint8_t* scales;  // [rows, groups], of the layout's type, or block headers, or tables
  uint8_t* zeros;   // [rows, groups], or null if symmetric
};

class IntegerLinear : public Linear {
 public:
  // `tolerance` decides which activations get 16 bits instead of 8: see round_token.
  // `factors` multiply the rows: there are none, one for all, or one for each.
  // A K-quant's `group` is its block.
  IntegerLinear(int64_t rows, int64_t columns, Code code, int64_t group, bool symmetric,
                float tolerance, ScaleType scale_type = ScaleType::float16,
                std::vector<float> factors = {});

  int64_t bytes() const { return layout.panels() * layout.panel_bytes(); }
  int64_t row_bytes() const { return divide_up(columns * layout.code().bits, 8); }
  int64_t groups() const { return divide_up(columns, group); }
  int stored_scale_bytes() const {
    const Code& code = layout.code();
    if (layout.table_entries()) return 2 * layout.table_entries();
    return layout.scale_bytes() * (1 + code.has_offsets) + code.fields() * code.field_bits / 8;
  }

  // Fills `memory`, which has bytes() bytes and must outlive this object.
  void pack(const StoredIntegers& from, uint8_t* memory, int threads);
  void unpack(const StoredIntegers& to, int threads) const;

  void multiply(const float* x, int64_t tokens, float* y, int64_t y_stride,
                int threads) const override;
  void decode_row(int64_t row, float* values) const override;

  bool rounds_inputs_like(const IntegerLinear& other) const;
  // Whether inputs that a scheme rounds like this can be multiplied as integers.
  bool takes(const Rounding& rounding) const;
  // The product with weights that round their inputs alike, as if stacked into one. With a
  // `rounding`, which all must take, the inputs are rounded that way instead.
  static void multiply_stacked(std::span<const IntegerLinear* const> weights, const float* x,
                               int64_t tokens, float* y, int64_t y_stride, int threads,
                               const Rounding* rounding = nullptr);

  const IntegerLayout layout;
  const int64_t group;
  const float tolerance;

 private:
  uint8_t* header_of(int64_t row, int64_t segment) const;
  uint8_t* table_of(int64_t row) const;
  void pack_table(const uint8_t* halves, int64_t row);
  float factor_of(int64_t row) const;

  std::vector<float> factors_;
  uint8_t* memory_ = nullptr;
};

// One row of formats/ternary.py's codes, as those of symmetric 2-bit integers.
void ternary_to_two_bits(const uint8_t* fractions, int64_t columns, uint8_t* codes);

}  // namespace compress
