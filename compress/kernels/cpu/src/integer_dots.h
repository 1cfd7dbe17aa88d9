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

// Whether an instruction gives bytes the signs of others, and the sums are narrow.
constexpr bool kMovesSigns = kHasNarrowSums && kLanes == 8;

// Codes with the same Dot share their loops over many tokens.
struct Dot {
  bool narrow, full_bytes;
  bool is_signed;  // The levels come as signed bytes, none of them -128.
  int run;    // The chunks that are summed before they are widened or scaled. 0 is all.
  int group;  // The chunks that share an integer scale, or 0.
  bool has_offsets;
};

constexpr Dot dot_of(Code code) {
  const int group = code.group / kChunkColumns;
  // A chunk adds eight products to each 16-bit sum, and 8 * 32 * 127 just fits.
  if (const bool full = code.zero() == 128; !kHasNarrowSums || code.reach() > 32)
    return {false, full, kMovesSigns && full && code.bits < 8, group, group, code.has_offsets};
  int run = group ? group : kMaxSegment / kChunkColumns;
  while (run * code.reach() > 32) run /= 2;
  return {true, false, false, run, group, code.has_offsets};
}

// A run's sums. They keep their own type, or GCC copies each to another register and back.
template <bool Narrow>
struct Sums {
  using Type = Ints;
};
template <>
struct Sums<true> {
  using Type = WrappingShorts;
};
template <Dot D>
using Run = typename Sums<D.narrow>::Type;

// With SharesX, x meets more vectors than the levels do, so work on x alone is the cheaper.
template <Dot D, bool SharesX>
ALWAYS_INLINE Ints add_quad(Ints sum, Words levels, Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (D.is_signed) {
    const __m256i a = SharesX ? (__m256i)x : (__m256i)levels;
    const __m256i b = SharesX ? (__m256i)levels : (__m256i)x;
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
    sum = dot_shorts(sum, (Ints)pairs, splat<Ints>(0x10001));
    asm("" : "+v"(sum));  // Or the compiler regroups the additions, and runs out of registers.
    return sum;
  }
#endif
  return dot_bytes<D.full_bytes>(sum, levels, x);
}

#if defined(__AVX2__)
template <Dot, bool>
ALWAYS_INLINE WrappingShorts add_quad(WrappingShorts sums, Words levels, Ints x) {
#if defined(__AVX512F__)
  sums += (WrappingShorts)_mm512_maddubs_epi16((__m512i)levels, (__m512i)x);
#else
  sums += (WrappingShorts)_mm256_maddubs_epi16((__m256i)levels, (__m256i)x);
#endif
  asm("" : "+v"(sums));
  return sums;
}
#endif

// Adds a run's sums, times factors that field_as_factor made.
template <Dot D>
ALWAYS_INLINE Ints add_run(Ints total, Run<D> run, Ints factors) {
  return D.narrow ? dot_shorts(total, (Ints)run, factors) : total + (Ints)run * factors;
}

// One byte of each quad. With Signed, its low Bits are in two's complement.
template <Dot D, int Bits, bool Signed>
ALWAYS_INLINE Ints field_as_factor(Words quad, int byte) {
  if constexpr (Signed) quad <<= 8 - Bits;
  if constexpr (D.narrow) {
    // Into both halves of the lane. On x86, an index with its top bit set gives 0.
    const Words places = (lane_numbers() % 4 * 4 + byte) * 0x10001u;
    const auto halves = (Shorts)shuffle_bytes(quad, Signed ? places << 8 : places | 0x80008000u);
    return (Ints)(Signed ? halves >> (16 - Bits) : halves);
  }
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
