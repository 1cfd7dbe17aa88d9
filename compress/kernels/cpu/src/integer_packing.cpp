// Between a checkpoint's rows of bits and the panels of integer_layout.h. Packing is most of the
// time that loading a model takes, so it works on the words of four rows at once.
#include <cmath>

#include "integer.h"
#include "threads.h"

namespace compress {
namespace {

typedef uint32_t FourRows __attribute__((vector_size(16)));

// The same words of a panel's rows, side by side. No segment has more than Q6_K's.
struct Transposed {
  uint32_t words[kBlockColumns * 6 / 32 + 4][kPanelRows];

  // Reads `count` bytes of each row from `first` on, and none past `end`.
  void read(const uint8_t* first, int64_t row_bytes, int rows, int count, const uint8_t* end) {
    for (int row = 0; row < kPanelRows; row += 4)
      for (int at = 0; at < count; at += 16) {
        FourRows in[4];
        for (int r = 0; r < 4; ++r) {
          const uint8_t* from = first + smaller(row + r, rows - 1) * row_bytes + at;
          in[r] = end - from >= 16 ? load<FourRows>(from) : last_bytes(from, end - from);
        }
        const auto low = [](FourRows a, FourRows b) { return FourRows{a[0], b[0], a[1], b[1]}; };
        const auto high = [](FourRows a, FourRows b) { return FourRows{a[2], b[2], a[3], b[3]}; };
        const FourRows a = low(in[0], in[2]), b = low(in[1], in[3]);
        const FourRows c = high(in[0], in[2]), d = high(in[1], in[3]);
        store(words[at / 4] + row, low(a, b));
        store(words[at / 4 + 1] + row, high(a, b));
        store(words[at / 4 + 2] + row, low(c, d));
        store(words[at / 4 + 3] + row, high(c, d));
      }
  }

  static __attribute__((noinline)) FourRows last_bytes(const uint8_t* from, int64_t count) {
    FourRows words{};
    memcpy(&words, from, count);
    return words;
  }
};

// Four codes that follow each other in a stream of bits, to one in each byte.
template <int Bits>
ALWAYS_INLINE FourRows spread(FourRows stream) {
  if constexpr (Bits == 8) return stream;
  constexpr uint32_t two = (1u << 2 * Bits) - 1, one = ((1u << Bits) - 1) * 0x10001u;
  const FourRows pairs = (stream & two) | (stream << (16 - 2 * Bits) & two << 16);
  return (pairs & one) | (pairs << (8 - Bits) & one << 8);
}

template <int Bits>
uint32_t gather(uint32_t quad) {
  const uint32_t pairs = (quad & 0x00FF00FF) | (quad >> 8 & 0x00FF00FF) << Bits;
  return (pairs & 0xFFFF) | (pairs >> 16) << 2 * Bits;
}

// Packs Quads of Bits-bit codes, from bit Start of `words` on, into a chunk of Held-bit codes.
template <int Bits, int Held, int Quads, int Start>
void pack_chunk(const uint32_t (*words)[kPanelRows], uint8_t* chunk) {
  // Rows 32 apart may share a word.
  for (int row = 0; row < kPanelRows / 2; row += 4) {
    FourRows packed[Held] = {};
    _Pragma("GCC unroll 8") for (int part = 0; part < 2 * Quads; ++part) {
      const int quad = part / 2, half = part % 2 * 32, bit = Start + quad * 4 * Bits;
      FourRows stream = load<FourRows>(words[bit / 32] + half + row) >> bit % 32;
      if (bit % 32 + 4 * Bits > 32)
        stream |= load<FourRows>(words[bit / 32 + 1] + half + row) << (32 - bit % 32);
      const FourRows codes = spread<Bits>(stream);
      for_each_piece<Held>(quad, half, [&](size_t offset, int in_word, int in_code, uint32_t mask) {
        packed[offset / 128] |= (codes >> in_code & mask) << in_word;
      });
    }
    for (int part = 0; part < Held * Quads / 4; ++part)
      store(chunk + 128 * part + 4 * row, packed[part]);
  }
}

template <int Bits, int Held = Bits, int Quads = 4>
void pack_chunks(const Transposed& from, int chunks, uint8_t* to) {
  for (int chunk = 0; chunk < chunks; ++chunk, to += 128 * Held)
    if (const auto* words = from.words + chunk * Bits / 2; chunk * Bits % 2)
      pack_chunk<Bits, Held, Quads, Bits % 2 * 16>(words, to);
    else
      pack_chunk<Bits, Held, Quads, 0>(words, to);
}

// Writes up to `left` bytes of one row's stream.
template <int Bits, int Held = Bits, int Quads = 4>
void unpack_chunks(const uint8_t* from, int chunks, int row, uint8_t* stream, int64_t left) {
  for (int chunk = 0; chunk < chunks; ++chunk, from += 128 * Held) {
    uint64_t eights[2] = {};
    for (int quad = 0; quad < Quads; ++quad)
      eights[quad / 2] |= uint64_t(gather<Bits>(read_quad<Held, uint32_t>(from, quad, row)))
                          << (quad % 2 * 4 * Bits);
    uint8_t bytes[2 * Bits];
    memcpy(bytes, eights, Bits);
    memcpy(bytes + Bits, eights + 1, Bits);
    memcpy(stream + chunk * 2 * Bits, bytes, smaller(2 * Bits, left - chunk * 2 * Bits));
  }
}

// Where the parts of a group's stored scale lie. A K-quant's is its block's header.
template <Code C>
struct StoredScale {
  static constexpr int kFieldBytes = C.fields() * C.field_bits / 8;
  static constexpr int kUnitsAt = C.has_offsets ? 0 : kFieldBytes;
  static constexpr int kFieldsAt = C.has_offsets ? 4 : 0;
  static constexpr int kFieldQuads = C.fields() < 16 ? 2 : 4, kFieldChunks = (C.fields() + 15) / 16;
};

}  // namespace

void IntegerLinear::pack_table(const uint8_t* halves, int64_t row) {
  const int entries = layout.table_entries(), lane = row % kPanelRows;
  memcpy(table_of(row), halves, 2 * entries);
  const auto level = [&](int code) { return from_half(load<uint16_t>(halves + 2 * code)); };
  float largest = 0;
  for (int code = 0; code < entries; ++code) largest = std::max(largest, std::abs(level(code)));
  factors_[row] = largest / 127;
  uint8_t* bytes = header_of(row, 0) - kPanelRows * entries + lane / 4 * 16;
  for (int code = 0; code < entries; ++code) {
    const int at = lane % 4 * entries + code;
    bytes[at / 16 * 4 * kPanelRows + at % 16] = largest ? lrintf(level(code) / largest * 127) : 0;
  }
}

void IntegerLinear::pack(const StoredIntegers& from, uint8_t* memory, int threads) {
  memory_ = memory;
  const int64_t stride = groups(), scale_bytes = stored_scale_bytes();
  const auto pack_segment = [&]<Code C>(int64_t first, int64_t segment) {
    using Stored = StoredScale<C>;
    const int count = smaller(kPanelRows, rows - first), chunks = layout.chunks_in(segment);
    const int64_t at = first * stride + segment * layout.segment / group;
    uint8_t* header = header_of(first, segment);
    uint8_t* second = header + layout.zeros_offset();
    if (count < kPanelRows) memset(header, 0, layout.header_bytes());
    for (int row = 0; row < count; ++row) {
      const uint8_t* scale = from.scales + scale_bytes * (at + row * stride) + Stored::kUnitsAt;
      if constexpr (C.levels == Levels::by_row) {
        if (segment == 0) pack_table(scale, first + row);
      } else if (scale_bytes == 1) {
        header[row] = *scale;
      } else {
        store(header + 2 * row, load<uint16_t>(scale));
      }
      if (C.has_offsets) store(second + 2 * row, load<uint16_t>(scale + 2));
      if (from.zeros) second[row] = from.zeros[at + row * stride];
    }
    Transposed words;
    if constexpr (C.group) {
      words.read(from.scales + scale_bytes * at + Stored::kFieldsAt, scale_bytes * stride, count,
                 Stored::kFieldBytes, from.scales + scale_bytes * stride * rows);
      pack_chunks<C.field_bits, C.held_field_bits(), Stored::kFieldQuads>(
          words, Stored::kFieldChunks, header + layout.fields_offset());
    }
    const int64_t byte = segment * layout.segment * C.bits / 8;
    words.read(from.codes + first * row_bytes() + byte, row_bytes(), count,
               smaller(chunks * 2 * C.bits, row_bytes() - byte), from.codes + rows * row_bytes());
    pack_chunks<C.bits>(words, chunks, header + layout.header_bytes());
  };
  // Each thread takes one stretch, so that no two fault in the same huge page.
  const int64_t panels = layout.panels();
  parallel_for(threads, threads, [&](int64_t part) {
    with_code(layout, [&]<Code C>() {
      for (int64_t panel = panels * part / threads; panel < panels * (part + 1) / threads; ++panel)
        for (int64_t segment = 0; segment < layout.segments(); ++segment)
          pack_segment.template operator()<C>(panel * kPanelRows, segment);
    });
  });
}

void IntegerLinear::unpack(const StoredIntegers& to, int threads) const {
  const int unit_bytes = layout.scale_bytes();
  parallel_for(rows, threads, [&](int64_t row) {
    with_code(layout, [&]<Code C>() {
      using Stored = StoredScale<C>;
      const int lane = row % kPanelRows;
      for (int64_t segment = 0; segment < layout.segments(); ++segment) {
        const uint8_t* header = header_of(row, segment);
        const uint8_t* second = header + layout.zeros_offset();
        const int64_t at = row * groups() + segment * layout.segment / group;
        uint8_t* scale = to.scales + stored_scale_bytes() * at;
        memcpy(scale + Stored::kUnitsAt, header + unit_bytes * lane, unit_bytes);
        if (C.levels == Levels::by_row) memcpy(scale, table_of(row), 2 << C.bits);
        if (C.has_offsets) memcpy(scale + 2, second + 2 * lane, 2);
        if (to.zeros) to.zeros[at] = second[lane];
        if constexpr (C.group)
          unpack_chunks<C.field_bits, C.held_field_bits(), Stored::kFieldQuads>(
              header + layout.fields_offset(), Stored::kFieldChunks, lane,
              scale + Stored::kFieldsAt, Stored::kFieldBytes);
        const int64_t byte = segment * layout.segment * C.bits / 8;
        unpack_chunks<C.bits>(header + layout.header_bytes(), layout.chunks_in(segment), lane,
                              to.codes + row * row_bytes() + byte, row_bytes() - byte);
      }
    });
  });
}

void ternary_to_two_bits(const uint8_t* fractions, int64_t columns, uint8_t* codes) {
  constexpr uint8_t kPowers[] = {1, 3, 9, 27, 81};
  for (int64_t chunk = 0; chunk * kChunkColumns < columns; ++chunk) {
    typedef uint8_t Sixteen __attribute__((vector_size(16)));
    const Sixteen shifted = load<Sixteen>(fractions + chunk / 5 * 16) * kPowers[chunk % 5];
    // A true comparison is -1. Codes are the digits plus 1, so that their zero is 2.
    const auto quads = (FourRows)(1 - (shifted > 85) - (shifted > 170));
    const FourRows pairs = quads | quads >> 6, fours = pairs | pairs >> 12;
    for (int quad = 0; quad < 4 && chunk * kChunkColumns + 4 * quad < columns; ++quad)
      codes[4 * chunk + quad] = fours[quad];
  }
}

}  // namespace compress
