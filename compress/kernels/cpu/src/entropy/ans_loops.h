// Decoding all lanes at once. It is bound by gathering from the table.
#pragma once

#include "../simd.h"
#include "ans_layout.h"

namespace compress {
namespace {

// Stops short of the stream's end, and gives the number of symbols that it decoded.
int64_t decode_rounds(AnsReader& reader, const uint32_t* table, const uint8_t* contexts,
                      int64_t count, uint8_t* symbols) {
  constexpr int kVectors = kAnsLanes / kLanes;
  Words states[kVectors];
  memcpy(states, reader.states, sizeof states);
  const uint8_t *next = reader.next, *end = reader.end;
  int64_t done = 0;
  for (; done + kAnsLanes <= count && end - next >= 2 * kAnsLanes; done += kAnsLanes) {
    alignas(64) uint32_t index[kAnsLanes];
    UNROLL for (int v = 0; v < kVectors; ++v)
      store(index + v * kLanes,
            load_bytes(contexts + done + v * kLanes) << kAnsBits | states[v] % kAnsSlots);
    asm("" : "+m"(index));  // Or the compiler takes them out of registers one by one.
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t at = done + v * kLanes;
      const Words slot = gather(table, index + v * kLanes);
      store_bytes(symbols + at, slot);
      const Words frequency = (slot >> kFrequencyShift) % kAnsSlots + 1;
      const Words state = frequency * (states[v] >> kAnsBits) + (slot >> kPlaceShift);
      const unsigned hungry = marks_below(state, kAnsLow);
      states[v] = (state < kAnsLow ? state << 16 : state) | spread(load_shorts(next), hungry);
      next += 2 * __builtin_popcount(hungry);
    }
  }
  memcpy(reader.states, states, sizeof states);
  reader.next = next;
  return done;
}

}  // namespace
}  // namespace compress
