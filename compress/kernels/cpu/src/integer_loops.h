// The product of integer weights (integer_layout.h) with activations rounded to bytes.
//
// One token is bound by memory: codes go from the stream to the dot product, and the stream is
// prefetched. Many tokens are bound by the dot-product instruction: each segment is widened to
// bytes once, stays in L1, and meets a register tile of tokens at a time.
//
// Integer sums are exact and every path adds them in the same order, so a token's result does not
// depend on the rest of its batch or on the number of threads.
#pragma once

#include "integer_dots.h"
#include "isa.h"

namespace compress {
namespace {

// Without an instruction for it, a dot product is so long that special loops would gain little,
// and take minutes to compile.
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasDot = true;
#else
constexpr bool kHasDot = false;
#endif

constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int kTileTokens = !kHasDot ? 2 : kRegisters == 32 ? 6 : 4;
constexpr int kPrefetchBytes = 4096;
constexpr Code kBytes{8};

// The header of a segment, decoded for each row.
struct RowScales {
  float scales[kPanelRows], offset_units[kPanelRows];
  int32_t factors[kBlockColumns / 16][kPanelRows];  // Each group's integer scale.
  int32_t offsets[kBlockColumns / 32][kPanelRows];  // Pairs of groups', as in write_terms.
};

// One segment of one panel.
struct Segment {
  const uint8_t* codes;
  const float* scales;
  const uint8_t* zeros;  // Null if all rows share `zero`.
  int zero, chunks, width;
  const RowScales* groups = nullptr;  // For a K-quant.
};

// The rounded segments that meet a Segment at once: adjacent tokens, or one token's two planes.
struct Tile {
  int64_t first, stride;
  float* sums;
  int sums_stride;
};

// The bytes that tiles prefetch for the next segment, a few lines at a time. All at once, they
// would stall the core for as long as reading them does.
struct Ahead {
  const uint8_t *next = nullptr, *end = nullptr;

  ALWAYS_INLINE void fetch(int lines) {
    for (; lines && next < end; --lines, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

// A segment's quads must be read in order, with `states` zero at the first.
template <Code C>
ALWAYS_INLINE Words read_levels(const uint8_t* chunk, int quad, int row, Words& states) {
  const Words codes = read_quad<C.bits, Words>(chunk, quad, row);
  if constexpr (C.levels == Levels::trellis) {
    const Words indices = (codes + codes) ^ look_up_bytes(kTrellis.turns, states);
    states = ((states + states) & 0x0F0F0F0Fu) | (codes & 0x01010101u);
    return look_up_wide<2 << C.bits>(kTrellis.levels[C.bits], indices);
  } else if constexpr (C.has_table()) {
    return look_up_bytes(C.table().plus_zero, codes);
  }
  return codes;
}

// sums[token, row] += one segment's share, for Vectors of rows from `row` on. Stored is the code
// at segment.codes.
template <Code Stored, Dot D, int Tokens, int Vectors, bool Streaming>
ALWAYS_INLINE void add_rows(const Segment& segment, int row, const RoundedInputs& x,
                            const Tile& tile) {
  const int chunks = D.group ? kBlockColumns / kChunkColumns : segment.chunks;
  const int64_t width = D.group ? kBlockColumns : segment.width, words = width >> 4;
  const RoundedSegment* rounded = x.segments + tile.first;
  const int8_t* bytes = x.bytes + tile.first * width;
  const int32_t* terms = x.terms + (D.run ? tile.first * words : 0);

  // With runs, their terms take off the shared zero.
  const int shared = D.run ? segment.zero : kDotBias<D.full_bytes>;
  Ints totals[Tokens][Vectors];
  if (!D.group && segment.zeros) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Ints offsets = (shared - (Ints)load_bytes(segment.zeros + row + v * kLanes)) & 0xFFFF;
      UNROLL for (int t = 0; t < Tokens; ++t)
        totals[t][v] = dot_shorts(Ints{}, offsets, splat<Ints>(rounded[t * tile.stride].sum));
    }
  } else {
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const int32_t offset = D.run ? 0 : (shared - segment.zero) * rounded[t * tile.stride].sum;
      UNROLL for (int v = 0; v < Vectors; ++v) totals[t][v] = splat<Ints>(offset);
    }
  }

  Words states[Vectors] = {};
  const auto add_chunk = [&](int chunk, Ints(&dots)[Tokens][Vectors]) ALWAYS_INLINE_LAMBDA {
    const uint8_t* codes = segment.codes + chunk * 128 * Stored.bits;
    if constexpr (Streaming) {
      // Each pass over the segment fetches its share of the stream ahead.
      constexpr int kShare = 2 * Stored.bits * Vectors * kLanes;
      const int done = row / (Vectors * kLanes) * chunks + chunk;
      const int distance = kPrefetchBytes + (Vectors * kLanes < kPanelRows) * 64 * Stored.bits * chunks;
      UNROLL for (int line = 0; line < kShare; line += 64)
        __builtin_prefetch(segment.codes + distance + done * kShare + line, 0, 2);
    }
    UNROLL for (int quad = 0; quad < 4; ++quad) {
      Ints fours[Tokens];
      const auto four = [&](int t) ALWAYS_INLINE_LAMBDA {
        const int8_t* token = bytes + t * tile.stride * width;
        return splat<Ints>(load<int32_t>(token + chunk * kChunkColumns + quad * 4));
      };
      // Whichever of the two has fewer vectors waits in registers.
      if constexpr (Tokens < Vectors) {
        UNROLL for (int t = 0; t < Tokens; ++t) fours[t] = four(t);
        UNROLL for (int v = 0; v < Vectors; ++v) {
          const Words levels = read_levels<Stored>(codes, quad, row + v * kLanes, states[v]);
          UNROLL for (int t = 0; t < Tokens; ++t)
            dots[t][v] = add_quad<D>(dots[t][v], levels, fours[t]);
        }
      } else {
        Words levels[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v)
          levels[v] = read_levels<Stored>(codes, quad, row + v * kLanes, states[v]);
        UNROLL for (int t = 0; t < Tokens; ++t) {
          fours[t] = four(t);
          UNROLL for (int v = 0; v < Vectors; ++v)
            dots[t][v] = add_quad<D>(dots[t][v], levels[v], fours[t]);
        }
      }
    }
  };

  if constexpr (D.run == 0) {
    ROLLED for (int chunk = 0; chunk < chunks; ++chunk) add_chunk(chunk, totals);
  } else {
    ROLLED for (int first = 0, run = 0; first < chunks; first += D.run, ++run) {
      Ints dots[Tokens][Vectors];
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const int32_t start = D.has_offsets ? 0 : terms[t * tile.stride * words + run];
        UNROLL for (int v = 0; v < Vectors; ++v) dots[t][v] = splat<Ints>(start);
      }
      const int count = D.group || D.run == 1 ? D.run : smaller(D.run, chunks - first);
      ROLLED for (int chunk = 0; chunk < count; ++chunk) add_chunk(first + chunk, dots);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Ints factors = splat<Ints>(0x10001);
        if constexpr (D.group)
          factors = load<Ints>(segment.groups->factors[first / D.group] + row + v * kLanes);
        UNROLL for (int t = 0; t < Tokens; ++t)
          totals[t][v] = add_run<D>(totals[t][v], dots[t][v], factors);
      }
    }
  }

  const auto add_scaled = [&](const float* scales) ALWAYS_INLINE_LAMBDA {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats units = load<Floats>(scales + row + v * kLanes);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        Floats product = to_floats(totals[t][v]);
        if constexpr (D.has_offsets) {
          Ints offsets{};
          UNROLL for (int pair = 0; pair < chunks / D.group / 2; ++pair)
            offsets = dot_shorts(offsets,
                                 load<Ints>(segment.groups->offsets[pair] + row + v * kLanes),
                                 splat<Ints>(terms[t * tile.stride * words + pair]));
          const Floats lows = load<Floats>(segment.groups->offset_units + row + v * kLanes);
          product = product * units - unfused(to_floats(offsets) * lows);
        }
        const float step = rounded[t * tile.stride].step;
        float* sum = tile.sums + t * tile.sums_stride + row + v * kLanes;
        store(sum, load<Floats>(sum) + product * (D.has_offsets ? splat<Floats>(step) : units * step));
      }
    }
  };
  add_scaled(segment.scales);
}

// One token, in one plane or both, straight from the stream.
template <Code C, int Planes>
ALWAYS_INLINE void add_streaming(const Segment& segment, const RoundedInputs& x, int64_t at,
                                 float* sums) {
  constexpr bool kIsCrowded = Planes > 1 || C.levels == Levels::trellis;
  constexpr int kVectors = kLanes == 16 || kIsCrowded ? 4 : 8;
  ROLLED for (int row = 0; row < kPanelRows; row += kVectors * kLanes)
    add_rows<C, dot_of(C), Planes, kVectors, true>(segment, row, x, {at, x.plane, sums, 0});
}

template <Code Stored, Dot D, int Tokens>
__attribute__((noinline)) void add_tile(const Segment& segment, const RoundedInputs& x, int64_t at,
                                        float* sums, Ahead& ahead) {
  constexpr int kVectors = Tokens > 2 || !kHasDot ? kTileVectors : 4;
  ROLLED for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
    ahead.fetch(kVectors * kLanes);
    add_rows<Stored, D, Tokens, kVectors, false>(segment, row, x, {at, 1, sums, kPanelRows});
  }
}

template <Code Stored, Dot D>
__attribute__((noinline)) void segment_times_tokens(const Segment& segment, const RoundedInputs& x, int64_t at, int tokens,
                          float* sums, Ahead ahead = {}) {
  const auto add = [&](int plane, int first, int count) {
    with_constant<1, kTileTokens>(count, [&](auto tile) {
      add_tile<Stored, D, tile.value>(segment, x, plane * x.plane + at + first,
                                      sums + first * kPanelRows, ahead);
    });
  };
  for (int first = 0; first < tokens; first += kTileTokens) {
    const int count = smaller(kTileTokens, tokens - first);
    add(0, first, count);
    // Each run of tokens that have a second plane is a tile.
    const RoundedSegment* second = x.segments + x.plane + at + first;
    for (int start = 0, t = 0; t <= count; ++t)
      if (t == count || second[t].step == 0) {
        if (t > start) add(1, first + start, t - start);
        start = t + 1;
      }
  }
  ahead.fetch(-1);
}

template <Code C>
ALWAYS_INLINE Floats read_scales(ScaleType type, const uint8_t* header, int row) {
  if constexpr (C.levels == Levels::fp4)
    return type == ScaleType::e4m3 ? load_float8_over_256(header + row) * 128
                                   : (Floats)(load_bytes(header + row) << 23) * 0.5f;
  if constexpr (C == Code{4})
    if (type == ScaleType::uint8) return to_floats((Ints)load_bytes(header + row));
  const Floats scales = load_halves(header + 2 * row);
  if constexpr (C.levels == Levels::normal_float) return scales * (1.0f / C.table().unit);
  return scales;
}

template <Code C>
ALWAYS_INLINE void read_groups(const uint8_t* header, RowScales& out) {
  constexpr int kQuads = kBlockColumns / C.group / 4;
  const uint8_t* fields = header + 2 * kPanelRows * (1 + C.has_offsets);
  ROLLED for (int row = 0; row < kPanelRows; row += kLanes) {
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      const Words scales = read_fields<C, Words>(fields, quad, row);
      UNROLL for (int byte = 0; byte < 4; ++byte)
        store(out.factors[4 * quad + byte] + row,
              field_as_factor<dot_of(C), C.field_bits, !C.has_offsets>(scales, byte));
      if constexpr (C.has_offsets) {
        const Words offsets = read_fields<C, Words>(fields, kQuads + quad, row);
        store(out.offsets[2 * quad] + row, offsets & 0x00FF00FFu);
        store(out.offsets[2 * quad + 1] + row, offsets >> 8 & 0x00FF00FFu);
      }
    }
    if constexpr (C.has_offsets)
      store(out.offset_units + row, load_halves(header + 2 * (kPanelRows + row)));
  }
}

// Calls use(segment, its index) for each segment of a panel.
template <Code C, class Use>
ALWAYS_INLINE void for_each_segment(const IntegerLayout layout, const uint8_t* header, Use use) {
  alignas(64) RowScales decoded;
  const int header_bytes = layout.header_bytes(), segment_bytes = layout.segment_bytes();
  for (int64_t index = 0, count = layout.segments(); index < count; ++index) {
    for (int line = 0; line < header_bytes; line += 64)
      __builtin_prefetch(header + kPrefetchBytes + line, 0, 2);
    for (int row = 0; row < kPanelRows; row += kLanes)
      store(decoded.scales + row, read_scales<C>(layout.scale_type, header, row));
    if constexpr (C.group) read_groups<C>(header, decoded);
    const uint8_t* zeros = layout.symmetric ? nullptr : header + layout.zeros_offset();
    use(Segment{header + header_bytes, decoded.scales, zeros, C.zero(), layout.chunks_in(index),
                layout.segment, &decoded},
        index);
    header += segment_bytes;
  }
}

template <Code C>
void panel_times_token(const IntegerLayout& layout, const uint8_t* panel, const RoundedInputs x,
                       int64_t token, float* sums) {
  for_each_segment<C>(layout, panel, [&](Segment segment, int64_t index) ALWAYS_INLINE_LAMBDA {
    const int64_t at = index * x.tokens + token;
    const int planes = x.segments[x.plane + at].step == 0 ? 1 : 2;
    // Wider codes mostly meet both planes, and so are read once for the two.
    if constexpr (C.bits > 4)
      if (planes == 2) return add_streaming<C, 2>(segment, x, at, sums);
    ROLLED for (int plane = 0; plane < planes; ++plane)
      add_streaming<C, 1>(segment, x, plane * x.plane + at, sums);
  });
}

template <Code C>
ALWAYS_INLINE void widen(const Segment& segment, uint8_t* widened) {
  ROLLED for (int row = 0; row < kPanelRows; row += kLanes) {
    Words states{};
    ROLLED for (int chunk = 0; chunk < segment.chunks; ++chunk) {
      const uint8_t* codes = segment.codes + chunk * 128 * C.bits;
      UNROLL for (int quad = 0; quad < 4; ++quad)
        store(widened + chunk * 1024 + quad * 256 + row * 4,
              read_levels<C>(codes, quad, row, states));
    }
  }
}

template <Code C>
void panel_times_tokens(const IntegerLayout& layout, const uint8_t* panel, const RoundedInputs& x,
                        int64_t first, int tokens, float* sums) {
  alignas(64) uint8_t widened[(C.group ? kBlockColumns : kMaxSegment) * kPanelRows];
  const int segment_bytes = layout.segment_bytes();
  for_each_segment<C>(layout, panel, [&](Segment segment, int64_t index) ALWAYS_INLINE_LAMBDA {
    const uint8_t* next = segment.codes + segment.chunks * 128 * C.bits;
    const Ahead ahead{next, next + segment_bytes};
    const int64_t at = index * x.tokens + first;
    // Nibbles are so cheap to read that widening them doesn't pay for a few tokens.
    if constexpr (kHasDot && C.bits == 4 && C.levels == Levels::even)
      if (tokens <= 2 * kTileTokens)
        return segment_times_tokens<Code{4}, dot_of(C)>(segment, x, at, tokens, sums, ahead);
    if constexpr (C.bits != 8) {
      widen<C>(segment, widened);
      segment.codes = widened;
    }
    segment_times_tokens<kBytes, dot_of(C)>(segment, x, at, tokens, sums, ahead);
  });
}

void multiply_panel(const IntegerLayout& layout, const uint8_t* panel, const RoundedInputs& x,
                    int64_t first, int tokens, float* sums) {
  with_code(layout, [&]<Code C>() {
    if constexpr (kHasDot)
      if (tokens == 1) return panel_times_token<C>(layout, panel, x, first, sums);
    panel_times_tokens<C>(layout, panel, x, first, tokens, sums);
  });
}

}  // namespace
}  // namespace compress
