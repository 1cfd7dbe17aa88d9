// Viterbi's search, with a row in each lane. A surviving path holds the targets still ahead of it,
// since its own errors have moved them.
#pragma once

#include "simd.h"
#include "trellis_layout.h"

namespace compress {
namespace {

template <int Bits>
ALWAYS_INLINE float level_of(int high, int branch) {
  const int quarter = (branch & 1) << 1 ^ kTrellis.turns[branch >> 1];
  return kTrellis.levels[Bits][4 * high + quarter] - kTrellisZero;
}

template <int Bits>
void search_lanes(const Paths& p, int64_t row) {
  constexpr int kChoices = 1 << (Bits - 1);
  const int lanes = smaller(kLanes, p.rows - row);
  Floats ahead[2][kStates][kPathSteps], losses[2][kStates], taken[kPathSteps][kStates];
  Ints is_second[kPathSteps][kStates];
  for (int step = 0; step < p.steps; ++step) {
    Floats targets{};
    memcpy(&targets, p.targets + step * p.rows + row, lanes * sizeof(float));
    for (int state = 0; state < kStates; ++state) ahead[0][state][step] = targets;
  }
  for (int state = 0; state < kStates; ++state)
    losses[0][state] = splat<Floats>(state ? __builtin_inff() : 0.0f);

  for (int step = 0; step < p.steps; ++step) {
    const auto &before = ahead[step % 2];
    const float* feedback = p.feedback + step * p.steps;
    UNROLL for (int state = 0; state < kStates; ++state) {
      Floats levels[2], errors[2], totals[2];
      UNROLL for (int k = 0; k < 2; ++k) {
        const int branch = state + k * kStates;
        const Floats wanted = before[branch >> 1][step];
        levels[k] = splat<Floats>(level_of<Bits>(0, branch));
        UNROLL for (int high = 1; high < kChoices; ++high) {
          const float level = level_of<Bits>(high, branch);
          const float edge = (level + level_of<Bits>(high - 1, branch)) / 2;
          levels[k] = wanted > edge ? splat<Floats>(level) : levels[k];
        }
        errors[k] = wanted - levels[k];
        totals[k] = losses[step % 2][branch >> 1] + p.weights[step] * (errors[k] * errors[k]);
      }
      const Ints second = is_second[step][state] = totals[1] < totals[0];
      losses[1 - step % 2][state] = second ? totals[1] : totals[0];
      taken[step][state] = second ? levels[1] : levels[0];
      const Floats error = second ? errors[1] : errors[0];
      const Floats *one = before[state >> 1], *other = before[(state + kStates) >> 1];
      for (int later = step + 1; later < p.steps; ++later)
        ahead[1 - step % 2][state][later] =
            (second ? other[later] : one[later]) - feedback[later] * error;
    }
  }

  // The upper bits of a level's code. No two levels are alike.
  uint8_t highs[2 * kTrellisZero];
  for (int index = 0; index < 2 << Bits; ++index) highs[kTrellis.levels[Bits][index]] = index / 4;
  const Floats* last = losses[p.steps % 2];
  for (int lane = 0; lane < lanes; ++lane) {
    int state = 0;
    for (int other = 1; other < kStates; ++other)
      if (last[other][lane] < last[state][lane]) state = other;
    p.losses[row + lane] = last[state][lane];
    for (int step = p.steps - 1; step >= 0; --step) {
      const float level = p.levels[step * p.rows + row + lane] = taken[step][state][lane];
      p.codes[step * p.rows + row + lane] = highs[int(level) + kTrellisZero] << 1 | (state & 1);
      state = (state + (is_second[step][state][lane] & kStates)) >> 1;
    }
  }
}

void best_paths(const Paths& paths, int64_t first, int64_t stop) {
  with_constant<kFewestTrellisBits, kMostTrellisBits>(paths.bits, [&](auto bits) {
    for (int64_t row = first; row < stop; row += kLanes) search_lanes<bits.value>(paths, row);
  });
}

}  // namespace
}  // namespace compress
