// Integer weights in memory. The layout is the same for every instruction set.
//
//   matrix   panels of 64 rows, one after another, so that a thread reads one straight stream
//   panel    segments of up to 128 columns; a segment lies within one quantization group
//   segment  64 scales; 64 zero points, if asymmetric; then its chunks
//   chunk    16 columns of 64 rows, in 128 * bits bytes
//
// A quad is four adjacent codes of one row, one to a byte: what a lane of a dot-product instruction
// takes. A chunk keeps the same quad of adjacent rows in adjacent words. Codes narrower than a
// byte share their words, as kPieces says, so that most quads are at most a shift and a mask.
//
// FP4 is held the same way. Twice its values are integers, so a byte shuffle turns its codes into
// levels, and the product stays exact. So is IQ4_NL, whose levels are bytes, and so is a
// trellis: each byte of a quad follows a path of its own through the segment. NF4's levels are
// rounded to bytes, which adds under 1% to its squared error.
//
// A K-quant's segment is its block of 256 columns. Its scales are the block's units. After them
// come the units of any offsets, and then the groups' fields, in chunks as if they were codes.
// IQ3_S is held as Q3_K is. formats/quads.py says what its codes and fields mean.
//
// A codebook has no scales. Its panel begins with the rows' tables in FP16, and then again in
// signed bytes, of which each row has its own unit. Those of four rows are cut into parts of 16
// bytes, and the first parts of all rows come first.
#pragma once

#include "scalar.h"
#include "trellis_layout.h"

namespace compress {

constexpr int kPanelRows = 64, kChunkColumns = 16, kMaxSegment = 128, kBlockColumns = 256;

// The sums of this many tokens stay in L1 beside one segment.
constexpr int kBlockTokens = 96;

enum class ScaleType { float16, uint8, e4m3, e8m0, none };

// What a code stands for.
enum class Levels { even, fp4, non_linear, normal_float, trellis, by_row, quads };

// The magnitudes of each of IQ3_S's quads, one to a byte. Python sets them.
constexpr int kQuadEntries = 512;
inline uint32_t quad_codebook[kQuadEntries];

constexpr float kNormalFloats[16] = {
    -1.0f,      -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.09105004f, 0,
    0.0795803f, 0.1609302f,  0.2461123f,   0.33791524f, 0.44070983f,  0.562617f,    0.72295684f,  1};

// The levels of fp4, non_linear and normal_float, as integers that are `unit` times too large.
struct LevelTable {
  int unit, zero;
  uint8_t plus_zero[16] = {}, signed_bytes[16] = {};

  constexpr LevelTable(int unit, int zero, const float (&levels)[16]) : unit(unit), zero(zero) {
    for (int code = 0; code < 16; ++code) {
      plus_zero[code] = levels[code] * unit + zero + 0.5f;
      signed_bytes[code] = plus_zero[code] - zero;
    }
  }
};
constexpr LevelTable kLevelTables[] = {
    {2, 12, {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6}},
    {1, 128, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}},
    {124, 128, kNormalFloats}};

// All that the loops are compiled for.
struct Code {
  int bits;
  Levels levels = Levels::even;
  // A K-quant's groups have integer scales, and may have offsets. If not, the scales have a sign.
  int group = 0, field_bits = 0;
  bool has_offsets = false;

  constexpr bool operator==(const Code&) const = default;

  ALWAYS_INLINE constexpr bool has_table() const {
    return levels >= Levels::fp4 && levels <= Levels::normal_float;
  }
  ALWAYS_INLINE constexpr const LevelTable& table() const { return kLevelTables[int(levels) - 1]; }
  ALWAYS_INLINE constexpr int zero() const {
    if (levels == Levels::even) return has_offsets ? 0 : 1 << (bits - 1);
    if (levels == Levels::quads) return 16;
    return has_table() ? table().zero : levels == Levels::trellis ? kTrellisZero : 128;
  }
  // How far a level can be from the zero.
  ALWAYS_INLINE constexpr int reach() const { return has_offsets ? (1 << bits) - 1 : zero(); }
  ALWAYS_INLINE constexpr int fields() const {
    return group ? kBlockColumns / group * (1 + has_offsets) : 0;
  }
  // Fields that fill no whole chunk take a byte each in memory.
  ALWAYS_INLINE constexpr int held_field_bits() const { return fields() < 16 ? 8 : field_bits; }
};

constexpr Code kCodes[] = {
    {2}, {3}, {4}, {5}, {6}, {7}, {8},
    {4, Levels::fp4}, {4, Levels::non_linear}, {4, Levels::normal_float},
    {2, Levels::trellis}, {3, Levels::trellis}, {4, Levels::trellis}, {5, Levels::trellis},
    {2, Levels::by_row}, {3, Levels::by_row}, {4, Levels::by_row},
    {2, Levels::even, 16, 4, true},  // Q2_K
    {3, Levels::even, 16, 6},        // Q3_K
    {4, Levels::even, 32, 6, true},  // Q4_K
    {5, Levels::even, 32, 6, true},  // Q5_K
    {6, Levels::even, 16, 8},        // Q6_K
    {4, Levels::non_linear, 32, 6},  // IQ4_XS
    {3, Levels::quads, 16, 6},       // IQ3_S
};
constexpr int kCodeCount = sizeof kCodes / sizeof(Code);

struct IntegerLayout {
  int64_t rows, columns;
  int code_index, segment;
  bool symmetric;
  ScaleType scale_type;

  ALWAYS_INLINE const Code& code() const { return kCodes[code_index]; }
  ALWAYS_INLINE int scale_bytes() const {
    return scale_type == ScaleType::float16 ? 2 : scale_type != ScaleType::none;
  }
  ALWAYS_INLINE int table_entries() const {
    return code().levels == Levels::by_row ? 1 << code().bits : 0;
  }
  ALWAYS_INLINE int table_bytes() const { return 3 * kPanelRows * table_entries(); }
  // Where the zero points or the offsets' units begin, and where the fields do.
  ALWAYS_INLINE int zeros_offset() const { return kPanelRows * scale_bytes(); }
  ALWAYS_INLINE int fields_offset() const {
    return zeros_offset() + kPanelRows * (!symmetric + 2 * code().has_offsets);
  }
  ALWAYS_INLINE int header_bytes() const {
    return fields_offset() + kPanelRows / 8 * code().fields() * code().held_field_bits();
  }
  ALWAYS_INLINE int64_t panels() const { return divide_up(rows, kPanelRows); }
  ALWAYS_INLINE int64_t segments() const { return divide_up(columns, segment); }
  ALWAYS_INLINE int64_t chunks() const { return divide_up(columns, kChunkColumns); }
  ALWAYS_INLINE int segment_chunks() const { return unsigned(segment) / kChunkColumns; }
  ALWAYS_INLINE int chunks_in(int64_t index) const {
    return smaller(segment_chunks(), chunks() - index * segment_chunks());
  }
  ALWAYS_INLINE int chunk_bytes() const { return 128 * code().bits; }
  ALWAYS_INLINE int segment_bytes() const {
    return header_bytes() + segment_chunks() * chunk_bytes();
  }
  ALWAYS_INLINE int64_t panel_bytes() const {
    return table_bytes() + segments() * header_bytes() + chunks() * chunk_bytes();
  }
};

// One segment of one token, as bytes: x is close to step * byte. A step of 0 stands for no bytes.
struct RoundedSegment {
  float step;
  int32_t sum;
};

// Activations, rounded. Plane 0 holds x, and plane 1 what plane 0 missed, where that matters.
struct RoundedInputs {
  RoundedSegment* segments;  // [planes, segments, tokens]
  int8_t* bytes;             // [planes, segments, tokens, segment]
  int32_t* terms;            // [planes, segments, tokens, segment / 16]: see write_terms
  int64_t tokens, plane;     // A plane has this many RoundedSegments.
};

// Some bits of a quad's codes, which lie at the same place in each byte of a word. A row has a word
// in a chunk for every two bits of a code. An odd bit gets half a word, which rows 32 apart share.
struct Piece {
  int word, in_word, in_code, width;
};

// By the bits of a code, and by quad.
constexpr Piece kPieces[9][4][4] = {
    {},
    {},
    {{{0, 0, 0, 2}}, {{0, 2, 0, 2}}, {{0, 4, 0, 2}}, {{0, 6, 0, 2}}},
    {{{0, 0, 0, 3}}, {{0, 3, 0, 3}}, {{0, 6, 0, 2}, {1, 3, 2, 1}}, {{1, 0, 0, 3}}},
    {{{0, 0, 0, 4}}, {{0, 4, 0, 4}}, {{1, 0, 0, 4}}, {{1, 4, 0, 4}}},
    {{{0, 0, 0, 5}}, {{1, 0, 0, 5}}, {{0, 5, 2, 3}, {2, 0, 0, 2}}, {{1, 5, 0, 3}, {2, 2, 3, 2}}},
    {{{0, 0, 0, 6}}, {{1, 0, 0, 6}}, {{2, 0, 0, 6}}, {{0, 6, 0, 2}, {1, 6, 2, 2}, {2, 6, 4, 2}}},
    {{{0, 0, 0, 7}},
     {{1, 0, 0, 7}},
     {{2, 0, 0, 7}},
     {{3, 0, 0, 4}, {0, 7, 4, 1}, {1, 7, 5, 1}, {2, 7, 6, 1}}},
    {{{0, 0, 0, 8}}, {{1, 0, 0, 8}}, {{2, 0, 0, 8}}, {{3, 0, 0, 8}}}};

namespace {

// Calls visit(byte offset, shift in the word, shift in the code, mask) for each piece of a quad.
template <int Bits, class Visit>
ALWAYS_INLINE void for_each_piece(int quad, unsigned row, Visit visit) {
  const auto one = [&](const Piece piece) ALWAYS_INLINE_LAMBDA {
    const bool is_shared = Bits % 2 && piece.word == Bits / 2;
    if (piece.width)
      visit(piece.word * 256 + (is_shared ? row % 32 : row) * size_t(4),
            piece.in_word + (is_shared ? row / 32 * 4 : 0), piece.in_code,
            ((1u << piece.width) - 1) * 0x01010101u);
  };
  const Piece* pieces = kPieces[Bits][quad];
  one(pieces[0]);
  if constexpr (Bits & (Bits - 1)) one(pieces[1]);
  if constexpr (Bits == 6 || Bits == 7) one(pieces[2]), one(pieces[3]);
}

// The quads of as many rows from `row` on as Vector has words.
template <int Bits, class Vector>
ALWAYS_INLINE Vector read_quad(const uint8_t* chunk, int quad, int row) {
  Vector codes{};
  for_each_piece<Bits>(quad, row, [&](size_t offset, int from, int to, uint32_t mask) {
    const Vector word = load<Vector>(chunk + offset);
    codes |= (from >= to ? word >> (from - to) : word << (to - from)) & (mask << to);
  });
  return codes;
}

// The same for a K-quant's fields, whose quads are numbered through all their chunks.
template <Code C, class Vector>
ALWAYS_INLINE Vector read_fields(const uint8_t* fields, int quad, int row) {
  constexpr int kBits = C.held_field_bits();
  return read_quad<kBits, Vector>(fields + quad / 4 * 128 * kBits, quad % 4, row);
}

// IQ3_S: a quad's entry, from its codes and its chunk's field.
template <class Vector>
ALWAYS_INLINE Vector entry_of(Vector codes, Vector field, int quad) {
  return (codes & 0x03030303u) * 0x01041040u >> 24 | field << (8 - quad) & 256;
}

// Its levels plus 16, from its entry's odd magnitudes: 16 + m is m ^ 16, and 16 - m is m ^ 14.
template <class Vector>
ALWAYS_INLINE Vector with_signs(Vector magnitudes, Vector codes) {
  const Vector fours = codes & 0x04040404u;
  return magnitudes ^ 0x10101010u ^ ((fours << 3) - (fours >> 1));
}

// The odd scales of four chunks, one to a byte, from their fields.
template <class Vector>
ALWAYS_INLINE Vector odd_scales(Vector fields) {
  const Vector odd = (fields >> 3 & 0x00060006u) | (fields >> 9 & 0x00180018u) | 0x00010001u;
  return odd | odd << 8;
}

// Calls body.template operator()<Code>() with the layout's code.
template <class Body>
ALWAYS_INLINE void with_code(const IntegerLayout& layout, Body body) {
  with_constant<0, kCodeCount - 1>(
      layout.code_index, [&](auto index) { body.template operator()<kCodes[index.value]>(); });
}

}  // namespace
}  // namespace compress
