// Weights that are multiplied a factor at a time. formats/factored.py defines them.
#pragma once

#include <array>
#include <vector>

#include "linear.h"

namespace compress {

class PivotedLinear : public Linear {
 public:
  PivotedLinear(const Linear& basis, const Linear& mix, std::vector<int32_t> order);
  void multiply(const float* x, int64_t tokens, float* y, int64_t y_stride,
                int threads) const override;
  void decode_row(int64_t row, float* values) const override;

 private:
  const Linear &basis_, &mix_;
  const std::vector<int32_t> order_;
};

class NetworkLinear : public Linear {
 public:
  // A token meets each core as that many tokens.
  NetworkLinear(std::array<const Linear*, 3> cores, std::array<int64_t, 3> copies);
  void multiply(const float* x, int64_t tokens, float* y, int64_t y_stride,
                int threads) const override;
  void decode_row(int64_t row, float* values) const override;

 private:
  const std::array<const Linear*, 3> cores_;
  const std::array<int64_t, 3> copies_;
};

}  // namespace compress
