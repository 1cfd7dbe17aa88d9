// What happens to a token before a product: its transform, and its rounding. That which a scheme
// asks for takes the steps of its reference in torch, and so gives the same bits.
#pragma once

#include "input_layout.h"
#include "integer_dots.h"

namespace compress {
namespace {

template <int Distance = 1>
ALWAYS_INLINE Floats butterflies(Floats x) {
  if constexpr (Distance < kLanes) {
    Floats other;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) other[lane] = x[lane ^ Distance];
    return butterflies<2 * Distance>(other + ((lane_numbers() & Distance) != 0 ? -x : x));
  }
  return x;
}

// In place, in blocks of `block`. What is left over takes ever smaller blocks.
void hadamard(float* x, int64_t count, int64_t block) {
  for (; count; x += block, count -= block) {
    while (block > count) block /= 2;
    const float norm = 1 / __builtin_sqrt(double(block));
    if (block < kLanes) {
      for (int distance = 1; distance < block; distance *= 2)
        for (int i = 0; i < block; ++i)
          if (const float a = x[i], b = x[i ^ distance]; !(i & distance))
            x[i] = a + b, x[i + distance] = a - b;
      for (int i = 0; i < block; ++i) x[i] *= norm;
      continue;
    }
    for (int64_t i = 0; i < block; i += kLanes) store(x + i, butterflies(load<Floats>(x + i)));
    for (int64_t distance = kLanes; distance < block; distance *= 2)
      for (float* pair = x; pair < x + block; pair += 2 * distance)
        for (int64_t i = 0; i < distance; i += kLanes) {
          const Floats a = load<Floats>(pair + i), b = load<Floats>(pair + distance + i);
          store(pair + i, a + b);
          store(pair + distance + i, a - b);
        }
    for (int64_t i = 0; i < block; i += kLanes) store(x + i, load<Floats>(x + i) * norm);
  }
}

// To the nearest small float, ties to even: a large addend pushes the other bits out.
template <int Mantissa>
ALWAYS_INLINE Floats round_small(Floats x, float smallest_normal, float top) {
  const Floats size = absolute(x) < top ? absolute(x) : splat<Floats>(top);
  const Ints exponent = (Ints)larger(size, splat<Floats>(smallest_normal)) & 0x7F800000;
  const Floats addend = (Floats)(exponent + ((23 - Mantissa) << 23));
  return (Floats)((Ints)(size + addend - addend) | ((Ints)x & INT32_MIN));
}

ALWAYS_INLINE Floats round_e4m3(Floats x) { return round_small<3>(x, 0x1p-6f, 448); }

// Writes a group's levels and returns its step. FP4 levels are doubled, which makes them integers.
ALWAYS_INLINE float round_group(const Rounding& rounding, int bits, const float* x, int64_t count,
                                float* levels) {
  Ints sizes{};  // As integers, so that NaN is the largest.
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints size = (Ints)absolute(load<Floats>(x + i));
    sizes = size > sizes ? size : sizes;
  }
  const int32_t peak_bits = reduce(sizes, [](Ints a, Ints b) { return a > b ? a : b; });
  if (peak_bits >= 0x7F800000) {
    memset(levels, 0, count * sizeof(float));
    return __builtin_nanf("");
  }
  const float peak = load<float>(&peak_bits);
  const auto fill = [&](float step, auto round) {
    step = step > 1e-30f ? step : 1e-30f;
    for (int64_t i = 0; i < count; i += kLanes)
      store(levels + i, round(load<Floats>(x + i) / step));
    return step;
  };
  if (rounding.type == Rounding::integer)
    return fill(peak / ((1 << (bits - 1)) - 1),
                [](Floats v) { return to_floats(round_to_ints(v)); });
  if (rounding.type == Rounding::fp8)
    return fill(rounding.scale ? rounding.scale : peak / 448,
                [](Floats v) { return round_e4m3(v); });
  const int32_t power = (peak_bits + 0x200000) & 0x7F800000;
  float step = load<float>(&power) / 4;
  if (rounding.type == Rounding::nvfp4) {
    const Floats local = round_e4m3(splat<Floats>(peak / (6 * rounding.scale)));
    step = (local[0] > 0x1p-9f ? local[0] : 0x1p-9f) * rounding.scale;
  }
  return fill(step, [](Floats v) { return 2 * round_small<1>(v, 1, 6); }) / 2;
}

// Calls emit(plane, first column, count, levels, step) for each group. `work` has room for twice
// the columns, rounded up to 16.
template <class Emit>
ALWAYS_INLINE void round_groups(const float* token, int64_t columns, const Rounding& rounding,
                                float* work, Emit emit) {
  const int64_t padded = divide_up(columns, 16) * 16;
  float* levels = work + padded;
  memset(work + padded - 16, 0, 16 * sizeof(float));
  memcpy(work, token, columns * sizeof(float));
  for (int64_t first = 0; first < columns; first += rounding.group) {
    const int64_t count = smaller(rounding.group, padded - first);
    const int bits = first < rounding.wide ? 8 : rounding.bits;
    float* x = work + first;
    for (int plane = 0;; ++plane) {
      const float step = round_group(rounding, bits, x, count, levels);
      emit(plane, first, count, levels, step);
      if (plane || first >= rounding.residual) break;
      for (int64_t i = 0; i < count; i += kLanes)
        store(x + i, load<Floats>(x + i) - unfused(load<Floats>(levels + i) * step));
    }
  }
}

void round_to_floats(const float* x, int64_t columns, const Rounding& rounding, float* work,
                     float* out) {
  round_groups(x, columns, rounding, work,
               [=](int plane, int64_t first, int64_t count, const float* levels, float step) {
                 float* to = out + first;
                 const int64_t end = smaller(count, columns - first);
                 if (plane)
                   for (int64_t i = 0; i < end; ++i) to[i] += levels[i] * step;
                 else
                   for (int64_t i = 0; i < end; ++i) to[i] = levels[i] * step;
               });
}

// Rounds `count` values to bytes.
ALWAYS_INLINE RoundedSegment round_segment(const float* x, int count, float largest,
                                           int8_t* bytes) {
  const float inverse = 127 / largest;
  Ints sum{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints rounded = round_to_ints(load<Floats>(x + i) * inverse);
    store_bytes(bytes + i, (Words)rounded);
    sum += rounded;
  }
  return {largest / 127, sum_of(sum)};
}

// Combines the magnitudes of `count` values, a multiple of 16, in chains that don't wait for
// each other.
template <class Combine>
ALWAYS_INLINE float fold_magnitudes(const float* x, int64_t count, Combine combine) {
  Floats chains[16 / kLanes] = {};
  for (int64_t i = 0; i < count; i += 16)
    UNROLL for (int chain = 0; chain < 16 / kLanes; ++chain) chains[chain] =
        combine(chains[chain], absolute(load<Floats>(x + i + chain * kLanes)));
  UNROLL for (int chain = 1; chain < 16 / kLanes; ++chain)
    chains[0] = combine(chains[0], chains[chain]);
  return reduce(chains[0], combine);
}

// A segment gets a second plane if its largest value is over `tolerance` times the token's mean
// magnitude: one huge channel would otherwise wipe out its neighbours.
void round_token(const float* x, const IntegerLayout& layout, float tolerance,
                 const RoundedInputs& out, int64_t token) {
  int64_t column = layout.columns / 16 * 16;
  float total = fold_magnitudes(x, column, [](Floats a, Floats b) { return a + b; });
  for (; column < layout.columns; ++column) total += __builtin_fabsf(x[column]);
  const float limit = tolerance * (total / layout.columns);

  const int width = layout.segment;
  for (int64_t index = 0, count = layout.segments(); index < count; ++index) {
    alignas(64) float values[kBlockColumns];
    const float* from = x + index * width;
    if (const int64_t left = layout.columns - index * width; left < width) {
      memset(values, 0, sizeof values);
      from = static_cast<float*>(memcpy(values, from, left * sizeof(float)));
    }
    const float largest =
        fold_magnitudes(from, width, [](Floats a, Floats b) { return larger(a, b); });
    const int64_t at = index * out.tokens + token;
    const int64_t second = out.plane + at;
    out.segments[at] = out.segments[second] = {0, 0};
    if (!__builtin_isfinite(total)) {
      out.segments[at].step = __builtin_nanf("");
    } else if (largest > 1e-32f) {  // Below this, the inverse step would overflow.
      int8_t* bytes = out.bytes + at * width;
      const float step = (out.segments[at] = round_segment(from, width, largest, bytes)).step;
      if (largest <= limit) continue;
      for (int i = 0; i < width; i += kLanes)
        store(values + i, load<Floats>(from + i) - to_floats(load_signed_bytes(bytes + i)) * step);
      out.segments[second] =
          round_segment(values, width, largest / 253, out.bytes + second * width);
    }
  }
  write_token_terms(layout, out, token);
}

// A group must be whole segments.
void round_to_bytes(const float* x, const IntegerLayout& layout, const Rounding& rounding,
                    float* work, const RoundedInputs& out, int64_t token) {
  const int width = layout.segment;
  int64_t segments[2] = {};
  round_groups(x, layout.columns, rounding, work,
               [&](int plane, int64_t, int64_t count, const float* levels, float step) {
                 for (int64_t start = 0; start < count; start += width) {
                   const int64_t at = segments[plane]++ * out.tokens + token;
                   Ints sum{};
                   for (int i = 0; i < smaller(width, count - start); i += kLanes) {
                     const Ints rounded = round_to_ints(load<Floats>(levels + start + i));
                     store_bytes(out.bytes + (plane * out.plane + at) * width + i, (Words)rounded);
                     sum += rounded;
                   }
                   out.segments[out.plane + at] = {0, 0};
                   out.segments[plane * out.plane + at] = {step, sum_of(sum)};
                 }
               });
  write_token_terms(layout, out, token);
}

}  // namespace
}  // namespace compress
