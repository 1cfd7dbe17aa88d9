// The product of 8-bit integer weights with activations of 8 or 16 bits, on x86 without VNNI.
#pragma once

#include "integer_layout.h"

namespace compress {

struct WideLoops {
  // As Isa::multiply_panel, for plain 8-bit codes. A second plane must be round_token's, whose
  // step is 1/253 of the first's. It is null where the instruction set has a better way.
  void (*multiply_panel)(const IntegerLayout&, const uint8_t* panel, const RoundedInputs&,
                         int64_t first, int tokens, float* sums);
};

}  // namespace compress
