// Compiled once for each instruction set, with ISA set to its name.
#include "isa.h"

#include "ceiling_loops.h"
#include "entropy/ans_loops.h"
#include "input_loops.h"
#include "integer_loops.h"
#include "moments_loops.h"
#include "row_loops.h"
#include "sweep_loops.h"
#include "trellis_loops.h"

namespace compress::encoder_loops {
extern const EncoderLoops ISA;
}
namespace compress::wide_loops {
extern const WideLoops ISA;
}

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

namespace compress::decoder_loops {
extern const DecoderLoops ISA;
}

namespace compress::isas {

extern const Isa ISA;
const Isa ISA = {NAME_OF(ISA), &decoder_loops::ISA, round_token, multiply_panel,
                 multiply_tiles, decode_tile_row, hadamard, round_to_floats, round_to_bytes,
                 round_channels, multiply_channels, read_through, multiply_bytes, spread_row,
                 multiply_two_of_four, add_signed_row, fill_contexts, decode_rounds, join_planes,
                 best_paths, try_candidates, &encoder_loops::ISA, &wide_loops::ISA};

}  // namespace compress::isas
