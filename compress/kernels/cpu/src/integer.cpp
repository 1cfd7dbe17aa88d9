#include "integer.h"

#include <algorithm>

#include "isa.h"
#include "threads.h"
#include "wide_loops.h"

namespace compress {
namespace {

float scale_at(ScaleType type, const uint8_t* header, int lane) {
  if (type == ScaleType::float16) return from_half(load<uint16_t>(header + 2 * lane));
  if (type == ScaleType::uint8) return header[lane];
  const uint32_t power = header[lane] << 23;
  return type == ScaleType::e4m3 ? from_float8(header[lane]) : load<float>(&power);
}

int segment_for(const Code& code, int64_t group, int64_t columns) {
  if (code.group) {
    require(group == kBlockColumns && columns % group == 0, "bad K-quant blocks");
    return kBlockColumns;
  }
  if (group >= columns) return smaller(kMaxSegment, divide_up(columns, 16) * 16);
  require(group > 0 && group % kChunkColumns == 0, "the group size must be a multiple of 16");
  int segment = kMaxSegment;
  while (group % segment) segment -= kChunkColumns;
  return segment;
}

int index_of(const Code& code) {
  const int index = std::find(kCodes, kCodes + kCodeCount, code) - kCodes;
  require(index < kCodeCount, "there is no such code");
  return index;
}

// A trellis's `state` moves on.
template <Code C>
float level_of(int code, int& state) {
  if constexpr (C.levels == Levels::trellis) {
    const int index = code << 1 ^ kTrellis.turns[state];
    state = (state << 1 | (code & 1)) % kStates;
    return kTrellis.levels[C.bits][index] - C.zero();
  } else if constexpr (C.levels == Levels::normal_float) {
    return kNormalFloats[code];
  } else if constexpr (C.has_table()) {
    return float(C.table().plus_zero[code] - C.zero()) / C.table().unit;
  }
  return code - C.zero();
}

template <Code C>
int field_at(const uint8_t* fields, int index, int lane) {
  const uint32_t four = read_fields<C, uint32_t>(fields, index / 4, lane);
  const uint8_t field = (C.levels == Levels::quads ? odd_scales(four) : four) >> index % 4 * 8;
  return C.has_offsets ? field : int8_t(field << (8 - C.field_bits)) >> (8 - C.field_bits);
}

// The codes of the quad that has a segment's `column`. For IQ3_S, its levels.
template <Code C>
uint32_t quad_at(const uint8_t* chunks, const uint8_t* fields, int column, int lane) {
  const int chunk = column / kChunkColumns, quad = column / 4 % 4;
  const auto codes = read_quad<C.bits, uint32_t>(chunks + chunk * 128 * C.bits, quad, lane);
  if constexpr (C.levels == Levels::quads) {
    const uint32_t field = read_fields<C, uint32_t>(fields, chunk / 4, lane) >> chunk % 4 * 8;
    return with_signs(quad_codebook[entry_of(codes, field, quad)], codes);
  }
  return codes;
}

}  // namespace

IntegerLinear::IntegerLinear(int64_t rows, int64_t columns, Code code, int64_t group,
                             bool symmetric, float tolerance, ScaleType scale_type,
                             std::vector<float> factors)
    : Linear(rows, columns),
      layout{rows, columns, index_of(code), segment_for(code, group, columns), symmetric, scale_type},
      group(group),
      tolerance(tolerance),
      factors_(std::move(factors)) {
  require(code.levels != Levels::trellis || group >= columns || layout.segment == kMaxSegment,
          "there is no such trellis");
  require(symmetric || code == Code{code.bits}, "only plain integers have zero points");
  const bool are_small_floats = scale_type == ScaleType::e4m3 || scale_type == ScaleType::e8m0;
  require(are_small_floats == (code.levels == Levels::fp4) &&
              (scale_type != ScaleType::uint8 || code == Code{4}),
          "such scales go with other codes");
  require((scale_type == ScaleType::none) == (code.levels == Levels::by_row) &&
              (scale_type != ScaleType::none || group >= columns),
          "a codebook has one table for each row, and no scales");
  if (layout.table_entries()) factors_.resize(rows);
  require(factors_.size() <= 1 || int64_t(factors_.size()) == rows, "bad number of row factors");
}

float IntegerLinear::factor_of(int64_t row) const {
  return factors_.empty() ? 1 : factors_[factors_.size() > 1 ? row : 0];
}

uint8_t* IntegerLinear::header_of(int64_t row, int64_t segment) const {
  return memory_ + row / kPanelRows * layout.panel_bytes() + layout.table_bytes() +
         segment * layout.segment_bytes();
}

uint8_t* IntegerLinear::table_of(int64_t row) const {
  return header_of(row, 0) - layout.table_bytes() + row % kPanelRows * 2 * layout.table_entries();
}

void IntegerLinear::decode_row(int64_t row, float* values) const {
  const int lane = row % kPanelRows, header_bytes = layout.header_bytes();
  const uint8_t* table = table_of(row);
  with_code(layout, [&]<Code C>() {
    for (int64_t segment = 0; segment < layout.segments(); ++segment) {
      const uint8_t *header = header_of(row, segment), *second = header + layout.zeros_offset();
      constexpr bool kIsTable = C.levels == Levels::by_row;
      const float unit = kIsTable ? 1 : scale_at(layout.scale_type, header, lane) * factor_of(row);
      const int shift = layout.symmetric ? 0 : C.zero() - second[lane];
      const int64_t first = segment * layout.segment;
      const uint8_t* fields = header + layout.fields_offset();
      int states[4] = {};
      float scale = unit, offset = 0;
      for (int i = 0, count = smaller(layout.segment, columns - first); i < count; ++i) {
        if constexpr (C.group)
          if (i % C.group == 0) {
            scale = unit * field_at<C>(fields, i / C.group, lane);
            if (C.has_offsets)
              offset = scale_at(layout.scale_type, second, lane) *
                       field_at<C>(fields, (kBlockColumns + i) / C.group, lane);
          }
        const int code = quad_at<C>(header + header_bytes, fields, i, lane) >> i % 4 * 8 & 0xFF;
        values[first + i] = kIsTable ? from_half(load<uint16_t>(table + 2 * code))
                                     : scale * (level_of<C>(code, states[i % 4]) + shift) - offset;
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
         layout.code_index == other.layout.code_index && tolerance == other.tolerance;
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
  const bool is_wide =
      isa.wide->multiply_panel && shared.code() == Code{8} && !(rounding && rounding->residual);
  int64_t panels = 0;
  for (const IntegerLinear* weight : weights) panels += weight->layout.panels();

  static thread_local Scratch<int8_t> byte_scratch;
  static thread_local Scratch<RoundedSegment> segment_scratch;
  static thread_local Scratch<int32_t> term_scratch;
  static thread_local Scratch<WideToken> wide_scratch;
  in_passes(tokens, [&](int64_t start, int64_t count) {
    const int64_t plane = shared.segments() * count;
    const RoundedInputs inputs{
        segment_scratch.reserve(2 * plane), byte_scratch.reserve(2 * plane * shared.segment),
        term_scratch.reserve(2 * plane * shared.segment_chunks()), count, plane};
    WideToken* const wide = is_wide ? wide_scratch.reserve(plane) : nullptr;
    // Eight tokens' segments fill a cache line, so threads don't write to the same one.
    parallel_for(divide_up(count, 8), threads, [&](int64_t task) {
      for (int64_t token = task * 8; token < smaller(task * 8 + 8, count); ++token) {
        const float* from = x + (start + token) * shared.columns;
        if (rounding)
          isa.round_to_bytes(from, shared, *rounding, Temporary(2 * (shared.columns + 16)).data,
                             inputs, token);
        else
          isa.round_token(from, shared, weights[0]->tolerance, inputs, token);
        if (wide) isa.wide->widen_token(shared, inputs, token, wide);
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
      const uint8_t* header = (*weight)->header_of(row, 0);
      if (wide)
        isa.wide->multiply_panel((*weight)->layout, header, wide + first, count, block, sums);
      else
        isa.multiply_panel((*weight)->layout, header, inputs, first, block, sums);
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
