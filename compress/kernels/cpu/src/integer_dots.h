// How the products of codes with bytes are summed, which depends on the instruction set.
//
// Without VNNI, x86 multiplies bytes into 16-bit sums of pairs, and widening those takes a second
// multiplication. So the 16-bit sums go on for a run of chunks, and are widened once. They start
// from minus the zero's share and may wrap around on the way: only the end has to fit, which
// doubles the run. A K-quant's integer scales are the factors of that widening, and cost nothing.
#pragma once

#include "integer_layout.h"
#include "simd.h"

namespace compress {
namespace {

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kHasNarrowSums = true;
#else
constexpr bool kHasNarrowSums = false;
#endif

typedef uint16_t WrappingShorts __attribute__((vector_size(kLanes * 4)));

// Codes with the same Dot share their loops over many tokens.
struct Dot {
  bool narrow, full_bytes;
  int run;    // The chunks that are summed before they are widened or scaled. 0 is all.
  int group;  // The chunks that share an integer scale, or 0.
  bool has_offsets;
};

constexpr Dot dot_of(Code code) {
  const int group = code.group / kChunkColumns;
  // A chunk adds eight products to each 16-bit sum, and 8 * 32 * 127 just fits.
  if (!kHasNarrowSums || code.reach() > 32)
    return {false, code.zero() == 128, group, group, code.has_offsets};
  int run = group ? group : kMaxSegment / kChunkColumns;
  while (run * code.reach() > 32) run /= 2;
  return {true, false, run, group, code.has_offsets};
}

// Adds to each lane the two products of its 16-bit halves.
ALWAYS_INLINE Ints dot_shorts(Ints sum, Ints a, Ints b) {
#if defined(__AVX512F__)
  return sum + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  const auto low = [](Ints x) { return (Ints)((Words)x << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

template <Dot D>
ALWAYS_INLINE Ints add_quad(Ints sum, Words levels, Ints x) {
#if defined(__AVX2__)
  if constexpr (D.narrow) {
#if defined(__AVX512F__)
    const auto pairs = (WrappingShorts)_mm512_maddubs_epi16((__m512i)levels, (__m512i)x);
#else
    const auto pairs = (WrappingShorts)_mm256_maddubs_epi16((__m256i)levels, (__m256i)x);
#endif
    WrappingShorts sums = (WrappingShorts)sum + pairs;
    asm("" : "+v"(sums));  // Or the compiler regroups the additions, and runs out of registers.
    return (Ints)sums;
  }
#endif
  return dot_bytes<D.full_bytes>(sum, levels, x);
}

// Adds a run's sums, times factors that field_as_factor made.
template <Dot D>
ALWAYS_INLINE Ints add_run(Ints total, Ints run, Ints factors) {
  return D.narrow ? dot_shorts(total, run, factors) : total + run * factors;
}

// One byte of each quad. With Signed, its low Bits are in two's complement.
template <Dot D, int Bits, bool Signed>
ALWAYS_INLINE Ints field_as_factor(Words quad, int byte) {
  if constexpr (Signed) quad <<= 8 - Bits;
#if defined(__AVX2__)
  if constexpr (D.narrow) {
    const Words places = (lane_numbers() % 4 * 4 + byte) * 0x10001u;
    const Words order = Signed ? places << 8 : places | 0x80008000u;
#if defined(__AVX512F__)
    const auto halves = (Shorts)_mm512_shuffle_epi8((__m512i)quad, (__m512i)order);
#else
    const auto halves = (Shorts)_mm256_shuffle_epi8((__m256i)quad, (__m256i)order);
#endif
    return (Ints)(Signed ? halves >> (16 - Bits) : halves);
  }
#endif
  return Signed ? (Ints)(quad << (24 - 8 * byte)) >> (32 - Bits) : (Ints)(quad >> 8 * byte & 0xFF);
}

// The sums of the first two and of the last two bytes of these chunks' quads.
struct HalfSums {
  int32_t low, high;
};

ALWAYS_INLINE HalfSums half_sums(const int8_t* bytes, int chunks) {
  constexpr uint64_t kEven = 0x00FF00FF00FF00FF;
  uint64_t sums = 0;
  ROLLED for (int at = 0; at < chunks * kChunkColumns; at += 8) {
    const uint64_t raised = load<uint64_t>(bytes + at) ^ 0x8080808080808080;
    sums += (raised & kEven) + (raised >> 8 & kEven);
  }
  const uint32_t folded = sums + (sums >> 32);
  const int32_t raise = chunks * kChunkColumns / 2 * 128;
  return {int32_t(folded & 0xFFFF) - raise, int32_t(folded >> 16) - raise};
}

// What the weights' zeros or offsets need to know of one segment's bytes. With offsets, that is
// each group's sum in 16 bits, in the order 0, 2, 1, 3. Otherwise it is where each run's sums start.
template <Code C>
void write_terms(const int8_t* bytes, int chunks, int32_t* terms) {
  constexpr Dot kDot = dot_of(C);
  if constexpr (kDot.has_offsets) {
    for (int group = 0; group < chunks / kDot.group; ++group) {
      const HalfSums sums = half_sums(bytes + group * C.group, kDot.group);
      const int place = group / 4 * 4 + group % 2 * 2 + group / 2 % 2;
      store(reinterpret_cast<char*>(terms) + 2 * place, int16_t(sums.low + sums.high));
    }
  } else if constexpr (kDot.run != 0) {
    constexpr int kFactor = kDotBias<kDot.full_bytes> - C.zero();
    for (int first = 0; first < chunks; first += kDot.run) {
      const auto [low, high] =
          half_sums(bytes + first * kChunkColumns, smaller(kDot.run, chunks - first));
      *terms++ = kDot.narrow ? (kFactor * low & 0xFFFF) | uint32_t(kFactor * high) << 16
                             : kFactor * (low + high);
    }
  }
}

// Writes the terms of all that one token was rounded to.
void write_token_terms(const IntegerLayout& layout, const RoundedInputs& x, int64_t token) {
  with_code(layout, [&]<Code C>() {
    for (int64_t index = 0, count = layout.segments(); index < count; ++index)
      for (int64_t at = index * x.tokens + token; at < 2 * x.plane; at += x.plane)
        if (at < x.plane || x.segments[at].step != 0)
          write_terms<C>(x.bytes + at * layout.segment, layout.chunks_in(index),
                         x.terms + at * layout.segment_chunks());
  });
}

}  // namespace
}  // namespace compress
