// The product of 8-bit integer weights with activations of 8 or 16 bits, on x86 without VNNI.
#pragma once

#include "integer_layout.h"

namespace compress {

// One segment of one token. The sum of a value and a level fits in 16 bits.
struct alignas(64) WideToken {
  int32_t even[kMaxSegment / 4], odd[kMaxSegment / 4];
  uint32_t own;  // The sum of x0 x1.
  float step;
};

// Both are null where the instruction set has a better way.
struct WideLoops {
  // Fills the token's part of wide[segments, x.tokens]. A second plane must be round_token's,
  // whose step is 1/253 of the first's.
  void (*widen_token)(const IntegerLayout&, const RoundedInputs& x, int64_t token, WideToken* wide);
  // As Isa::multiply_panel, for plain 8-bit codes. Segments are `stride` tokens apart.
  void (*multiply_panel)(const IntegerLayout&, const uint8_t* panel, const WideToken* first,
                         int64_t stride, int tokens, float* sums);
};

}  // namespace compress
