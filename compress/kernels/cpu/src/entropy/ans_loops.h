// The decoder's loops. Decoding all lanes at once is bound by gathering from the table.
#pragma once

#include "../simd.h"
#include "ans_layout.h"

namespace compress {
namespace {

void fill_contexts(int16_t level, const int8_t* across, int16_t last, int64_t columns,
                   uint8_t* __restrict out) {
  for (int64_t column = 0; column < columns; ++column) {
    const int16_t sum = level + across[column];
    out[column] = sum < 0 ? 0 : sum > last ? last : sum;
  }
}

// Stops short of the stream's end, and gives the number of symbols that it decoded.
int64_t decode_rounds(AnsReader& reader, const uint32_t* table, const uint8_t* contexts,
                      int64_t count, uint8_t* symbols) {
  constexpr int kVectors = kAnsLanes / kLanes;
  if (count < kAnsLanes) return 0;
  Words states[kVectors];
  memcpy(states, reader.states, sizeof states);
  // A round's indices are stored during the one before, so that their loads need not wait.
  alignas(64) uint32_t index[kAnsLanes];
  const auto point = [&](int v, int64_t at) {
    store(index + v * kLanes, load_bytes(contexts + at) << kAnsBits | states[v] % kAnsSlots);
  };
  UNROLL for (int v = 0; v < kVectors; ++v) point(v, v * kLanes);
  const uint8_t *next = reader.next, *end = reader.end;
  int64_t done = 0;
  for (; done + 2 * kAnsLanes <= count && end - next >= 2 * kAnsLanes; done += kAnsLanes)
    UNROLL for (int v = 0; v < kVectors; ++v) {
      asm("" : "+m"(index));  // Or the compiler takes them out of registers one by one.
      const int64_t at = done + v * kLanes;
      const Words slot = gather(table, index + v * kLanes);
      store_bytes(symbols + at, slot);
      const Words frequency = (slot >> kFrequencyShift) % kAnsSlots + 1;
      const Words state = frequency * (states[v] >> kAnsBits) + (slot >> kPlaceShift);
      const unsigned hungry = marks_below(state, kAnsLow);
      states[v] = (state < kAnsLow ? state << 16 : state) | spread(load_shorts(next), hungry);
      next += 2 * __builtin_popcount(hungry);
      point(v, at + kAnsLanes);
    }
  memcpy(reader.states, states, sizeof states);
  reader.next = next;
  return done;
}

template <class Word, bool Rotated>
void join_words(const uint8_t* const* given, int64_t count, uint8_t* __restrict data) {
  const uint8_t* planes[sizeof(Word)];
  memcpy(planes, given, sizeof planes);
  for (int64_t i = 0; i < count; ++i) {
    Word word = 0;
    for (size_t plane = 0; plane < sizeof(Word); ++plane)
      word |= Word(planes[plane][i]) << 8 * plane;
    if (Rotated) word = word >> 1 | word << (8 * sizeof(Word) - 1);
    store(data + i * sizeof(Word), word);
  }
}

void join_planes(const uint8_t* const* planes, int bits, bool rotated, int64_t count,
                 uint8_t* data) {
  const auto wide = rotated ? join_words<uint32_t, true> : join_words<uint32_t, false>;
  const auto narrow = rotated ? join_words<uint16_t, true> : join_words<uint16_t, false>;
  (bits == 32 ? wide : narrow)(planes, count, data);
}

}  // namespace
}  // namespace compress
