// The inner loops, compiled once for each instruction set and chosen at run time.
#pragma once

#include "entropy/ans_layout.h"
#include "input_layout.h"
#include "integer_layout.h"
#include "moments.h"
#include "sweep_layout.h"
#include "tile_layout.h"
#include "trellis_layout.h"

namespace compress {

struct DecoderLoops;

struct Isa {
  const char* name;
  const DecoderLoops* decoder;
  void (*round_token)(const float* x, const IntegerLayout&, float tolerance, const RoundedInputs&,
                      int64_t token);
  // sums[tokens, 64] += the panel's product with the tokens from `first` on.
  void (*multiply_panel)(const IntegerLayout&, const uint8_t* panel, const RoundedInputs&,
                         int64_t first, int tokens, float* sums);

  // y[tokens, 4] = the product with the rows from `row` on. x is padded with zeros to whole tiles.
  void (*multiply_tiles)(const Tiles&, int64_t row, const float* x, int64_t x_stride, int tokens,
                         float* y, int64_t y_stride);
  void (*decode_tile_row)(const Tiles&, int64_t row, float* values);

  void (*hadamard)(float* x, int64_t count, int64_t block);
  void (*round_to_floats)(const float* x, int64_t columns, const Rounding&, float* work,
                          float* out);
  void (*round_to_bytes)(const float* x, const IntegerLayout&, const Rounding&, float* work,
                         const RoundedInputs&, int64_t token);

  void (*round_channels)(const float* x, int64_t stride, int tokens, int channels, ChannelTile&);
  // sums[count, 64] += the products of `count` channels from `first` on with a panel of channels.
  void (*multiply_channels)(const ChannelTile* panel, int64_t segments, const RoundedInputs&,
                            int64_t first, int count, float* sums);

  int64_t (*read_through)(const uint8_t* memory, int64_t count);
  int64_t (*multiply_bytes)(int64_t rounds);

  void (*spread_row)(const float* values, const uint8_t* bitmap, int64_t columns, float* out);
  void (*multiply_two_of_four)(const Tiles& values, const uint8_t* bitmaps, int64_t row,
                               const float* x, float* y);
  void (*add_signed_row)(const SignedRow&, int64_t columns, float* out);

  void (*fill_contexts)(int16_t level, const int8_t* across, int16_t last, int64_t columns,
                        uint8_t* out);
  int64_t (*decode_rounds)(AnsReader&, const uint32_t* table, const uint8_t* contexts,
                           int64_t count, uint8_t* symbols);
  // Makes numbers of 16 or 32 bits from the planes of their bytes.
  void (*join_planes)(const uint8_t* const* planes, int bits, bool rotated, int64_t count,
                      uint8_t* data);

  // For the rows from `first`, a multiple of 16, up to `stop`.
  void (*best_paths)(const Paths&, int64_t first, int64_t stop);
  void (*try_candidates)(const Trials&, int64_t first, int64_t stop);

  const struct EncoderLoops* encoder;
  const struct WideLoops* wide;
};

// Those that this CPU can run, fastest first, ending in a null.
const Isa* const* supported_isas();

const Isa& current_isa();
void use_isa(const char* name);

}  // namespace compress
