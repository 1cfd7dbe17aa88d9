// Times T-MAC's table look-up beside our integer product, for one token at 2 and 3 bits.
// Ternary weights would be two planes, as 2 bits are. It needs AVX-512:
//
//   cmake -B build/native -DCMAKE_BUILD_TYPE=Release && cmake --build build/native -t kernels
//   c++ -std=c++20 -O3 -march=native -I compress/kernels/cpu/src scripts/table_lookup.cpp
//       build/native/libkernels.a -o build/table_lookup
#include <immintrin.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>

#include "integer.h"
#include "threads.h"

using namespace compress;

constexpr int64_t kRows = 1 << 18, kColumns = 4096, kGroup = 128, kThreads = 2, kTurns = 5;

uint8_t* random_bytes(int64_t count) {
  auto* memory = static_cast<uint64_t*>(aligned_alloc(2 << 20, count + (2 << 20)));
  madvise(memory, count, MADV_HUGEPAGE);
  std::mt19937_64 draw;
  for (int64_t at = 0; at < count / 8; ++at) memory[at] = draw() & 0x37FF37FF37FF37FF;
  return reinterpret_cast<uint8_t*>(memory);
}

// For each four inputs, their 16 signed sums, rounded to bytes about 128 with a step for each
// group.
struct Tables {
  alignas(64) uint8_t sums[kColumns * 4];
  float steps[kColumns / kGroup] = {};

  explicit Tables(const float* x) {
    for (int at = 0; at < kColumns; at += 4) {
      const float most = fabs(x[at]) + fabs(x[at + 1]) + fabs(x[at + 2]) + fabs(x[at + 3]);
      steps[at / kGroup] = std::max(steps[at / kGroup], most / 127);
    }
    for (int at = 0; at < kColumns * 4; ++at) {
      float sum = 0;
      for (int i = 0; i < 4; ++i) sum += (at >> i & 1 ? 1 : -1) * x[at / 16 * 4 + i];
      sums[at] = 128 + lrintf(sum / steps[at / 4 / kGroup]);
    }
  }
};

// Adds the four 128-bit lanes, whose sums fit in 16 bits.
__m128i fold(__m512i sums) {
  const __m256i half =
      _mm256_add_epi16(_mm512_castsi512_si256(sums), _mm512_extracti64x4_epi64(sums, 1));
  return _mm_add_epi16(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
}

// Each 128-bit lane has a table of its own, and a byte for each of 16 rows.
template <int Bits>
void look_up_rows(const uint8_t* stream, const Tables& tables, float* y) {
  constexpr float kOffset = 128 * (kGroup / 4) * ((1 << Bits) - 1);
  const __m512i nibble = _mm512_set1_epi8(15);
  __m512 total = {};
  for (int group = 0; group < kColumns / kGroup; ++group) {
    const __m512 scales = _mm512_cvtph_ps(_mm256_loadu_epi16(stream));
    stream += 32;
    __m512i pairs = {}, odd = {};  // The even rows' sums are the difference.
    for (int plane = 0; plane < Bits; ++plane) {
      pairs = _mm512_add_epi16(pairs, pairs), odd = _mm512_add_epi16(odd, odd);
      for (int run = 0; run < kGroup / 32; ++run, stream += 64) {
        __builtin_prefetch(stream + 4096, 0, 2);
        for (int half = 0; half < 2; ++half) {
          const __m512i found = _mm512_shuffle_epi8(
              _mm512_load_si512(tables.sums + 4 * (group * kGroup + run * 32 + half * 16)),
              _mm512_srli_epi16(_mm512_loadu_si512(stream), 4 * half) & nibble);
          pairs = _mm512_add_epi16(pairs, found);
          odd = _mm512_add_epi16(odd, _mm512_srli_epi16(found, 8));
        }
      }
    }
    const __m512i even = _mm512_sub_epi16(pairs, _mm512_slli_epi16(odd, 8));
    const __m512i rows = _mm512_cvtepu16_epi32(_mm256_set_m128i(fold(odd), fold(even)));
    total += (_mm512_cvtepi32_ps(rows) - kOffset) * scales * tables.steps[group];
  }
  _mm512_storeu_ps(y, total);
}

double best_seconds(const auto& run) {
  double best = INFINITY;
  for (int pass = 0; pass < 4; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    run();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

template <int Bits>
void compare() {
  std::vector<float> x(kColumns), y(kRows);
  for (int at = 0; at < kColumns; ++at) x[at] = sinf(at);
  IntegerLinear ours(kRows, kColumns, Code{Bits}, kGroup, true, 12);
  uint8_t* stream = random_bytes(ours.bytes());
  ours.pack({stream, stream, nullptr}, random_bytes(ours.bytes()), kThreads);
  const auto look_up = [&] {
    const Tables tables(x.data());
    parallel_for(kThreads, kThreads, [&](int64_t part) {
      for (int64_t row = kRows / kThreads * part; row < kRows / kThreads * (part + 1); row += 16)
        look_up_rows<Bits>(stream + ours.bytes() / kRows * row, tables, &y[row]);
    });
  };
  const auto multiply = [&] { ours.multiply(x.data(), 1, y.data(), kRows, kThreads); };
  std::array<double, kTurns> ratios;
  for (double& ratio : ratios) ratio = best_seconds(multiply) / best_seconds(look_up);
  std::ranges::sort(ratios);
  printf("%d bits: look-ups run at %.2f times the speed of dot products (%.2f to %.2f)\n", Bits,
         ratios[kTurns / 2], ratios.front(), ratios.back());
}

int main() {
  compare<2>();
  compare<3>();
}
