// The trellis of formats/trellis.py, and the search for a path through it.
#pragma once

#include "scalar.h"

namespace compress {

constexpr int kStates = 16, kPathSteps = 32, kFewestTrellisBits = 2, kMostTrellisBits = 5;

// Levels are held with this added, so that they are bytes below 128.
constexpr int kTrellisZero = 64;

constexpr struct TrellisTables {
  uint8_t turns[kStates] = {};
  uint8_t levels[kMostTrellisBits + 1][2 << kMostTrellisBits] = {};  // By the bits of a code.
  uint8_t by_parity[kMostTrellisBits + 1][2][1 << kMostTrellisBits] = {};  // The even and odd ones.

  constexpr TrellisTables() {
    constexpr uint8_t upper[] = {
        7,  21, 37, 63,                                                  //
        3,  8,  14, 20, 26, 35, 46, 63,                                  //
        1,  3,  6,  8,  10, 13, 15, 18, 21, 24, 28, 32, 37, 43, 51, 63,  //
        1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15, 16,
        17, 19, 21, 23, 25, 27, 29, 31, 33, 36, 39, 42, 46, 51, 56, 63};
    for (int state = 0; state < kStates; ++state)
      turns[state] = ((state ^ state >> 3) & 1) << 1 | (state >> 1 & 1);
    for (int bits = kFewestTrellisBits; bits <= kMostTrellisBits; ++bits)
      for (int half = 1 << bits, i = 0; i < half; ++i) {
        levels[bits][half + i] = kTrellisZero + upper[half - 4 + i];
        levels[bits][half - 1 - i] = kTrellisZero - upper[half - 4 + i];
      }
    for (int bits = kFewestTrellisBits; bits <= kMostTrellisBits; ++bits)
      for (int i = 0; i < 2 << bits; ++i) by_parity[bits][i % 2][i / 2] = levels[bits][i];
  }
} kTrellis;

// kernels/viterbi.py says what these are.
struct Paths {
  const float *targets, *feedback, *weights;
  uint8_t* codes;
  float *levels, *losses;
  int64_t rows;
  int steps, bits;
};

}  // namespace compress
