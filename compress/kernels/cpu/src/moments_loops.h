// The inner loops of moments.h.
#pragma once

#include "integer_loops.h"
#include "moments.h"

namespace compress {
namespace {

void round_channels(const float* x, int64_t stride, int tokens, int channels, ChannelTile& tile) {
  // A copy, because rows a power of two apart would evict each other before the second pass.
  alignas(64) float values[kMaxSegment][kPanelRows];
  if (tokens < kMaxSegment || channels < kPanelRows) memset(values, 0, sizeof values);
  for (int token = 0; token < tokens; ++token)
    memcpy(values[token], x + token * stride, channels * sizeof(float));

  for (int lane = 0; lane < kPanelRows; lane += kLanes) {
    Floats peak{}, poison{};
    for (int token = 0; token < kMaxSegment; ++token) {
      peak = larger(peak, absolute(load<Floats>(values[token] + lane)));
      poison += 0 * load<Floats>(values[token] + lane);  // NaN if any value is not finite.
    }
    const Floats inverse = ((peak > 1e-32f) & (poison == 0)) ? 127 / peak : Floats{};
    Ints sum{};
    for (int quad = 0; quad < kMaxSegment / 4; ++quad) {
      Words codes{};
      UNROLL for (int i = 0; i < 4; ++i) {
        const Ints rounded = round_to_ints(load<Floats>(values[4 * quad + i] + lane) * inverse);
        codes |= ((Words)rounded & 0xFF) << 8 * i;
        sum += (Ints)((Words)rounded << 24) >> 24;
      }
      store(tile.quads[quad] + lane, codes ^ 0x80808080u);
    }
    store(tile.steps + lane, peak / 127 + poison);
    store(tile.sums + lane, sum);
  }
}

void multiply_channels(const ChannelTile* panel, int64_t segments, const RoundedInputs& x,
                       int64_t first, int count, float* sums) {
  for (int64_t index = 0; index < segments; ++index) {
    const auto* codes = reinterpret_cast<const uint8_t*>(panel[index].quads);
    const Segment segment{codes, panel[index].steps, nullptr, 128, kMaxSegment / 16, kMaxSegment};
    segment_times_tokens<kBytes, dot_of(kBytes)>(segment, x, index * x.tokens + first, count, sums);
  }
}

}  // namespace
}  // namespace compress
