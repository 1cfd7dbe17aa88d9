// Vectors of the instruction set that this translation unit is compiled for.
//
// Loops are written once, on the compiler's vector types. Only the byte dot product, look-ups and
// conversions differ by instruction set. Code that includes this header has internal linkage and
// calls no standard templates: the linker could otherwise give an AVX-512 copy to a plain caller.
#pragma once

#include <cstdint>
#include <cstring>

#include "scalar.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

#ifndef UNROLL  // With sanitizers, unrolled loops take minutes to compile.
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")

namespace compress {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef uint16_t WrappingShorts __attribute__((vector_size(kLanes * 4)));
typedef int8_t SignedBytes __attribute__((vector_size(kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

template <class Vector, class Scalar>
ALWAYS_INLINE Vector splat(Scalar value) {
  return value - Vector{};
}

ALWAYS_INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & 0x7FFFFFFF); }
ALWAYS_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
ALWAYS_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Ties go to even. Exact for |x| < 2^22.
ALWAYS_INLINE Ints round_to_ints(Floats x) { return (Ints)(x + 0x1.8p23f) - 0x4B400000; }

// Combines the lanes pairwise.
template <int Width = kLanes / 2, class Vector, class Combine>
ALWAYS_INLINE auto reduce(Vector x, Combine combine) {
  Vector other;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ Width];
  if constexpr (Width == 1)
    return combine(x, other)[0];
  else
    return reduce<Width / 2>(combine(x, other), combine);
}

template <class Vector>
ALWAYS_INLINE auto sum_of(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return a + b; });
}

ALWAYS_INLINE float largest_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return larger(a, b); });
}

ALWAYS_INLINE Floats load_halves(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const Halves halves = load<Halves>(from);
  Floats result;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) result[lane] = from_half(halves[lane]);
  return result;
#endif
}

ALWAYS_INLINE Floats splat_half(const void* from) {
  const Halves halves = splat<Halves>(load<uint16_t>(from));
  return load_halves(&halves);
}

// As generic conversions, GCC takes these in two halves.
ALWAYS_INLINE Words load_shorts(const void* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
  return __builtin_convertvector(load<Halves>(from), Words);
#endif
}

ALWAYS_INLINE Words load_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(load<Bytes>(from), Words);
#endif
}

ALWAYS_INLINE Ints load_signed_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  return __builtin_convertvector(load<SignedBytes>(from), Ints);
#endif
}

// The low byte of each lane.
ALWAYS_INLINE void store_bytes(void* to, Words x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  x = (Words)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
  store(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128((__m256i)x),
                                                 _mm256_extracti128_si256((__m256i)x, 1))));
#else
  store(to, __builtin_convertvector(x, Bytes));
#endif
}

ALWAYS_INLINE Floats load_float8_over_256(const void* from) {
#if defined(__AVX512F__)
  Halves halves = (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
#elif defined(__AVX2__)
  Halves halves = (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
  Halves halves = __builtin_convertvector(load<SignedBytes>(from), Halves);
#endif
  halves = halves << 7 & 0xBFFF;
  return load_halves(&halves);
}

ALWAYS_INLINE Words lane_numbers() {
  static constexpr uint32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(kNumbers);
}

// Keeps a product from being fused with the sum that follows, which would round differently.
ALWAYS_INLINE Floats unfused(Floats x) {
  asm("" : "+m"(x));
  return x;
}

struct Table {
  Floats parts[16 / kLanes];
};

// By the low four bits of each index.
ALWAYS_INLINE Floats look_up(const Table& table, Words index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xFFFF, (__m512i)index, table.parts[0]);
#elif defined(__AVX2__)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.parts[0], (__m256i)index),
                          _mm256_permutevar8x32_ps(table.parts[1], (__m256i)index),
                          (Floats)(index << 28));
#elif defined(__aarch64__)
  const Words bytes = (index & 15) * 0x04040404u + 0x03020100u;
  return (Floats)vqtbl4q_u8(load<uint8x16x4_t>(&table), (uint8x16_t)bytes);
#else
  Floats result;
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    result[lane] = load<float>(reinterpret_cast<const char*>(&table) + index[lane] % 16 * 4);
  return result;
#endif
}

// Replaces each byte, which is below 16, by its entry in a table of 16 bytes.
ALWAYS_INLINE Words look_up_bytes(const uint8_t* table, Words bytes) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(table)),
                                    (__m512i)bytes);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)),
                                    (__m256i)bytes);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
#else
  return [](const uint8_t* table, Words bytes) __attribute__((noinline)) {
    uint8_t each[sizeof bytes];
    store(each, bytes);
    UNROLL for (uint8_t& byte : each) byte = table[byte];
    return load<Words>(each);
  }(table, bytes);
#endif
}

// The same, where each 16 bytes have their own table.
ALWAYS_INLINE Words shuffle_bytes(Words tables, Words bytes) {
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8((__m512i)tables, (__m512i)bytes);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8((__m256i)tables, (__m256i)bytes);
#else
  return look_up_bytes(reinterpret_cast<const uint8_t*>(&tables), bytes);
#endif
}

// As look_up_bytes, for bytes below Size, in a table of 64.
template <int Size>
ALWAYS_INLINE Words look_up_wide(const uint8_t* table, Words bytes) {
  if constexpr (Size <= 16) return look_up_bytes(table, bytes);
#if defined(__AVX2__)
  // A negative index gives 0, so each further 16 entries undo those before them.
  typedef int8_t Indices __attribute__((vector_size(kLanes * 4)));
  Words result = look_up_bytes(table, bytes);
  UNROLL for (int first = 16; first < Size; first += 16) {
    const __m128i change = load<__m128i>(table + first) ^ load<__m128i>(table + first - 16);
    bytes = (Words)((Indices)bytes - 16);
    result ^= look_up_bytes(reinterpret_cast<const uint8_t*>(&change), bytes);
  }
  return result;
#elif defined(__aarch64__)
  return (Words)vqtbl4q_u8(load<uint8x16x4_t>(table), (uint8x16_t)bytes);
#else
  return look_up_bytes(table, bytes);
#endif
}

// Each pair of lanes has four floats at `from`, and a lane takes the one that its place names.
ALWAYS_INLINE Floats pick_of_four(const float* from, Words place) {
#if defined(__AVX512F__)
  const Words index = (place & 3) | lane_numbers() / 2 * 4;
  return _mm512_permutex2var_ps(load<Floats>(from), (__m512i)index, load<Floats>(from + kLanes));
#elif defined(__AVX2__)
  // Permutes that cross the middle of a vector are several times as slow on AMD's CPUs.
  return _mm256_blend_ps(
      _mm256_permutevar_ps(_mm256_loadu2_m128(from + 8, from), (__m256i)place),
      _mm256_permutevar_ps(_mm256_loadu2_m128(from + 12, from + 4), (__m256i)place), 0xCC);
#else
  Floats result;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) result[lane] =
      from[lane / 2 * 4 + place[lane] % 4];
  return result;
#endif
}

// By kLanes indices in memory.
ALWAYS_INLINE Words gather(const uint32_t* table, const uint32_t* index) {
#if defined(__AVX2__)
  // Broadcasts and blends are quicker than the gathering instruction on AMD's CPUs.
  const auto one = [&](int lane) { return _mm256_set1_epi32(table[index[lane]]); };
  const auto two = [&](int lane) { return _mm256_blend_epi32(one(lane), one(lane + 1), 0xAA); };
  const auto four = [&](int lane) { return _mm256_blend_epi32(two(lane), two(lane + 2), 0xCC); };
  const auto eight = [&](int lane) { return _mm256_blend_epi32(four(lane), four(lane + 4), 0xF0); };
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512(eight(0)), eight(8), 1);
#else
  return (Words)eight(0);
#endif
#else
  Words result;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) result[lane] = table[index[lane]];
  return result;
#endif
}

// A bit for each lane that is below the limit.
ALWAYS_INLINE unsigned marks_below(Words x, uint32_t limit) {
#if defined(__AVX512F__)
  return _mm512_cmplt_epu32_mask((__m512i)x, _mm512_set1_epi32(limit));
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Floats)(x < limit));
#else
  unsigned marks = 0;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) marks |= (x[lane] < limit) << lane;
  return marks;
#endif
}

// For each byte, a nibble for each of its bits: the bit itself on top of how many below it are set.
constexpr struct Ranks {
  uint32_t of[256] = {};
  constexpr Ranks() {
    for (unsigned marks = 0; marks < 256; ++marks)
      for (int bit = 0; bit < 8; ++bit)
        of[marks] |= (8 * (marks >> bit & 1) + __builtin_popcount(marks % (1 << bit))) << 4 * bit;
  }
} kRanks;

// Moves the first lanes to the marked ones, in order. The others are zero.
ALWAYS_INLINE Words spread(Words x, unsigned marks) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_expand_epi32(marks, (__m512i)x);
#else
  const Words ranks = splat<Words>(kRanks.of[marks]) >> 4 * lane_numbers();
#if defined(__AVX2__)
  x = (Words)_mm256_permutevar8x32_epi32((__m256i)x, (__m256i)ranks);
#else
  x = (Words)look_up(Table{{(Floats)x}}, ranks & 7);
#endif
  return x & (Words)((Ints)(ranks << 28) >> 31);
#endif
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

// What dot_bytes takes off each code, where it needs full bytes to be signed.
template <bool FullBytes>
#if defined(__ARM_FEATURE_DOTPROD) || \
    (defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__))
constexpr int kDotBias = FullBytes ? 128 : 0;
#else
constexpr int kDotBias = 0;
#endif

// Adds to each lane the product of its four unsigned codes with four signed bytes of x, which are
// at least -127. Without FullBytes, the codes are below 128.
template <bool FullBytes>
ALWAYS_INLINE Ints dot_bytes(Ints sum, Words codes, Ints x) {
#if defined(__AVX512VNNI__)
  // As an intrinsic, GCC copies every sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(x));
  return sum;
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
  return sum;
#elif defined(__AVX2__)
  // Two full bytes would saturate the 16-bit pair sums, so x takes over their signs.
#if defined(__AVX512F__)
  if constexpr (FullBytes) {
    const __m512i values = (__m512i)(codes ^ 0x80808080u);
    x = (Ints)_mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask(values), __m512i{}, (__m512i)x);
    codes = (Words)_mm512_abs_epi8(values);
  }
  sum += (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)codes, (__m512i)x),
                                 _mm512_set1_epi16(1));
#else
  if constexpr (FullBytes) {
    const __m256i values = (__m256i)(codes ^ 0x80808080u);
    x = (Ints)_mm256_sign_epi8((__m256i)x, values);
    codes = (Words)_mm256_abs_epi8(values);
  }
  sum += (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)codes, (__m256i)x),
                                 _mm256_set1_epi16(1));
#endif
  asm("" : "+v"(sum));  // Or the compiler regroups the additions, and runs out of registers.
  return sum;
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, (int8x16_t)(FullBytes ? codes ^ 0x80808080u : codes), (int8x16_t)x);
#else
  const Shorts even = (Shorts)(codes & 0x00FF00FFu) * ((Shorts)((Words)x << 8 & 0xFF00FF00u) >> 8);
  const Shorts odd = (Shorts)(codes >> 8 & 0x00FF00FFu) * ((Shorts)x >> 8);
  const auto pairs = [](Shorts s) { return ((Ints)((Words)s << 16) >> 16) + ((Ints)s >> 16); };
  return sum + pairs(even) + pairs(odd);
#endif
}

}  // namespace
}  // namespace compress
