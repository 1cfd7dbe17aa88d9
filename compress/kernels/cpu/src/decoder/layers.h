// The parts that every kind of block is built from. Activations are FP32 [tokens, width].
#pragma once

#include <vector>

#include "../linear.h"
#include "../scalar.h"
#include "../threads.h"
#include "loops.h"

namespace compress {

class IntegerLinear;

// An RMS norm. With no weight, it is absent.
struct Norm {
  std::vector<float> weight;
  float eps = 0;

  // For one vector. An absent norm copies it.
  void apply(const float* x, int64_t width, float* out) const;
  // In place, for each of the vectors that lie end to end in x[count].
  void apply_to_each(float* x, int64_t count) const;
  int64_t width() const { return weight.size(); }
  bool fits(int64_t wanted) const { return weight.empty() || width() == wanted; }
};

// Weights that read one input, with their outputs side by side. They must outlive it.
class Projection {
 public:
  Projection(std::vector<const Linear*> parts, std::vector<float> bias);
  void apply(const float* x, int64_t tokens, float* y, int threads) const;

  int64_t rows = 0, columns;

 private:
  std::vector<const Linear*> parts_;
  std::vector<const IntegerLinear*> fused_;  // The parts, if they can share one quantized x.
  std::vector<float> bias_;
};

// Calls body(token) for each. A few tokens are not worth waking a thread for.
template <class Body>
void for_tokens(int64_t tokens, int threads, const Body& body) {
  constexpr int kRun = 8;
  parallel_for(divide_up(tokens, kRun), threads, [&](int64_t run) {
    for (int64_t token = run * kRun; token < smaller(tokens, (run + 1) * kRun); ++token)
      body(token);
  });
}

// out = activation(gates) * up, where no `up` is 1. It may be in place.
void gate(Activation, const float* gates, const float* up, int64_t count, float* out);

inline void add_scaled(float* sum, const float* x, float factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum[i] += factor * x[i];
}

}  // namespace compress
