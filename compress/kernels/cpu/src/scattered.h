// A few values anywhere in a matrix. There are too few to be worth vectors.
#pragma once

#include <algorithm>
#include <vector>

#include "linear.h"
#include "threads.h"

namespace compress {

class ScatteredLinear : public Linear {
 public:
  // `places` rise, and count along the rows.
  ScatteredLinear(int64_t rows, int64_t columns, int64_t count, const int64_t* places,
                  const float* values)
      : Linear(rows, columns) {
    entries_.reserve(count);
    for (int64_t at = 0; at < count; ++at) {
      require(places[at] > (at ? places[at - 1] : -1) && places[at] < rows * columns, "bad place");
      entries_.push_back(
          {int32_t(places[at] / columns), int32_t(places[at] % columns), values[at]});
    }
  }

  void multiply(const float* x, int64_t tokens, float* y, int64_t y_stride,
                int threads) const override {
    parallel_for(tokens, threads, [&](int64_t token) {
      float* out = y + token * y_stride;
      std::fill_n(out, rows, 0.0f);
      for (const Entry& e : entries_) out[e.row] += e.value * x[token * columns + e.column];
    });
  }

  void decode_row(int64_t row, float* values) const override {
    std::fill_n(values, columns, 0.0f);
    auto entry = std::partition_point(entries_.begin(), entries_.end(),
                                      [&](const Entry& e) { return e.row < row; });
    for (; entry != entries_.end() && entry->row == row; ++entry)
      values[entry->column] = entry->value;
  }

 private:
  struct Entry {
    int32_t row, column;
    float value;
  };
  std::vector<Entry> entries_;
};

}  // namespace compress
