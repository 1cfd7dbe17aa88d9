// Rounds the vectors of a KV cache to a table of levels. kernels/levels.py has the reference.
#pragma once

#include "../simd.h"
#include "loops.h"

namespace compress::decoder_loops {
namespace {

// Eight codes, each in a byte, as the low 8 * bits bits of a word.
ALWAYS_INLINE uint32_t packed(uint64_t codes, int bits) {
  codes = (codes & 0x00FF00FF00FF00FF) | (codes & 0xFF00FF00FF00FF00) >> (8 - bits);
  codes = (codes & 0x0000FFFF0000FFFF) | (codes & 0xFFFF0000FFFF0000) >> (16 - 2 * bits);
  return uint32_t(codes) | uint32_t(codes >> 32) << 4 * bits;
}

void round_to_levels(const LevelGrid& grid, const float* x, int width, uint8_t* codes,
                     float* moments) {
  const Table levels = load<Table>(grid.levels), edges = load<Table>(grid.upper_edges);
  Floats squares{}, overlaps{}, powers{};
  for (int at = 0; at < width; at += kLanes) squares += load<Floats>(x + at) * load<Floats>(x + at);
  const float energy = sum_of(squares) / width;
  const float gain = grid.deviation / __builtin_sqrtf(energy + 1e-12f);

  uint8_t bytes[kMaxHeadWidth], stream[kMaxHeadWidth / 2 + 4];
  for (int at = 0; at < width; at += kLanes) {
    const Floats values = load<Floats>(x + at);
    Words code{};
    for (uint32_t step = 1 << (grid.bits - 1); step; step /= 2)
      code += (Words)(values * gain >= look_up(edges, code + (step - 1))) & step;
    const Floats rounded = look_up(levels, code);
    overlaps += values * rounded;
    powers += rounded * rounded;
    store_bytes(bytes + at, code);
  }
  for (int at = 0; at < width; at += 8)
    store(stream + at / 8 * grid.bits, packed(load<uint64_t>(bytes + at), grid.bits));
  memcpy(codes, stream, width / 8 * grid.bits);
  moments[0] = energy;
  moments[1] = sum_of(overlaps) / width;
  moments[2] = sum_of(powers) / width;
}

}  // namespace
}  // namespace compress::decoder_loops
