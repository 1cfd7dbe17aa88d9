// One group of a weight, rounded with each of its candidate scales. See solve/sweep.py.
#pragma once

#include <cstdint>

namespace compress {

constexpr int kSweptColumns = 256, kSweptRows = 64;

struct Trials {
  const float* targets;   // [columns, rows]
  const float* feedback;  // [columns, columns]: a column's shares of earlier errors. Or null.
  const float* weights;   // [columns], of the squared errors
  // [candidates, rows]. A value is its level times the step, less the offset.
  const float *steps, *offsets;
  // The levels: those of `table`, which has 16 rising ones, or else all whole numbers in a range.
  const float* table;
  float lowest, highest;
  int64_t* best;  // [rows]: the candidate with the least weighted error
  float* errors;  // [columns, rows], with that candidate. Or null.
  int64_t rows;
  int columns, candidates;
};

}  // namespace compress
