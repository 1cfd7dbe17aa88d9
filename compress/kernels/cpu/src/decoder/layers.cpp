#include "layers.h"

#include "../integer.h"
#include "../isa.h"

namespace compress {

void Norm::apply(const float* x, int64_t width, float* out) const {
  if (!weight.empty())
    current_isa().decoder->normalise(x, weight.data(), eps, width, out);
  else if (out != x)
    std::copy_n(x, width, out);
}

void Norm::apply_to_each(float* x, int64_t count) const {
  for (int64_t at = 0; width() && at < count; at += width()) apply(x + at, width(), x + at);
}

void gate(Activation activation, const float* gates, const float* up, int64_t count, float* out) {
  current_isa().decoder->gate(activation, gates, up, count, out);
}

Projection::Projection(std::vector<const Linear*> parts, std::vector<float> bias)
    : parts_(std::move(parts)), bias_(std::move(bias)) {
  require(!parts_.empty() && !std::count(parts_.begin(), parts_.end(), nullptr), "no weight");
  columns = parts_[0]->columns;
  for (const Linear* part : parts_) {
    require(part->columns == columns, "weights that share an input differ in width");
    rows += part->rows;
    const auto* integer = dynamic_cast<const IntegerLinear*>(part);
    if (integer && (fused_.empty() || integer->rounds_inputs_like(*fused_[0])))
      fused_.push_back(integer);
  }
  if (fused_.size() < parts_.size() || fused_.size() == 1) fused_.clear();
  require(bias_.empty() || int64_t(bias_.size()) == rows, "a bias has the wrong size");
}

void Projection::apply(const float* x, int64_t tokens, float* y, int threads) const {
  if (!fused_.empty()) {
    IntegerLinear::multiply_stacked(fused_, x, tokens, y, rows, threads);
  } else {
    float* out = y;
    for (const Linear* part : parts_) {
      part->multiply(x, tokens, out, rows, threads);
      out += part->rows;
    }
  }
  if (!bias_.empty())
    for_tokens(tokens, threads,
               [&](int64_t token) { add_scaled(y + token * rows, bias_.data(), 1, rows); });
}

}  // namespace compress
