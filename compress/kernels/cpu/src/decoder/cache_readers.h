// One reader for each way of storing a row. It gives a vector of levels from a column on.
#pragma once

#include "../simd.h"
#include "cache_layout.h"
#include "nibble_loops.h"

namespace compress::decoder_loops {
namespace {

struct Float32 {
  static constexpr int kBits = 32;
  ALWAYS_INLINE static float narrow(float x) { return x; }
  ALWAYS_INLINE Floats operator()(const uint8_t* row, int column) const {
    return load<Floats>(row + 4 * column);
  }
};

struct BFloat16 {
  static constexpr int kBits = 16;
  ALWAYS_INLINE static uint16_t narrow(float x) {
    const uint32_t bits = load<uint32_t>(&x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  ALWAYS_INLINE Floats operator()(const uint8_t* row, int column) const {
    return (Floats)(load_shorts(row + 2 * column) << 16);
  }
};

struct Float16 {
  static constexpr int kBits = 16;
  // The product moves the exponent. Values past the range saturate.
  ALWAYS_INLINE static uint16_t narrow(float x) {
    const float moved = __builtin_fabsf(x) * 0x1p-112f;
    const uint32_t bits = load<uint32_t>(&moved), sign = load<uint32_t>(&x) >> 16 & 0x8000;
    return sign | smaller(0x7BFF, (bits + 0xFFF + (bits >> 13 & 1)) >> 13);
  }
  ALWAYS_INLINE Floats operator()(const uint8_t* row, int column) const {
    return load_halves(row + 2 * column);
  }
};

struct Int8 {
  static constexpr int kBits = 8;
  ALWAYS_INLINE Floats operator()(const uint8_t* row, int column) const {
    return to_floats((Ints)load_bytes(row + column) - 128);
  }
};

struct SignedLevels {
  static constexpr int kBits = 8;
  ALWAYS_INLINE Floats operator()(const uint8_t* row, int column) const {
    return to_floats(load_signed_bytes(row + column));
  }
};

struct Float8 {
  static constexpr int kBits = 8;
  ALWAYS_INLINE Floats operator()(const uint8_t* row, int column) const {
    return 256 * load_float8_over_256(row + column);
  }
};

// Each lane's code, in its low bits. It reads among the 16 codes around a column, and no further.
template <int Bits>
ALWAYS_INLINE Words codes_at(const uint8_t* row, unsigned column) {
  constexpr int kLastWord = 2 * Bits - 4;
  const uint8_t* bytes = row + column / 16 * 2 * Bits;
  const Words place = lane_numbers() + (kLanes < 16 ? column % 16 : 0);
  if constexpr (Bits <= 2)
    return splat<Words>(Bits == 1 ? load<uint16_t>(bytes) : load<uint32_t>(bytes)) >> place * Bits;
  Words words =
      splat<Words>(load<uint32_t>(bytes + (kLanes < 16 ? column / 8 % 2 * kLastWord : 0)));
  if (kLanes == 16) words = place < 8 ? words : splat<Words>(load<uint32_t>(bytes + kLastWord));
  return words >> (place * Bits - place / 8 * 8 * kLastWord);
}

template <int Bits>
struct Tabled {
  static constexpr int kBits = Bits;
  Table table;
  ALWAYS_INLINE Floats operator()(const uint8_t* row, unsigned column) const {
    return look_up(table, codes_at<Bits>(row, column));
  }
};

template <class Body>
ALWAYS_INLINE void with_exact_reader(CacheType type, Body body) {
  if (type == CacheType::float32) return body(Float32{});
  type == CacheType::bfloat16 ? body(BFloat16{}) : body(Float16{});
}

// For any rows but sparse ones.
template <class Body>
ALWAYS_INLINE void with_reader(const Rows& rows, int head, Body body) {
  if (rows.type == CacheType::int8) return body(Int8{});
  if (rows.type == CacheType::float8) return body(Float8{});
  if (rows.type != CacheType::table) return with_exact_reader(rows.type, body);
  with_constant<1, 4>(rows.bits, [&]<int Bits>(Constant<Bits>) {
    body(Tabled<Bits>{load<Table>(rows.levels + 16 * head)});
  });
}

// Calls body(reader, codes) for `count` rows. Where vectors are too short for a table of floats,
// one of whole numbers is twice as quick as bytes, so the rows are first made bytes in `room`.
template <class Body>
ALWAYS_INLINE void with_rows(const Rows& rows, int head, int64_t first, int count, int width,
                             uint8_t* room, Body body) {
  const uint8_t* codes = rows.codes + first * rows.row_bytes;
  if (kLanes == 16 || !rows.byte_levels || rows.bits % 2 || width % sizeof(Words))
    return with_reader(rows, head, [&](auto reader) { body(reader, codes); });
  uint8_t table[16];
  memcpy(table, rows.byte_levels + 16 * head, sizeof table);
  for (int i = 0, bits = rows.bits; i < count * width; i += sizeof(Words)) {
    __builtin_prefetch(codes + (i + count * width) * bits / 8, 0, 2);
    Words x = bits == 4 ? load_shorts(codes + i / 2) : load_bytes(codes + i / 4);
    x = bits == 4 ? (x | x << 8) & 0x00FF00FFu : (x | x << 12) & 0x000F000Fu;
    x = bits == 4 ? (x | x << 4) & 0x0F0F0F0Fu : (x | x << 6) & 0x03030303u;
    store(room + i, look_up_bytes(table, x));
  }
  body(SignedLevels{}, room);
}

void store_row(CacheType type, void* rows, int64_t position, const float* x, int width) {
  with_exact_reader(type, [&]<class Reader>(Reader) {
    auto* row = static_cast<decltype(Reader::narrow(0))*>(rows) + position * width;
    for (int i = 0; i < width; ++i) row[i] = Reader::narrow(x[i]);
  });
}

// A bitmap, then the values that it marks, in FP16.
void widen_sparse(const uint8_t* row, int64_t row_bytes, int width, float* out) {
  memset(out, 0, width * sizeof(float));
  const uint8_t *value = row + width / 8, *end = row + row_bytes;
  for (int first = 0; first < width; first += 16)
    for (unsigned marks = load<uint16_t>(row + first / 8); marks && value < end; value += 2) {
      out[first + __builtin_ctz(marks)] = from_half(load<uint16_t>(value));
      marks &= marks - 1;
    }
}

void scale_rows(const Rows& rows, int64_t first, int count, int width, float* out) {
  const int size = width / rows.groups;
  for (int64_t group = first * rows.groups; group < (first + count) * rows.groups; ++group) {
    const Floats scale = rows.exponents
                             ? (Floats)splat<Words>(uint32_t(rows.exponents[group]) << 23)
                             : splat_half(rows.scales + group);
    const Floats offset = rows.offsets ? splat_half(rows.offsets + group) : Floats{};
    for (int i = 0; i < size; i += kLanes, out += kLanes)
      store(out, load<Floats>(out) * scale + offset);
  }
}

void scale_channels(const Rows& rows, int head, int count, int width, float* out) {
  for (int i = 0, at = head * width; i < width; i += kLanes, at += kLanes) {
    const Floats scale =
        rows.channel_scales ? load_halves(rows.channel_scales + at) : splat<Floats>(1.0f);
    const Floats offset = load_halves(rows.channel_offsets + at);
    for (float* x = out + i; x < out + count * width; x += width)
      store(x, load<Floats>(x) * scale + offset);
  }
}

// Gives out[count, width], and may write a vector more. Only exact rows can have any width.
void widen_rows(const Rows& rows, int head, int64_t first, int count, int width, float* out) {
  if (has_nibbles(rows, width)) return widen_nibbles(rows, head, first, count, width, out);
  const uint8_t* codes = rows.codes + first * rows.row_bytes;
  if (rows.type == CacheType::sparse)
    for (int row = 0; row < count; ++row)
      widen_sparse(codes + row * rows.row_bytes, rows.row_bytes, width, out + row * width);
  else
    with_reader(rows, head, [&]<class Reader>(Reader reader) {
      const int values = count * width, whole = values / kLanes * kLanes;
      for (int i = 0; i < whole; i += kLanes) store(out + i, reader(codes, i));
      if (whole == values) return;
      uint8_t rest[sizeof(Floats)] = {};
      memcpy(rest, codes + whole * Reader::kBits / 8, (values - whole) * Reader::kBits / 8);
      store(out + whole, reader(rest, 0));
    });
  if (rows.scales || rows.exponents) scale_rows(rows, first, count, width, out);
  if (rows.channel_offsets) scale_channels(rows, head, count, width, out);
}

}  // namespace
}  // namespace compress::decoder_loops
