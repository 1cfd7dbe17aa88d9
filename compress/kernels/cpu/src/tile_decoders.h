// One decoder for each leaf of tile_layout.h. It is made for one group of one row, from the row's
// scales and the group's index, and gives a vector of weights from a column on.
#pragma once

#include "integer_layout.h"
#include "simd.h"
#include "tile_layout.h"

namespace compress {
namespace {

template <Leaf Type>
struct PlainDecoder {
  static constexpr int kBits = Type == Leaf::float32 ? 32 : 16;
  ALWAYS_INLINE void open(const uint8_t*, int64_t) {}
  ALWAYS_INLINE Floats operator()(const uint8_t* row, uint64_t column) const {
    if (Type == Leaf::float32) return load<Floats>(row + 4 * column);
    if (Type == Leaf::float16) return load_halves(row + 2 * column);
    return (Floats)(load_shorts(row + 2 * column) << 16);
  }
};

struct Float8Decoder {
  static constexpr int kBits = 8;
  float scale;
  ALWAYS_INLINE void open(const uint8_t* scales, int64_t group) {
    scale = 256 * load<float>(scales + 4 * group);
  }
  ALWAYS_INLINE Floats operator()(const uint8_t* row, uint64_t column) const {
    return load_float8_over_256(row + column) * scale;
  }
};

// A byte is a sign, an exponent of 5 bits, and the place of the mantissa's one set bit.
struct Rf8Decoder {
  static constexpr int kBits = 8;
  float scale;
  ALWAYS_INLINE void open(const uint8_t* scales, int64_t group) {
    scale = load<float>(scales + 4 * group);
  }
  ALWAYS_INLINE Floats operator()(const uint8_t* row, uint64_t column) const {
    const Words code = load_bytes(row + column), size = code % 128;
    const Words bits = (size / 4 + 96) << 23 | splat<Words>(1u << 19) << size % 4;
    return (Floats)((bits & (Words)(size != 0)) | code / 128 << 31) * scale;
  }
};

// The table repeats after 2^Bits entries, so the bits above a code need no mask.
template <int Bits>
struct LookupDecoder {
  static constexpr int kBits = Bits;
  Table table;
  ALWAYS_INLINE Floats operator()(const uint8_t* row, uint64_t column) const {
    const uint8_t* bytes = row + column / 8 * Bits;
    Words eights = splat<Words>(load<uint32_t>(bytes) >> (kLanes < 8 ? column % 8 * Bits : 0));
    if (kLanes > 8)
      eights = lane_numbers() < 8 ? eights : splat<Words>(load<uint32_t>(bytes + Bits));
    return look_up(table, eights >> lane_numbers() % 8 * Bits);
  }
};

template <int Bits>
struct TableDecoder : LookupDecoder<Bits> {
  ALWAYS_INLINE void open(const uint8_t* halves, int64_t) {
    uint16_t repeated[16];
    UNROLL for (int i = 0; i < 16; i += 1 << Bits) memcpy(repeated + i, halves, 2 << Bits);
    UNROLL for (int i = 0; i < 16; i += kLanes)
      this->table.parts[i / kLanes] = load_halves(repeated + i);
  }
};

// A group has an FP16 scale for each plane, and its table is all their signed sums.
template <int Bits>
struct PlanesDecoder : LookupDecoder<Bits> {
  ALWAYS_INLINE void open(const uint8_t* scales, int64_t group) {
    UNROLL for (int i = 0; i < 16; i += kLanes) {
      Floats sums = {};
      UNROLL for (int plane = 0; plane < Bits; ++plane) {
        const Words signs = ~(lane_numbers() + uint32_t(i)) >> plane << 31;
        sums += (Floats)((Words)splat_half(scales + 2 * (group * Bits + plane)) ^ signs);
      }
      this->table.parts[i / kLanes] = sums;
    }
  }
};

// For the values of a pruned weight.
struct NormalFloatDecoder : LookupDecoder<4> {
  ALWAYS_INLINE void open(const uint8_t* scales, int64_t group) {
    const Floats scale = splat_half(scales + 2 * group);
    UNROLL for (int i = 0; i < 16; i += kLanes)
      table.parts[i / kLanes] = load<Floats>(kNormalFloats + i) * scale;
  }
};

// 16 columns take 24 bytes: nibbles that choose their exponents, then their signs and mantissas.
struct WindowedDecoder {
  static constexpr int kBits = 12;
  const uint8_t* exponents;
  ALWAYS_INLINE void open(const uint8_t* table, int64_t) { exponents = table; }
  ALWAYS_INLINE Floats operator()(const uint8_t* row, uint64_t column) const {
    const uint8_t* run = row + column / 16 * 24;
    const unsigned first = kLanes < 16 ? column % 16 : 0;
    Words nibbles = splat<Words>(load<uint32_t>(run + first / 8 * 4));
    if (kLanes > 8) nibbles = lane_numbers() < 8 ? nibbles : splat<Words>(load<uint32_t>(run + 4));
    const Words codes = nibbles >> (lane_numbers() + first) % 8 * 4 & 15;
    const Words rest = (Words)load_signed_bytes(run + 8 + first) << 16 & 0x807F0000u;
    return (Floats)(look_up_bytes(exponents, codes) << 23 | rest);  // Code 0 has the exponent 0.
  }
};

// For the values of a pruned weight. A group has its scale and its zero, both in FP16.
template <int Bits>
struct IntegerDecoder {
  static constexpr int kBits = Bits;
  Floats scale, zero;
  ALWAYS_INLINE void open(const uint8_t* pairs, int64_t group) {
    scale = splat_half(pairs + 4 * group), zero = splat_half(pairs + 4 * group + 2);
  }
  ALWAYS_INLINE Floats operator()(const uint8_t* row, uint64_t column) const {
    const Words bit = (lane_numbers() + uint32_t(kLanes < 16 ? column % 16 : 0)) * Bits;
    const Words places = bit / 8 | (bit / 8 + 1) % 16 << 8;
    const Words pairs = look_up_bytes(row + column / 16 * 2 * Bits, places);
    return (to_floats((Ints)(pairs >> bit % 8 & ((1 << Bits) - 1))) - zero) * scale;
  }
};

template <class Body>
ALWAYS_INLINE void with_decoder(Leaf leaf, Body body) {
  switch (leaf) {
    case Leaf::float32: return body(PlainDecoder<Leaf::float32>{});
    case Leaf::float16: return body(PlainDecoder<Leaf::float16>{});
    case Leaf::bfloat16: return body(PlainDecoder<Leaf::bfloat16>{});
    case Leaf::float8: return body(Float8Decoder{});
    case Leaf::normal_float: return body(NormalFloatDecoder{});
    case Leaf::table2: return body(TableDecoder<2>{});
    case Leaf::table3: return body(TableDecoder<3>{});
    case Leaf::table4: return body(TableDecoder<4>{});
    case Leaf::windowed: return body(WindowedDecoder{});
    case Leaf::rf8: return body(Rf8Decoder{});
    case Leaf::planes2: return body(PlanesDecoder<2>{});
    case Leaf::planes3: return body(PlanesDecoder<3>{});
    case Leaf::planes4: return body(PlanesDecoder<4>{});
    default:
      with_constant<2, 8>(int(leaf) - int(Leaf::integer2) + 2,
                          [&](auto bits) { body(IntegerDecoder<bits.value>{}); });
  }
}

}  // namespace
}  // namespace compress
