#include "integer.h"

#include <algorithm>

#include "isa.h"
#include "threads.h"

namespace compress {
namespace {

float scale_at(ScaleType type, const uint8_t* header, int lane) {
  if (type < ScaleType::uint8) return from_half(load<uint16_t>(header + 2 * lane));
  if (type == ScaleType::uint8) return header[lane];
  const uint32_t power = header[lane] << 23;
  return (type == ScaleType::e4m3 ? from_float8(header[lane]) : load<float>(&power)) / 2;
}

int segment_for(int64_t group, int64_t columns) {
  if (group >= columns) return smaller(kMaxSegment, divide_up(columns, 16) * 16);
  require(group > 0 && group % kChunkColumns == 0, "the group size must be a multiple of 16");
  int segment = kMaxSegment;
  while (group % segment) segment -= kChunkColumns;
  return segment;
}

// Four codes that follow each other in a stream of bits, to one in each byte.
template <int Bits>
uint32_t spread(uint32_t stream) {
  if constexpr (Bits == 8) return stream;
  constexpr uint32_t two = (1u << 2 * Bits) - 1, one = ((1u << Bits) - 1) * 0x10001u;
  const uint32_t pairs = (stream & two) | (stream >> 2 * Bits & two) << 16;
  return (pairs & one) | (pairs >> Bits & one) << 8;
}

template <int Bits>
uint32_t gather(uint32_t quad) {
  const uint32_t pairs = (quad & 0x00FF00FF) | (quad >> 8 & 0x00FF00FF) << Bits;
  return (pairs & 0xFFFF) | (pairs >> 16) << 2 * Bits;
}

// `stream` points at the chunk's first row, which has `left` bytes from there on.
template <int Bits>
void pack_chunk(const uint8_t* stream, int64_t row_bytes, int rows, int64_t left, uint8_t* chunk) {
  uint32_t halves[4][kPanelRows] = {}, words[32 * Bits] = {};
  for (int row = 0; row < rows; ++row) {
    uint8_t last[20];
    const uint8_t* bytes = stream + row * row_bytes;
    if (left < int64_t(sizeof last))
      bytes = static_cast<uint8_t*>(memcpy(memset(last, 0, sizeof last), bytes, left));
    for (int quad = 0; quad < 4; ++quad)
      halves[quad][row] = load<uint32_t>(bytes + quad * Bits / 2) >> (quad * Bits % 2 * 4);
  }
  for (int quad = 0; quad < 4; ++quad)
    for (int row = 0; row < kPanelRows; ++row)
      for_each_plane<Bits>(quad, row, [&](int offset, int in_word, int in_code, uint32_t mask) {
        words[offset / 4] |= (spread<Bits>(halves[quad][row]) >> in_code & mask) << in_word;
      });
  memcpy(chunk, words, sizeof words);
}

template <int Bits>
void unpack_chunk_row(const uint8_t* chunk, int row, uint8_t* stream, int64_t left) {
  uint64_t eights[2] = {};
  for (int quad = 0; quad < 4; ++quad)
    eights[quad / 2] |= uint64_t(gather<Bits>(read_quad<Bits, uint32_t>(chunk, quad, row)))
                        << (quad % 2 * 4 * Bits);
  uint8_t bytes[2 * Bits];
  memcpy(bytes, eights, Bits);
  memcpy(bytes + Bits, eights + 1, Bits);
  memcpy(stream, bytes, smaller(2 * Bits, left));
}

}  // namespace

IntegerLinear::IntegerLinear(int64_t rows, int64_t columns, int bits, int64_t group, bool symmetric,
                             float tolerance, ScaleType scale_type, std::vector<float> factors)
    : Linear(rows, columns),
      layout{rows, columns, bits, segment_for(group, columns), symmetric, scale_type},
      group(group),
      tolerance(tolerance),
      factors_(std::move(factors)) {
  require(bits >= 2 && bits <= 8, "codes have 2 to 8 bits");
  if (layout.is_trellis())
    require(bits <= kMostTrellisBits && (group >= columns || layout.segment == kMaxSegment),
            "there is no such trellis");
  else
    require(bits == 4 || scale_type == ScaleType::float16, "such scales go with 4-bit codes");
  require(factors_.size() <= 1 || int64_t(factors_.size()) == rows, "bad number of row factors");
}

float IntegerLinear::factor_of(int64_t row) const {
  return factors_.empty() ? 1 : factors_[factors_.size() > 1 ? row : 0];
}

uint8_t* IntegerLinear::header_of(int64_t row, int64_t segment) const {
  return memory_ + row / kPanelRows * layout.panel_bytes() + segment * layout.segment_bytes();
}

void IntegerLinear::pack(const StoredIntegers& from, uint8_t* memory, int threads) {
  memory_ = memory;
  parallel_for(layout.panels(), threads, [&](int64_t panel) {
    const int64_t first = panel * kPanelRows, stride = groups();
    const int count = smaller(kPanelRows, rows - first);
    for (int64_t segment = 0; segment < layout.segments(); ++segment) {
      uint8_t* header = header_of(first, segment);
      memset(header, 0, layout.header_bytes());
      const int64_t at = first * stride + segment * layout.segment / group;
      for (int row = 0; row < count; ++row) {
        if (layout.scale_bytes() == 2)
          store(header + 2 * row, load<uint16_t>(from.scales + 2 * (at + row * stride)));
        else
          header[row] = from.scales[at + row * stride];
        if (from.zeros) header[layout.zeros_offset() + row] = from.zeros[at + row * stride];
      }
      for (int chunk = 0; chunk < layout.chunks_in(segment); ++chunk) {
        const int64_t byte = (segment * layout.segment + chunk * kChunkColumns) * layout.bits / 8;
        with_constant<2, 8>(layout.bits, [&](auto bits) {
          pack_chunk<bits.value>(from.codes + first * row_bytes() + byte, row_bytes(), count,
                                 row_bytes() - byte,
                                 header + layout.header_bytes() + chunk * layout.chunk_bytes());
        });
      }
    }
  });
}

void IntegerLinear::unpack(const StoredIntegers& to, int threads) const {
  parallel_for(rows, threads, [&](int64_t row) {
    const int lane = row % kPanelRows;
    for (int64_t segment = 0; segment < layout.segments(); ++segment) {
      const uint8_t* header = header_of(row, segment);
      const int64_t at = row * groups() + segment * layout.segment / group;
      const int width = layout.scale_bytes();
      memcpy(to.scales + width * at, header + width * lane, width);
      if (to.zeros) to.zeros[at] = header[layout.zeros_offset() + lane];
      for (int chunk = 0; chunk < layout.chunks_in(segment); ++chunk) {
        const int64_t byte = (segment * layout.segment + chunk * kChunkColumns) * layout.bits / 8;
        with_constant<2, 8>(layout.bits, [&](auto bits) {
          unpack_chunk_row<bits.value>(
              header + layout.header_bytes() + chunk * layout.chunk_bytes(), lane,
              to.codes + row * row_bytes() + byte, row_bytes() - byte);
        });
      }
    }
  });
}

void IntegerLinear::decode_row(int64_t row, float* values) const {
  const int lane = row % kPanelRows;
  with_constant<2, 8>(layout.bits, [&](auto bits) {
    for (int64_t segment = 0; segment < layout.segments(); ++segment) {
      const uint8_t* header = header_of(row, segment);
      const float scale = scale_at(layout.scale_type, header, lane) * factor_of(row);
      const int zero = layout.symmetric ? layout.zero() : header[layout.zeros_offset() + lane];
      const int64_t first = segment * layout.segment;
      int states[4] = {};
      for (int i = 0, count = smaller(layout.segment, columns - first); i < count; ++i) {
        const uint8_t* chunk = header + layout.header_bytes() + i / 16 * layout.chunk_bytes();
        const uint32_t quad = read_quad<bits.value, uint32_t>(chunk, i / 4 % 4, lane);
        const int code = quad >> i % 4 * 8 & 0xFF;
        values[first + i] = scale * (layout.level(code, states[i % 4]) - zero);
        states[i % 4] = (states[i % 4] << 1 | (code & 1)) % kStates;
      }
    }
  });
}

void IntegerLinear::multiply(const float* x, int64_t tokens, float* y, int64_t y_stride,
                             int threads) const {
  const IntegerLinear* self = this;
  multiply_stacked({&self, 1}, x, tokens, y, y_stride, threads);
}

bool IntegerLinear::rounds_inputs_like(const IntegerLinear& other) const {
  return columns == other.columns && layout.segment == other.layout.segment &&
         tolerance == other.tolerance;
}

bool IntegerLinear::takes(const Rounding& rounding) const {
  return rounding.type != Rounding::fp8 &&
         (rounding.group >= columns || rounding.group % layout.segment == 0);
}

void IntegerLinear::multiply_stacked(std::span<const IntegerLinear* const> weights, const float* x,
                                     int64_t tokens, float* y, int64_t y_stride, int threads,
                                     const Rounding* rounding) {
  const Isa& isa = current_isa();
  const IntegerLayout& shared = weights[0]->layout;
  int64_t panels = 0;
  for (const IntegerLinear* weight : weights) panels += weight->layout.panels();

  static thread_local Scratch<int8_t> byte_scratch;
  static thread_local Scratch<RoundedSegment> segment_scratch;
  in_passes(tokens, [&](int64_t start, int64_t count) {
    const int64_t plane = shared.segments() * count;
    int8_t* bytes = byte_scratch.reserve(2 * plane * shared.segment);
    RoundedSegment* segments = segment_scratch.reserve(2 * plane);
    const RoundedInputs inputs{
        {bytes, bytes + plane * shared.segment}, {segments, segments + plane}, count};
    // Eight tokens' segments fill a cache line, so threads don't write to the same one.
    parallel_for(divide_up(count, 8), threads, [&](int64_t task) {
      for (int64_t token = task * 8; token < smaller(task * 8 + 8, count); ++token) {
        const float* from = x + (start + token) * shared.columns;
        if (rounding)
          isa.round_to_bytes(from, shared, *rounding, Temporary(2 * (shared.columns + 16)).data,
                             inputs, token);
        else
          isa.round_token(from, shared, weights[0]->tolerance, inputs, token);
      }
    });

    const auto run = [&](int64_t panel, int64_t first) {
      const IntegerLinear* const* weight = weights.data();
      float* out = y + (start + first) * y_stride;
      for (; panel >= (*weight)->layout.panels(); ++weight) {
        panel -= (*weight)->layout.panels();
        out += (*weight)->rows;
      }
      const int64_t row = panel * kPanelRows;
      const int block = smaller(kBlockTokens, count - first);
      alignas(64) float sums[kBlockTokens * kPanelRows];
      std::fill_n(sums, block * kPanelRows, 0.0f);
      isa.multiply_panel((*weight)->layout, (*weight)->header_of(row, 0), inputs, first, block,
                         sums);
      const int width = smaller(kPanelRows, (*weight)->rows - row);
      if (!(*weight)->factors_.empty()) {
        float factors[kPanelRows] = {};
        for (int lane = 0; lane < width; ++lane) factors[lane] = (*weight)->factor_of(row + lane);
        for (int token = 0; token < block; ++token)
          for (int lane = 0; lane < kPanelRows; ++lane)
            sums[token * kPanelRows + lane] *= factors[lane];
      }
      for (int token = 0; token < block; ++token)
        std::copy_n(sums + token * kPanelRows, width, out + token * y_stride + row);
    };
    // A task is a run of adjacent panels, so that prefetching carries over from one to the next.
    const int64_t runs = smaller(panels, int64_t(threads) * (count == 1 ? 1 : 8));
    parallel_for(runs * divide_up(count, kBlockTokens), threads, [&](int64_t task) {
      const int64_t part = task % runs;
      for (int64_t panel = panels * part / runs; panel < panels * (part + 1) / runs; ++panel)
        run(panel, task / runs * kBlockTokens);
    });
  });
}

}  // namespace compress
