// Compiled once for each instruction set, with ISA set to its name.
#include "attention_loops.h"
#include "elementwise_loops.h"
#include "level_loops.h"
#include "recurrent_loops.h"

namespace compress::decoder_loops {

extern const DecoderLoops ISA;
const DecoderLoops ISA = {normalise, rotate,    change_basis, gate,        gate_clamped,   convolve,
                          scan,      store_row, attend,       attend_tile, round_to_levels};

}  // namespace compress::decoder_loops
