// The inner loops of sweep_layout.h. A lane is a row, and a tile of rows stays in L1.
#pragma once

#include "simd.h"
#include "sweep_layout.h"

namespace compress {
namespace {

// Each column waits for the one before it, so several vectors of rows go side by side.
constexpr int kSweptVectors = 4, kSweptLanes = kSweptVectors * kLanes;
typedef Floats SweptRow[kSweptVectors];

ALWAYS_INLINE Floats nearest_level(const Trials& trials, Floats ratios) {
  if (!trials.table) {
    ratios = ratios > trials.lowest ? ratios : trials.lowest;
    return to_floats(round_to_ints(ratios < trials.highest ? ratios : trials.highest));
  }
  Floats levels = splat<Floats>(trials.table[0]);
  ROLLED for (int code = 1; code < 16; ++code)
    levels = ratios + ratios > trials.table[code - 1] + trials.table[code] ? trials.table[code] : levels;
  return levels;
}

// Rounds the columns in turn. It leaves their errors, and adds those up in `costs`.
ALWAYS_INLINE void try_candidate(const Trials& trials, const SweptRow* targets, const SweptRow steps,
                                 const SweptRow offsets, SweptRow* errors, SweptRow costs) {
  SweptRow inverses;
  UNROLL for (int v = 0; v < kSweptVectors; ++v) inverses[v] = 1.0f / steps[v];
  for (int column = 0; column < trials.columns; ++column) {
    SweptRow even, odd = {};
    UNROLL for (int v = 0; v < kSweptVectors; ++v) even[v] = targets[column][v] + offsets[v];
    if (const float* shares = trials.feedback ? trials.feedback + column * trials.columns : nullptr) {
      int earlier = 0;
      for (; earlier + 1 < column; earlier += 2)
        UNROLL for (int v = 0; v < kSweptVectors; ++v) {
          even[v] -= shares[earlier] * errors[earlier][v];
          odd[v] -= shares[earlier + 1] * errors[earlier + 1][v];
        }
      if (earlier < column)
        UNROLL for (int v = 0; v < kSweptVectors; ++v) odd[v] -= shares[earlier] * errors[earlier][v];
    }
    UNROLL for (int v = 0; v < kSweptVectors; ++v) {
      const Floats wanted = even[v] + odd[v];
      const Floats error = wanted - nearest_level(trials, wanted * inverses[v]) * steps[v];
      errors[column][v] = error;
      costs[v] += trials.weights[column] * error * error;
    }
  }
}

void try_candidates(const Trials& given, int64_t first, int64_t stop) {
  const Trials trials = given;
  for (; first < stop; first += kSweptLanes) {
    const int count = smaller(kSweptLanes, stop - first);
    const auto read = [&](const float* from, int64_t index, SweptRow to) {
      from += index * trials.rows + first;
      if (count == kSweptLanes) return memcpy(to, from, sizeof(SweptRow));
      return memcpy(memset(to, 0, sizeof(SweptRow)), from, count * sizeof(float));
    };
    SweptRow targets[kSweptColumns], errors[kSweptColumns], least, best_steps, best_offsets;
    Ints best[kSweptVectors] = {};
    for (int column = 0; column < trials.columns; ++column)
      read(trials.targets, column, targets[column]);
    for (Floats& cost : least) cost = splat<Floats>(__builtin_inff());
    read(trials.steps, 0, best_steps);
    read(trials.offsets, 0, best_offsets);
    // The pass after the last candidate is for the errors of each row's best.
    for (int candidate = trials.candidates == 1; candidate < trials.candidates + !!trials.errors; ++candidate) {
      const bool is_trial = candidate < trials.candidates;
      SweptRow steps, offsets, costs = {};
      is_trial ? read(trials.steps, candidate, steps) : memcpy(steps, best_steps, sizeof steps);
      is_trial ? read(trials.offsets, candidate, offsets) : memcpy(offsets, best_offsets, sizeof offsets);
      try_candidate(trials, targets, steps, offsets, errors, costs);
      for (int v = 0; is_trial && v < kSweptVectors; ++v) {
        const Ints wins = costs[v] < least[v];
        least[v] = wins ? costs[v] : least[v];
        best[v] = wins ? candidate : best[v];
        best_steps[v] = wins ? steps[v] : best_steps[v];
        best_offsets[v] = wins ? offsets[v] : best_offsets[v];
      }
    }
    for (int row = 0; row < count; ++row) trials.best[first + row] = best[row / kLanes][row % kLanes];
    for (int column = 0; trials.errors && column < trials.columns; ++column)
      memcpy(trials.errors + column * trials.rows + first, errors[column], count * sizeof(float));
  }
}

}  // namespace
}  // namespace compress
