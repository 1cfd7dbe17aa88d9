// Interleaved rANS (Duda, 2013; Giesen, 2014), with a table of frequencies for each context.
//
// A stream is the states of its lanes, then 16-bit words. Symbol i belongs to lane i % lanes, and
// lanes take their words in turn from the one stream, so a vector of them needs a single read.
#pragma once

#include <cstdint>

namespace compress {

constexpr int kAnsBits = 12, kAnsSlots = 1 << kAnsBits, kAnsLanes = 64;
constexpr uint32_t kAnsLow = 1 << 16;  // Every state starts and ends at this, and is never less.

// A slot of the decoder's table: its symbol, its frequency less one, and its place in that.
constexpr int kFrequencyShift = 8, kPlaceShift = 20;

struct AnsReader {
  uint32_t states[kAnsLanes];
  const uint8_t *next, *end;
};

}  // namespace compress
