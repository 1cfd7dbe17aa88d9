// Integer weights in memory. The layout is the same for every instruction set.
//
//   matrix   panels of 64 rows, one after another, so that a thread reads one straight stream
//   panel    segments of up to 128 columns; a segment lies within one quantization group
//   segment  64 scales; 64 zero points, if asymmetric; then its chunks
//   chunk    16 columns of 64 rows, in 128 * bits bytes
//
// A quad is four adjacent codes of one row, one to a byte: what a lane of a dot-product instruction
// takes. A chunk keeps the same quad of adjacent rows in adjacent words. Codes narrower than a
// byte are split into planes of 4, 2 and 1 bits, so that a quad is a shift and a mask per plane.
//
// FP4 is held the same way. Twice its values are integers, so a byte shuffle turns its codes into
// levels, and the product stays exact. So is IQ4_NL, whose levels are bytes, and so is a
// trellis: each byte of a quad follows a path of its own through the segment.
#pragma once

#include "scalar.h"
#include "trellis_layout.h"

namespace compress {

constexpr int kPanelRows = 64, kChunkColumns = 16, kMaxSegment = 128;

// The sums of this many tokens stay in L1 beside one segment.
constexpr int kBlockTokens = 96;

// IQ4_NL and a trellis come with FP16 scales of their own names, and FP4 with the last two.
enum class ScaleType { float16, non_linear, trellis, uint8, e4m3, e8m0 };

constexpr int kFp4Zero = 12;
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

constexpr uint8_t kNonLinearLevels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                          129, 141, 153, 166, 181, 197, 217, 241};

struct IntegerLayout {
  int64_t rows, columns;
  int bits, segment;
  bool symmetric;
  ScaleType scale_type;

  ALWAYS_INLINE bool is_fp4() const { return scale_type >= ScaleType::e4m3; }
  ALWAYS_INLINE bool is_non_linear() const { return scale_type == ScaleType::non_linear; }
  ALWAYS_INLINE bool is_trellis() const { return scale_type == ScaleType::trellis; }
  ALWAYS_INLINE int zero() const {
    if (is_trellis()) return kTrellisZero;
    return is_fp4() ? kFp4Zero : is_non_linear() ? 128 : 1 << (bits - 1);
  }
  ALWAYS_INLINE int level(int code, int state) const {
    if (is_trellis() && bits <= kMostTrellisBits)
      return kTrellis.levels[bits][code << 1 ^ kTrellis.turns[state]];
    return is_fp4() ? kFp4Levels[code] : is_non_linear() ? kNonLinearLevels[code] : code;
  }
  ALWAYS_INLINE int scale_bytes() const { return scale_type < ScaleType::uint8 ? 2 : 1; }
  ALWAYS_INLINE int zeros_offset() const { return kPanelRows * scale_bytes(); }
  ALWAYS_INLINE int64_t panels() const { return divide_up(rows, kPanelRows); }
  ALWAYS_INLINE int64_t segments() const { return divide_up(columns, segment); }
  ALWAYS_INLINE int64_t chunks() const { return divide_up(columns, kChunkColumns); }
  ALWAYS_INLINE int chunks_in(int64_t index) const {
    return smaller(segment / kChunkColumns, chunks() - index * (segment / kChunkColumns));
  }
  ALWAYS_INLINE int header_bytes() const { return zeros_offset() + kPanelRows * !symmetric; }
  ALWAYS_INLINE int chunk_bytes() const { return 128 * bits; }
  ALWAYS_INLINE int segment_bytes() const {
    return header_bytes() + segment / kChunkColumns * chunk_bytes();
  }
  ALWAYS_INLINE int64_t panel_bytes() const {
    return segments() * header_bytes() + chunks() * chunk_bytes();
  }
};

// One segment of one token, as bytes: x is close to step * byte. A step of 0 stands for no bytes.
struct RoundedSegment {
  float step;
  int32_t sum;
};

// Activations, rounded. Plane 0 holds x, and plane 1 what plane 0 missed, where that matters.
struct RoundedInputs {
  int8_t* bytes[2];             // [segments, tokens, segment]
  RoundedSegment* segments[2];  // [segments, tokens]
  int64_t tokens;
};

namespace {

// Calls visit(byte offset, shift in the word, shift in the code, mask) for each plane of a quad.
template <int Bits, class Visit>
ALWAYS_INLINE void for_each_plane(int quad, int row, Visit visit) {
  if constexpr (Bits == 8) visit(quad * 256 + row * 4, 0, 0, 0xFFFFFFFFu);
  if constexpr (Bits & 4) visit(quad / 2 * 256 + row * 4, quad % 2 * 4, 0, 0x0F0F0F0Fu);
  if constexpr (Bits & 2) visit((Bits & 4) * 128 + row * 4, quad * 2, Bits & 4, 0x03030303u);
  if constexpr (Bits & 1)
    visit((Bits & 6) * 128 + row % 32 * 4, quad + row / 32 * 4, Bits & 6, 0x01010101u);
}

// The quads of as many rows from `row` on as Vector has words.
template <int Bits, class Vector>
ALWAYS_INLINE Vector read_quad(const uint8_t* chunk, int quad, int row) {
  Vector codes{};
  for_each_plane<Bits>(quad, row, [&](int offset, int from, int to, uint32_t mask) {
    const Vector word = load<Vector>(chunk + offset);
    codes |= (from >= to ? word >> (from - to) : word << (to - from)) & (mask << to);
  });
  return codes;
}

}  // namespace
}  // namespace compress
