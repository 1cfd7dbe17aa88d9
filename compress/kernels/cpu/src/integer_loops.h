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
constexpr Code kBytes{8};

// The header of a segment, decoded for each row.
struct RowScales {
  float scales[kPanelRows], offset_units[kPanelRows];
  int32_t factors[kBlockColumns / 16][kPanelRows];  // Each group's integer scale.
  int32_t offsets[kBlockColumns / 32][kPanelRows];  // Pairs of groups', as in write_terms.
  uint32_t fields[kBlockColumns / 16][kPanelRows];  // IQ3_S's, by chunk.
};

// One segment of one panel.
struct Segment {
  const uint8_t* codes;
  const float* scales;
  const uint8_t* zeros;  // Null if all rows share `zero`.
  int zero, chunks, width;
  const RowScales* groups = nullptr;  // For a K-quant.
  const uint8_t* tables = nullptr;    // For a codebook, or else RowScales::fields.
  const uint8_t* ahead = nullptr;     // What to prefetch while the first codes are read.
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
    const uint8_t *line = next, *stop = next + smaller(end - next, 64 * lines);
    ROLLED for (; line < stop; line += 64) __builtin_prefetch(line, 0, 2);
    next = stop;
  }
};

// For a trellis: the low bits of the codes in the four quads before, by their place in a chunk.
struct Path {
  Words low_bits[4] = {};
  int quads = 0;  // For IQ3_S: how many have been read.
};

template <int Bits>
ALWAYS_INLINE Words follow_path(Words codes, int quad, Path& path) {
  const Words upper = codes ^ path.low_bits[(quad + 3) % 4] ^ path.low_bits[quad];
  const Words parity = path.low_bits[(quad + 2) % 4];
  path.low_bits[quad] = codes & 0x01010101u;
  if constexpr (Bits > 3 && kLanes > 4) {  // x86 looks up only 16 entries at once.
    typedef int8_t Each __attribute__((vector_size(kLanes * 4)));
    const auto even = (Each)look_up_wide<1 << Bits>(kTrellis.by_parity[Bits][0], upper);
    const auto odd = (Each)look_up_wide<1 << Bits>(kTrellis.by_parity[Bits][1], upper);
    return (Words)((Each)(parity << 7) < 0 ? odd : even);
  }
  return look_up_wide<2 << Bits>(kTrellis.levels[Bits], (upper + upper) | parity);
}

// A shuffle has 16 entries for four rows, so wider codes take one for each part of their tables.
template <int Bits>
ALWAYS_INLINE Words look_up_by_row(const uint8_t* tables, Words codes) {
  constexpr int kRowsInPart = 16 >> Bits;
  const Words indices = codes | (lane_numbers() % kRowsInPart << Bits) * 0x01010101u;
  Words levels = shuffle_bytes(load<Words>(tables), indices);
  UNROLL for (int part = 1; part < 4 / kRowsInPart; ++part) {
    const Words found = shuffle_bytes(load<Words>(tables + part * 4 * kPanelRows), indices);
    levels = lane_numbers() % 4 / kRowsInPart == unsigned(part) ? found : levels;
  }
  return levels;
}

ALWAYS_INLINE Words look_up_quads(Words codes, int quad, const uint8_t* fields) {
  uint32_t entries[kLanes];
  store(entries, entry_of(codes, load<Words>(fields), quad));
  asm("" : "+m"(entries));  // Or each is taken out of its register, which is slower.
  return with_signs(gather(quad_codebook, entries), codes);
}

// A segment's quads must be read in order, with a new Path.
template <Code C>
ALWAYS_INLINE Words read_levels(const uint8_t* chunk, int quad, int row, Path& path,
                                const uint8_t* tables) {
  const Words codes = read_quad<C.bits, Words>(chunk, quad, row);
  if constexpr (C.levels == Levels::trellis)
    return follow_path<C.bits>(codes, quad, path);
  else if constexpr (C.levels == Levels::by_row)
    return look_up_by_row<C.bits>(tables + 4 * row, codes) ^ (kMovesSigns ? 0 : 0x80808080u);
  else if constexpr (C.levels == Levels::quads)
    return look_up_quads(codes, quad, tables + 4 * (path.quads++ / 4 * kPanelRows + row));
  else if constexpr (C.has_table())
    return look_up_bytes(dot_of(C).is_signed ? C.table().signed_bytes : C.table().plus_zero, codes);
  return codes;
}

// Vectors of rows by Tokens, summed in registers over one segment, whose codes are of type Stored.
template <Code Stored, Dot D, int Tokens, int Vectors, bool Streaming>
class RegisterTile {
 public:
  ALWAYS_INLINE RegisterTile(const Segment& segment, int row, const RoundedInputs& x,
                             const Tile& tile)
      : segment_(segment),
        tile_(tile),
        row_(row),
        chunks_(D.group ? kBlockColumns / kChunkColumns : segment.chunks),
        width_(D.group ? kBlockColumns : segment.width),
        rounded_(x.segments + tile.first),
        terms_(x.terms + (D.run ? tile.first * (width_ >> 4) : 0)),
        codes_(segment.codes),
        bytes_(x.bytes + tile.first * width_) {}

  // sums[token, row] += the segment's share.
  ALWAYS_INLINE void add() {
    Ints totals[Tokens][Vectors];
    start(totals);
    if (chunks_ < 1) __builtin_unreachable();
    if constexpr (D.run == 0) {
      ROLLED for (int chunk = 0; chunk < chunks_; ++chunk) add_chunk(chunk, totals);
    } else {
      ROLLED for (int first = 0; first < chunks_; first += D.run) add_run_from(first, totals);
    }
    UNROLL for (int v = 0; v < Vectors; ++v) {
      UNROLL for (int t = 0; t < Tokens; ++t) add_scaled(totals[t][v], t, row_ + v * kLanes);
    }
  }

 private:
  // Takes off the zero, or what the runs' terms leave of it.
  ALWAYS_INLINE void start(Ints (&totals)[Tokens][Vectors]) const {
    const int taken = D.run ? segment_.zero : kDotBias<D.full_bytes>;
    const auto sum = [&](int t) { return rounded_[t * tile_.stride].sum; };
    if (!D.group && segment_.zeros) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Ints left = taken - (Ints)load_bytes(segment_.zeros + row_ + v * kLanes);
        UNROLL for (int t = 0; t < Tokens; ++t)
          totals[t][v] = dot_shorts(Ints{}, left & 0xFFFF, splat<Ints>(sum(t)));
      }
    } else {
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const Ints offset = splat<Ints>(D.run ? 0 : (taken - segment_.zero) * sum(t));
        UNROLL for (int v = 0; v < Vectors; ++v) totals[t][v] = offset;
      }
    }
  }

  ALWAYS_INLINE Ints term(int t, int index) const {
    return splat<Ints>(terms_[t * tile_.stride * (width_ >> 4) + index]);
  }

  ALWAYS_INLINE void add_run_from(unsigned first, Ints (&totals)[Tokens][Vectors]) {
    Run<D> run[Tokens][Vectors];
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const auto begun = (Run<D>)(D.has_offsets ? Ints{} : term(t, first / D.run));
      UNROLL for (int v = 0; v < Vectors; ++v) run[t][v] = begun;
    }
    const int count = D.group || D.run == 1 ? D.run : smaller(D.run, chunks_ - first);
    if (count < 1) __builtin_unreachable();
    ROLLED for (int chunk = 0; chunk < count; ++chunk) add_chunk(first + chunk, run);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Ints factors = splat<Ints>(0x10001);
      if constexpr (D.group)
        factors = load<Ints>(segment_.groups->factors[first / D.group] + row_ + v * kLanes);
      UNROLL for (int t = 0; t < Tokens; ++t)
        totals[t][v] = add_run<D>(totals[t][v], run[t][v], factors);
    }
  }

  template <class Sum>
  ALWAYS_INLINE void add_chunk(int chunk, Sum (&sums)[Tokens][Vectors]) {
    if constexpr (Streaming) prefetch(chunk);
    const auto four = [&](int t, int quad) ALWAYS_INLINE_LAMBDA {
      return splat<Ints>(load<int32_t>(bytes_ + t * tile_.stride * width_ + quad * 4));
    };
    const auto levels = [&](int v, int quad) ALWAYS_INLINE_LAMBDA {
      return read_levels<Stored>(codes_, quad, row_ + v * kLanes, paths_[v], segment_.tables);
    };
    if constexpr (Streaming) {  // A word is loaded once for all the quads in it.
      UNROLL for (int v = 0; v < Vectors; ++v) {
        UNROLL for (int quad = 0; quad < 4; ++quad) {
          const Words read = levels(v, quad);
          UNROLL for (int t = 0; t < Tokens; ++t)
            sums[t][v] = add_quad<D, true>(sums[t][v], read, four(t, quad));
        }
      }
    } else {
      UNROLL for (int quad = 0; quad < 4; ++quad) {
        Words read[Vectors];
        UNROLL for (int v = 0; v < Vectors; ++v) read[v] = levels(v, quad);
        UNROLL for (int t = 0; t < Tokens; ++t) {
          const Ints x = four(t, quad);
          UNROLL for (int v = 0; v < Vectors; ++v)
            sums[t][v] = add_quad<D, (Tokens < Vectors)>(sums[t][v], read[v], x);
        }
      }
    }
    codes_ += 128 * Stored.bits, bytes_ += kChunkColumns;
    asm("" : "+r"(codes_), "+r"(bytes_));  // Or GCC keeps a pointer for each load, and spills them.
  }

  // Each pass over the segment fetches its share of the stream ahead.
  ALWAYS_INLINE void prefetch(int chunk) const {
    constexpr int kRows = Vectors * kLanes, kShare = 2 * Stored.bits * kRows;
    const uint8_t* next = segment_.ahead + (row_ / kRows * chunks_ + chunk) * kShare;
    UNROLL for (int line = 0; line < kShare; line += 64) __builtin_prefetch(next + line, 0, 2);
  }

  ALWAYS_INLINE void add_scaled(Ints total, int t, int row) const {
    const Floats scales = load<Floats>(segment_.scales + row);
    const float step = rounded_[t * tile_.stride].step;
    float* sum = tile_.sums + t * tile_.sums_stride + row;
    if constexpr (D.has_offsets) {
      Ints offsets{};
      UNROLL for (int pair = 0; pair < kBlockColumns / kChunkColumns / D.group / 2; ++pair)
        offsets =
            dot_shorts(offsets, load<Ints>(segment_.groups->offsets[pair] + row), term(t, pair));
      const Floats low = to_floats(offsets) * load<Floats>(segment_.groups->offset_units + row);
      store(sum, load<Floats>(sum) + (to_floats(total) * scales - unfused(low)) * step);
    } else {
      store(sum, load<Floats>(sum) + to_floats(total) * (scales * step));
    }
  }

  const Segment segment_;
  const Tile tile_;
  const int row_, chunks_;
  const int64_t width_;
  const RoundedSegment* const rounded_;
  const int32_t* const terms_;
  const uint8_t* codes_;
  const int8_t* bytes_;
  Path paths_[Vectors];
};

// One token, in one plane or both, straight from the stream.
template <Code C, int Planes>
__attribute__((noinline)) void add_streaming(const Segment& segment, const RoundedInputs& x,
                                             int64_t at, float* sums) {
  constexpr int kVectors = C.levels == Levels::trellis ? kTileVectors : 4;
  ROLLED for (int row = 0; row < kPanelRows; row += kVectors * kLanes)
    RegisterTile<C, dot_of(C), Planes, kVectors, true>(segment, row, x, {at, x.plane, sums, 0}).add();
}

template <Code Stored, Dot D, int Tokens>
__attribute__((noinline)) void add_tile(const Segment& segment, const RoundedInputs& x, int64_t at,
                                        float* sums, Ahead& ahead) {
  constexpr int kVectors = Tokens > 2 || !kHasDot ? kTileVectors : 4;
  ROLLED for (int row = 0; row < kPanelRows; row += kVectors * kLanes) {
    ahead.fetch(kVectors * kLanes);
    RegisterTile<Stored, D, Tokens, kVectors, false>(segment, row, x, {at, 1, sums, kPanelRows}).add();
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
  ahead.fetch(1 << 20);
}

template <Code C>
ALWAYS_INLINE Floats read_scales(ScaleType type, const uint8_t* header, int row) {
  if constexpr (C.levels == Levels::by_row) return splat<Floats>(1.0f);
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
      constexpr bool kIsQuads = C.levels == Levels::quads;
      Words scales = read_fields<C, Words>(fields, quad, row);
      if constexpr (kIsQuads) {
        UNROLL for (int byte = 0; byte < 4; ++byte)
          store(out.fields[4 * quad + byte] + row, scales >> 8 * byte);
        scales = odd_scales(scales);
      }
      UNROLL for (int byte = 0; byte < 4; ++byte)
        store(out.factors[4 * quad + byte] + row,
              field_as_factor<dot_of(C), C.field_bits, !C.has_offsets && !kIsQuads>(scales, byte));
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
  const uint8_t* tables = header - (kPanelRows << C.bits) * (C.levels == Levels::by_row);
  if (C.levels == Levels::quads) tables = reinterpret_cast<const uint8_t*>(decoded.fields);
  // A segment is read in several passes, so all of the next one must be on its way.
  const int lead = segment_bytes < 3072 ? 4096 : segment_bytes + 1024;
  for (int64_t index = 0, count = layout.segments(); index < count; ++index) {
    for (int line = 0; line < header_bytes; line += 64)
      __builtin_prefetch(header + lead + line, 0, 2);
    for (int row = 0; row < kPanelRows; row += kLanes)
      store(decoded.scales + row, read_scales<C>(layout.scale_type, header, row));
    if constexpr (C.group) read_groups<C>(header, decoded);
    const uint8_t* zeros = layout.symmetric ? nullptr : header + layout.zeros_offset();
    use(Segment{header + header_bytes, decoded.scales, zeros, C.zero(), layout.chunks_in(index),
                layout.segment, &decoded, tables, header + header_bytes + lead},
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
    Path path;
    ROLLED for (int chunk = 0; chunk < segment.chunks; ++chunk) {
      const uint8_t* codes = segment.codes + chunk * 128 * C.bits;
      UNROLL for (int quad = 0; quad < 4; ++quad)
        store(widened + chunk * 1024 + quad * 256 + row * 4,
              read_levels<C>(codes, quad, row, path, segment.tables));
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
