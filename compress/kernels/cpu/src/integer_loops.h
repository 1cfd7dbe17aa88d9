// The product of integer weights (integer_layout.h) with activations rounded to bytes.
//
// One token is bound by memory: codes go from the stream to the dot product, and the stream is
// prefetched. Many tokens are bound by the dot-product instruction: each segment is widened to
// bytes once, stays in L1, and meets a register tile of tokens at a time.
//
// Integer sums are exact and every path adds them in the same order, so a token's result does not
// depend on the rest of its batch or on the number of threads.
#pragma once

#include "integer_layout.h"
#include "isa.h"
#include "simd.h"

namespace compress {
namespace {

constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int kTileTokens = kRegisters == 32 ? 6 : 4;
constexpr int kPrefetchBytes = 4096;

// Rounds `count` values to bytes, and leaves in x what the bytes missed.
ALWAYS_INLINE RoundedSegment round_segment(float* x, int count, float largest, int8_t* bytes) {
  const float step = largest / 127, inverse = 127 / largest;
  Ints sum{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load<Floats>(x + i);
    const Ints rounded = round_to_ints(values * inverse);
    store(bytes + i, __builtin_convertvector(rounded, SignedBytes));
    store(x + i, values - to_floats(rounded) * step);
    sum += rounded;
  }
  return {step, sum_of(sum)};
}

// A segment gets a second plane if its largest value is over `tolerance` times the token's mean
// magnitude: one huge channel would otherwise wipe out its neighbours.
void round_token(const float* x, const IntegerLayout& layout, float tolerance,
                 const RoundedInputs& out, int64_t token) {
  Floats magnitudes{};
  int64_t column = 0;
  for (; column + kLanes <= layout.columns; column += kLanes)
    magnitudes += absolute(load<Floats>(x + column));
  float total = sum_of(magnitudes);
  for (; column < layout.columns; ++column) total += __builtin_fabsf(x[column]);
  const float limit = tolerance * (total / layout.columns);

  const int width = layout.segment;
  for (int64_t index = 0, count = layout.segments(); index < count; ++index) {
    alignas(64) float values[kMaxSegment];
    const float* from = x + index * width;
    if (const int64_t left = layout.columns - index * width; left < width) {
      memset(values, 0, sizeof values);
      from = static_cast<float*>(memcpy(values, from, left * sizeof(float)));
    }
    Floats peak{};
    for (int i = 0; i < width; i += kLanes) {
      store(values + i, load<Floats>(from + i));
      peak = larger(peak, absolute(load<Floats>(from + i)));
    }
    const float largest = largest_of(peak);
    const int64_t at = index * out.tokens + token;
    out.segments[0][at] = out.segments[1][at] = {0, 0};
    if (!__builtin_isfinite(total)) {
      out.segments[0][at].step = __builtin_nanf("");
    } else if (largest > 1e-32f) {  // Below this, the inverse step would overflow.
      out.segments[0][at] = round_segment(values, width, largest, out.bytes[0] + at * width);
      if (largest > limit)
        out.segments[1][at] =
            round_segment(values, width, largest / 253, out.bytes[1] + at * width);
    }
  }
}

// One segment of one panel.
struct Segment {
  const uint8_t* codes;
  const float* scales;
  const uint8_t* zeros;  // Null if all rows share `zero`.
  int zero, chunks, width;
};

// The loops are compiled for each type of code: its width, one of these, or kPath plus its width.
constexpr int kFp4 = 9, kNonLinear = 10, kPath = kNonLinear + 1 - kFewestTrellisBits;
template <int Code>
constexpr int kWidth = Code > kNonLinear ? Code - kPath
                       : Code > 8        ? 4
                                         : Code;
template <int Code>
constexpr bool kFillsBytes = Code == 8 || Code == kNonLinear;

// A segment's quads must be read in order, with `states` zero at the first.
template <int Code>
ALWAYS_INLINE Words read_levels(const uint8_t* chunk, int quad, int row, Words& states) {
  const Words codes = read_quad<kWidth<Code>, Words>(chunk, quad, row);
  if constexpr (Code > kNonLinear) {
    const Words indices = (codes + codes) ^ look_up_bytes(kTrellis.turns, states);
    states = ((states + states) & 0x0F0F0F0Fu) | (codes & 0x01010101u);
    return look_up_wide<2 << kWidth<Code>>(kTrellis.levels[kWidth<Code>], indices);
  }
  return Code > 8 ? look_up_bytes(Code == kFp4 ? kFp4Levels : kNonLinearLevels, codes) : codes;
}

// sums[token, row] += one segment's share. Stored is the type of the codes at segment.codes.
template <int Stored, bool FullBytes, int Tokens, bool Streaming = false>
ALWAYS_INLINE void add_segment(const Segment& segment, const int8_t* x,
                               const RoundedSegment* rounded, float* sums) {
  constexpr bool kHasStates = Stored > kNonLinear;
  constexpr int kVectors = Tokens > 1 ? kTileVectors : kLanes == 16 || kHasStates ? 4 : 8;
  constexpr int kBias = kDotBias<FullBytes>;
  for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
    Ints dots[Tokens][kVectors];
    if (!segment.zeros) {
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Ints offset = splat<Ints>((kBias - segment.zero) * rounded[t].sum);
        UNROLL for (int v = 0; v < kVectors; ++v) dots[t][v] = offset;
      }
    } else {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Ints offsets = kBias - (Ints)load_bytes(segment.zeros + row + v * kLanes);
        UNROLL for (int t = 0; t < Tokens; ++t) dots[t][v] = offsets * rounded[t].sum;
      }
    }
    Words states[kVectors] = {};
    for (int chunk = 0; chunk < segment.chunks; ++chunk) {
      const uint8_t* codes = segment.codes + chunk * 128 * kWidth<Stored>;
      if (Streaming && row == 0) {
        UNROLL for (int line = 0; line < 2 * kWidth<Stored>; ++line)
          __builtin_prefetch(codes + kPrefetchBytes + 64 * line, 0, 2);
      }
      UNROLL for (int quad = 0; quad < 4; ++quad) {
        Words weights[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v)
          weights[v] = read_levels<Stored>(codes, quad, row + v * kLanes, states[v]);
        UNROLL for (int t = 0; t < Tokens; ++t) {
          const Ints four =
              splat<Ints>(load<int32_t>(x + t * segment.width + chunk * kChunkColumns + quad * 4));
          UNROLL for (int v = 0; v < kVectors; ++v)
            dots[t][v] = dot_bytes<FullBytes>(dots[t][v], weights[v], four);
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scales = load<Floats>(segment.scales + row + v * kLanes);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        float* sum = sums + t * kPanelRows + row + v * kLanes;
        store(sum, load<Floats>(sum) + to_floats(dots[t][v]) * (scales * rounded[t].step));
      }
    }
  }
}

template <bool FullBytes, int Tokens>
__attribute__((noinline)) void add_tile(const Segment& segment, const int8_t* x,
                                        const RoundedSegment* rounded, float* sums) {
  add_segment<8, FullBytes, Tokens>(segment, x, rounded, sums);
}

// Those of FP4 are halved, as its levels are doubled.
template <int Code>
ALWAYS_INLINE Floats read_scales(ScaleType type, const uint8_t* header, int row) {
  if (Code == kFp4)
    return type == ScaleType::e4m3 ? load_float8_over_256(header + row) * 128
                                   : (Floats)(load_bytes(header + row) << 23) * 0.5f;
  if (Code == 4 && type == ScaleType::uint8) return to_floats((Ints)load_bytes(header + row));
  return load_halves(header + 2 * row);
}

template <int Code>
ALWAYS_INLINE Segment open_segment(const IntegerLayout& layout, const uint8_t* header,
                                   int64_t index, float* scales) {
  UNROLL for (int row = 0; row < kPanelRows; row += kLanes)
    store(scales + row, read_scales<Code>(layout.scale_type, header, row));
  const uint8_t* zeros = layout.symmetric ? nullptr : header + layout.zeros_offset();
  return {header + layout.header_bytes(), scales,        zeros, layout.zero(),
          layout.chunks_in(index),        layout.segment};
}

template <int Code>
void panel_times_token(const IntegerLayout layout, const uint8_t* panel, const RoundedInputs& x,
                       int64_t token, float* sums) {
  alignas(64) float scales[kPanelRows];
  for (int64_t index = 0, count = layout.segments(); index < count; ++index) {
    const uint8_t* header = panel + index * layout.segment_bytes();
    const Segment segment = open_segment<Code>(layout, header, index, scales);
    for (int line = 0; line < layout.header_bytes(); line += 64)
      __builtin_prefetch(header + kPrefetchBytes + line, 0, 2);
    const int64_t at = index * x.tokens + token;
    add_segment<Code, kFillsBytes<Code>, 1, true>(segment, x.bytes[0] + at * segment.width,
                                                  x.segments[0] + at, sums);
    if (x.segments[1][at].step != 0)
      add_segment<Code, kFillsBytes<Code>, 1>(segment, x.bytes[1] + at * segment.width,
                                              x.segments[1] + at, sums);
  }
}

template <bool FullBytes>
void segment_times_tokens(const Segment& segment, const RoundedInputs& x, int64_t at, int tokens,
                          float* sums) {
  const auto add = [&](int plane, int first, int count) {
    with_constant<1, kTileTokens>(count, [&](auto tile) {
      add_tile<FullBytes, tile.value>(segment, x.bytes[plane] + (at + first) * segment.width,
                                      x.segments[plane] + at + first, sums + first * kPanelRows);
    });
  };
  for (int first = 0; first < tokens; first += kTileTokens) {
    const int count = smaller(kTileTokens, tokens - first);
    add(0, first, count);
    const RoundedSegment* second = x.segments[1] + at + first;
    int refined = 0;
    for (int t = 0; t < count; ++t) refined += second[t].step != 0;
    if (2 * refined > count)
      add(1, first, count);
    else
      for (int t = 0; refined && t < count; ++t)
        if (second[t].step != 0) add(1, first + t, 1);
  }
}

template <int Code>
void panel_times_tokens(const IntegerLayout layout, const uint8_t* panel, const RoundedInputs& x,
                        int64_t first, int tokens, float* sums) {
  alignas(64) uint8_t widened[kMaxSegment * kPanelRows];
  alignas(64) float scales[kPanelRows];
  for (int64_t index = 0, count = layout.segments(); index < count; ++index) {
    const uint8_t* header = panel + index * layout.segment_bytes();
    Segment segment = open_segment<Code>(layout, header, index, scales);
    for (int line = 0; line < layout.segment_bytes(); line += 64)
      __builtin_prefetch(header + layout.segment_bytes() + line, 0, 2);
    if constexpr (Code != 8) {
      Words states[kPanelRows / kLanes] = {};
      for (int chunk = 0; chunk < segment.chunks; ++chunk)
        for (int row = 0; row < kPanelRows; row += kLanes) {
          const uint8_t* codes = segment.codes + chunk * 128 * kWidth<Code>;
          UNROLL for (int quad = 0; quad < 4; ++quad)
            store(widened + chunk * 1024 + quad * 256 + row * 4,
                  read_levels<Code>(codes, quad, row, states[row / kLanes]));
        }
      segment.codes = widened;
    }
    segment_times_tokens<kFillsBytes<Code>>(segment, x, index * x.tokens + first, tokens, sums);
  }
}

void multiply_panel(const IntegerLayout& layout, const uint8_t* panel, const RoundedInputs& x,
                    int64_t first, int tokens, float* sums) {
  const int type = layout.is_fp4()          ? kFp4
                   : layout.is_non_linear() ? kNonLinear
                                            : layout.bits + kPath * layout.is_trellis();
  with_constant<2, kPath + kMostTrellisBits>(type, [&](auto code) {
    if (tokens == 1)
      panel_times_token<code.value>(layout, panel, x, first, sums);
    else
      panel_times_tokens<code.value>(layout, panel, x, first, tokens, sums);
  });
}

}  // namespace
}  // namespace compress
