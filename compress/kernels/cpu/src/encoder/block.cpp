#include "block.h"

#include <algorithm>

#include "../isa.h"

namespace compress {

void LayerNorm::apply(const float* x, float* out) const {
  const Isa& isa = current_isa();
  if (bias.empty()) return isa.decoder->normalise(x, weight.data(), eps, weight.size(), out);
  isa.encoder->normalise(x, weight.data(), bias.data(), eps, weight.size(), out);
}

void Sublayer::project(const float* hidden, int64_t count, float* out, int threads) const {
  if (!norms_first) return first.apply(hidden, count, out, threads);
  const int64_t width = first.columns;
  const Temporary normal(count * width);
  for_tokens(count, threads, [&](int64_t token) {
    norm.apply(hidden + token * width, normal.data + token * width);
  });
  first.apply(normal.data, count, out, threads);
}

void Sublayer::join(const float* x, int64_t count, float* hidden, int threads) const {
  const int64_t width = second.rows;
  const Temporary change(count * width);
  second.apply(x, count, change.data, threads);
  const float* factors = gains.empty() ? nullptr : gains.data();
  for_tokens(count, threads, [&](int64_t token) {
    float* state = hidden + token * width;
    current_isa().encoder->add(state, change.data + token * width, factors, width);
    if (!norms_first) norm.apply(state, state);
  });
}

bool Sublayer::fits(int64_t parts, int64_t width) const {
  const auto is_as_wide = [&](const std::vector<float>& v) { return int64_t(v.size()) == width; };
  return first.columns == width && second.rows == width && first.rows == parts * second.columns &&
         is_as_wide(norm.weight) && (norm.bias.empty() || is_as_wide(norm.bias)) &&
         (gains.empty() || is_as_wide(gains));
}

void EncoderBlock::add_mlp(float* hidden, int64_t count, int threads) const {
  const int64_t rows = mlp.first.rows, inner = mlp.second.columns;
  const bool has_gate = rows != inner;
  const Temporary projected(count * rows), gated(has_gate ? count * inner : 1);
  mlp.project(hidden, count, projected.data, threads);
  for_tokens(count, threads, [&](int64_t token) {
    float* x = projected.data + token * rows;
    current_isa().encoder->activate(nonlinearity, x, inner);
    if (has_gate)
      std::transform(x, x + inner, x + inner, gated.data + token * inner, std::multiplies());
  });
  mlp.join(has_gate ? gated.data : projected.data, count, hidden, threads);
}

void EncoderBlock::check(int64_t width) const {
  require(attention.fits(3, width) && (mlp.fits(1, width) || mlp.fits(2, width)),
          "a block's shapes do not fit");
  require(heads > 0 && attention.second.columns % heads == 0,
          "the heads do not divide the attention's width");
}

}  // namespace compress
