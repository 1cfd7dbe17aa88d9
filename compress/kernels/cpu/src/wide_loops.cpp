// Compiled once for each instruction set, with ISA set to its name.
//
// Without VNNI, 32 products of full bytes take two multiplying instructions for each plane of
// activations, and those bound the speed. Here both sides are widened to 16 bits, which joins the
// planes, and Winograd's inner product (1968) does the same work with one:
//
//   x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1
//
// The last two terms are summed once for each token and for each row. Sums wrap around, and the
// true one fits in 32 bits, so it is exact, and the same for a token in any batch.
#include "wide_loops.h"

#include "simd.h"

namespace compress::wide_loops {

extern const WideLoops ISA;

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
namespace {

constexpr int kQuads = kMaxSegment / 4, kQuadBytes = 4 * kPanelRows;
constexpr int kTileTokens = kRegisters == 32 ? 8 : 4, kTileVectors = 2;
constexpr int kPrefetchBytes = 2048;

ALWAYS_INLINE Words dot(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
  return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}

// In each lane, a quad's first and third values, and its second and fourth.
struct Quads {
  Shorts even, odd;
};

ALWAYS_INLINE Quads widen_bytes(const int8_t* from, int count) {
  Words bytes{};
  if (count >= 4 * kLanes)
    bytes = load<Words>(from);
  else
    memcpy(&bytes, from, count);
  return {(Shorts)(bytes << 8) >> 8, (Shorts)bytes >> 8};
}

ALWAYS_INLINE void widen_segment(const RoundedInputs& x, int64_t at, int width, int quads,
                                 WideToken& out) {
  const float fine = x.segments[x.plane + at].step;
  const int8_t *first = x.bytes + at * width, *second = first + x.plane * width;
  Words own{};
  for (int quad = 0; quad < quads; quad += kLanes) {
    Quads values = widen_bytes(first + 4 * quad, 4 * (quads - quad));
    if (fine != 0) {
      const Quads rest = widen_bytes(second + 4 * quad, 4 * (quads - quad));
      values = {values.even * 253 + rest.even, values.odd * 253 + rest.odd};
    }
    store(out.even + quad, values.even);
    store(out.odd + quad, values.odd);
    own += dot(values.even, values.odd);
  }
  out.own = sum_of(own);
  out.step = fine != 0 ? fine : x.segments[at].step;
}

void widen_token(const IntegerLayout& layout, const RoundedInputs& x, int64_t token,
                 WideToken* wide) {
  for (int64_t index = 0, at = token; index < layout.segments(); ++index, at += x.tokens)
    widen_segment(x, at, layout.segment, 4 * layout.chunks_in(index), wide[at]);
}

// One segment of one panel, as it is stored.
struct Segment {
  const uint8_t *header, *zeros, *codes;  // There are no zeros if it is symmetric.
  int quads;

  ALWAYS_INLINE Floats scales(int row) const { return load_halves(header + 2 * row); }
  ALWAYS_INLINE Shorts zero(int row) const {
    const Words points = zeros ? load_bytes(zeros + row) : splat<Words>(128u);
    return (Shorts)(points | points << 16);
  }
  ALWAYS_INLINE Quads levels(int quad, int row, Shorts zero) const {
    const Words bytes = load<Words>(codes + quad * kQuadBytes + 4 * row);
    return {(Shorts)(bytes & 0x00FF00FFu) - zero, (Shorts)(bytes >> 8 & 0x00FF00FFu) - zero};
  }
};

ALWAYS_INLINE void add_scaled(float* sum, Words total, Floats scales, float step) {
  store(sum, load<Floats>(sum) + to_floats((Ints)total) * (scales * step));
}

// One token is bound by memory, so its codes go straight from the stream to a plain product.
void add_token(const Segment& segment, const WideToken& token, float* sums) {
  constexpr int kVectors = 4, kRows = kVectors * kLanes;
  const uint8_t* ahead = segment.codes + segment.quads * kQuadBytes + kPrefetchBytes;
  for (int line = 64; line <= 192; line += 64) __builtin_prefetch(ahead - line, 0, 2);
  for (int row = 0; row < kPanelRows; row += kRows) {
    Words totals[kVectors] = {};
    Shorts zeros[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) zeros[v] = segment.zero(row + v * kLanes);
    for (int quad = 0; quad < segment.quads; ++quad) {
      UNROLL for (int line = 0; line < 4 * kRows; line += 64) __builtin_prefetch(ahead + line, 0, 2);
      ahead += 4 * kRows;
      const auto even = (Shorts)splat<Ints>(token.even[quad]);
      const auto odd = (Shorts)splat<Ints>(token.odd[quad]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Quads levels = segment.levels(quad, row + v * kLanes, zeros[v]);
        totals[v] += dot(levels.even, even) + dot(levels.odd, odd);
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v)
      add_scaled(sums + row + v * kLanes, totals[v], segment.scales(row + v * kLanes), token.step);
  }
}

// The rows of one register tile, widened.
struct WideRows {
  Quads levels[kQuads][kTileVectors];
  Words own[kTileVectors];  // The sums of w0 w1.
  Floats scales[kTileVectors];
};

ALWAYS_INLINE void widen_rows(const Segment& segment, int first, WideRows& out) {
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const int row = first + v * kLanes;
    const Shorts zero = segment.zero(row);
    Words own{};
    for (int quad = 0; quad < segment.quads; ++quad) {
      const Quads levels = out.levels[quad][v] = segment.levels(quad, row, zero);
      own += dot(levels.even, levels.odd);
    }
    out.own[v] = own;
    out.scales[v] = segment.scales(row);
  }
}

template <int Tokens>
__attribute__((noinline)) void add_tile(const WideRows& rows, const WideToken* tokens, int quads,
                                        float* sums) {
  Words totals[Tokens][kTileVectors];
  UNROLL for (int t = 0; t < Tokens; ++t)
    UNROLL for (int v = 0; v < kTileVectors; ++v) totals[t][v] = -(rows.own[v] + tokens[t].own);
  _Pragma("GCC unroll 2") for (int64_t quad = 0; quad < quads; ++quad) {
    Quads levels[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      levels[v] = {rows.levels[quad][v].even, rows.levels[quad][v].odd};
      asm("" : "+v"(levels[v].even), "+v"(levels[v].odd));  // Or they are loaded for each token.
    }
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const auto even = (Shorts)splat<Ints>(tokens[t].even[quad]);
      const auto odd = (Shorts)splat<Ints>(tokens[t].odd[quad]);
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        Words total = totals[t][v] + dot(even + levels[v].odd, odd + levels[v].even);
        asm("" : "+v"(total));  // Or the compiler regroups the additions, and runs out of registers.
        totals[t][v] = total;
      }
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t)
    UNROLL for (int v = 0; v < kTileVectors; ++v)
      add_scaled(sums + t * kPanelRows + v * kLanes, totals[t][v], rows.scales[v], tokens[t].step);
}

void add_tokens(const Segment& segment, const WideToken* wide, int tokens, float* sums) {
  constexpr int kRows = kTileVectors * kLanes;
  WideRows rows[kPanelRows / kRows];
  for (int row = 0; row < kPanelRows; row += kRows) widen_rows(segment, row, rows[row / kRows]);
  const int lines = segment.quads * kQuadBytes / 64 + 3;
  const int lines_a_tile = divide_up(lines, divide_up(tokens, kTileTokens) * (kPanelRows / kRows));
  for (int first = 0, line = 0; first < tokens; first += kTileTokens) {
    const int count = smaller(kTileTokens, tokens - first);
    const WideToken* tile = wide + first;
    for (int row = 0; row < kPanelRows; row += kRows) {
      for (const int stop = smaller(lines, line + lines_a_tile); line < stop; ++line)
        __builtin_prefetch(segment.codes + segment.quads * kQuadBytes + 64 * line, 0, 2);
      with_constant<1, kTileTokens>(count, [&](auto size) {
        add_tile<size.value>(rows[row / kRows], tile, segment.quads, sums + first * kPanelRows + row);
      });
    }
  }
}

void multiply_panel(const IntegerLayout& layout, const uint8_t* header, const WideToken* wide,
                    int64_t stride, int tokens, float* sums) {
  const int header_bytes = layout.header_bytes(), segment_bytes = layout.segment_bytes();
  for (int64_t index = 0, count = layout.segments(); index < count; ++index) {
    const Segment segment{header, layout.symmetric ? nullptr : header + layout.zeros_offset(),
                          header + header_bytes, 4 * layout.chunks_in(index)};
    if (tokens == 1)
      add_token(segment, wide[index * stride], sums);
    else
      add_tokens(segment, wide + index * stride, tokens, sums);
    header += segment_bytes;
  }
}

}  // namespace

const WideLoops ISA = {widen_token, multiply_panel};
#else
const WideLoops ISA = {nullptr, nullptr};
#endif

}  // namespace compress::wide_loops
