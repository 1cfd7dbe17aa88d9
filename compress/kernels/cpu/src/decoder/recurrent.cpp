#include "recurrent.h"

#include <cmath>

#include "../isa.h"

namespace compress {
namespace {

constexpr int kMostTaps = 16;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Subnormal numbers would slow the whole state's arithmetic.
float decay_by(float exponent) { return exponent < -60 ? 0 : std::exp(exponent); }

// Gives a vector the length `length`.
Norm to_length(float length, int64_t width) {
  return {std::vector<float>(width, length / std::sqrt(float(width))), 1e-6f / width};
}

void check_states(const Segment& segment, int64_t layer, int64_t size) {
  const RecurrentCache* states = segment.layers[layer].recurrent;
  require(states && states->size == size, "the cache has the wrong shape");
  require(int64_t(states->after.size()) <= segment.count, "there are more states than tokens");
}

// The tokens that a segment has read by the time of one of the states that it leaves.
int64_t tokens_until(const Segment& segment, const RecurrentCache& states, int64_t index) {
  return segment.count - states.after.size() + 1 + index;
}

}  // namespace

Convolution::Convolution(std::vector<float> weight_, std::vector<float> bias_, int taps)
    : weight(std::move(weight_)), bias(std::move(bias_)), taps(taps) {
  require(taps > 0 && taps <= kMostTaps, "its convolutions are over 16 tokens long");
  channels = weight.size() / taps;
  if (bias.empty()) bias.resize(channels);
  require(weight.size() % taps == 0 && int64_t(bias.size()) == channels,
          "the convolution's shapes do not fit");
}

void Convolution::apply(const Batch& batch, int64_t layer, PerToken x, bool ends_in_silu,
                        float* y) const {
  for (const Segment& segment : batch.segments) {
    const RecurrentCache& states = *segment.layers[layer].recurrent;
    const auto input = [&](int64_t token) {
      return token < 0 ? states.before + (token + taps - 1) * channels : x[segment.first + token];
    };
    for_tokens(segment.count, batch.threads, [&](int64_t token) {
      const float* rows[kMostTaps];
      for (int tap = 0; tap < taps; ++tap) rows[tap] = input(token - taps + 1 + tap);
      float* result = y + (segment.first + token) * channels;
      current_isa().decoder->convolve(rows, taps, weight.data(), bias.data(), channels, result);
      if (ends_in_silu) gate(Activation::silu, result, nullptr, channels, result);
    });
    // The first comes last, since it may overwrite what the others are made from.
    for (int64_t index = states.after.size() - 1; index >= 0; --index)
      for (int tap = 0; tap < taps - 1; ++tap)
        std::copy_n(input(tokens_until(segment, states, index) - taps + 1 + tap), channels,
                    states.after[index] + tap * channels);
  }
}

Recurrence::Recurrence(int64_t key_heads, int64_t key_dim, int64_t value_dim,
                       std::vector<float> rates_, std::vector<float> step_bias_)
    : heads(rates_.size()),
      key_heads(key_heads),
      key_dim(key_dim),
      value_dim(value_dim),
      rates(std::move(rates_)),
      step_bias(std::move(step_bias_)) {
  require(heads > 0 && key_heads > 0 && heads % key_heads == 0 && key_dim > 0 && value_dim > 0 &&
              step_bias.size() == rates.size(),
          "the recurrence's shapes do not fit");
}

void Recurrence::apply(const Batch& batch, int64_t layer, int64_t offset, const Inputs& inputs,
                       bool is_delta, float* y) const {
  parallel_for(batch.segments.size() * heads, batch.threads, [&](int64_t task) {
    const Segment& segment = batch.segments[task / heads];
    const RecurrentCache& states = *segment.layers[layer].recurrent;
    const int64_t head = task % heads, key = head / (heads / key_heads) * key_dim;
    int64_t strip = offset + head * (state_size() / heads);
    for (int64_t column = 0; column < value_dim; column += kStrip, strip += kStrip * key_dim) {
      const float* before = states.before;
      int64_t token = segment.first;
      for (size_t index = 0; index < states.after.size(); ++index) {
        const int64_t stop = segment.first + tokens_until(segment, states, index);
        const int64_t value = head * value_dim + column;
        current_isa().decoder->scan({.before = before + strip,
                                     .after = states.after[index] + strip,
                                     .rows = int(key_dim),
                                     .columns = int(smaller(kStrip, value_dim - column)),
                                     .tokens = stop - token,
                                     .is_delta = is_delta,
                                     .queries = inputs.queries[token] + key,
                                     .keys = inputs.keys[token] + key,
                                     .values = inputs.values[token] + value,
                                     .stride = inputs.values.width,
                                     .decays = inputs.decays[token] + head,
                                     .strengths = inputs.strengths[token] + head,
                                     .factor_stride = inputs.decays.width,
                                     .out = y + token * values() + value,
                                     .out_stride = values()});
        before = states.after[index];
        token = stop;
      }
    }
  });
}

ShortConv::ShortConv(Projection inputs, Convolution convolution, Projection out_)
    : Mixer(std::move(out_)), inputs_(std::move(inputs)), convolution_(std::move(convolution)) {
  require(inputs_.columns == out.rows && inputs_.rows == 3 * out.columns &&
              convolution_.channels == out.columns,
          "the convolution's shapes do not fit");
}

void ShortConv::check(const Segment& segment, int64_t layer) const {
  check_states(segment, layer, convolution_.state_size());
}

void ShortConv::mix(const Step& step, int64_t layer, const float* x, float* mixed, bool) const {
  const int64_t tokens = step.tokens(), size = out.columns;
  const Temporary projected(tokens * 3 * size);
  inputs_.apply(x, tokens, projected.data, step.threads);
  for_tokens(tokens, step.threads, [&](int64_t token) {
    float* row = projected.data + token * 3 * size;
    for (int64_t i = 0; i < size; ++i) row[i] *= row[2 * size + i];
  });
  convolution_.apply(step, layer, {projected.data, 3 * size}, false, mixed);
  for_tokens(tokens, step.threads, [&](int64_t token) {
    const float* gates = projected.data + (3 * token + 1) * size;
    for (int64_t i = 0; i < size; ++i) mixed[token * size + i] *= gates[i];
  });
}

GatedDeltaNet::GatedDeltaNet(Projection inputs, Convolution convolution, Recurrence recurrence,
                             Norm norm, Projection out_, bool by_key_head)
    : Mixer(std::move(out_)),
      inputs_(std::move(inputs)),
      convolution_(std::move(convolution)),
      recurrence_(std::move(recurrence)),
      norm_(std::move(norm)),
      query_norm_(to_length(1 / std::sqrt(float(recurrence_.key_dim)), recurrence_.key_dim)),
      key_norm_(to_length(1, recurrence_.key_dim)),
      by_key_head_(by_key_head) {
  const Recurrence& r = recurrence_;
  require(convolution_.channels == 2 * r.keys() + r.values() && out.columns == r.values() &&
              inputs_.rows == convolution_.channels + r.values() + 2 * r.heads &&
              inputs_.columns == out.rows && norm_.fits(r.value_dim),
          "the DeltaNet's shapes do not fit");
}

void GatedDeltaNet::check(const Segment& segment, int64_t layer) const {
  check_states(segment, layer, convolution_.state_size() + recurrence_.state_size());
}

void GatedDeltaNet::gather_key_heads(float* row) const {
  const Recurrence& r = recurrence_;
  const Temporary given(inputs_.rows);
  std::copy_n(row, inputs_.rows, given.data);
  const float* from = given.data;
  const auto gather = [&](std::initializer_list<int64_t> sizes) {
    int64_t done = 0;
    for (int64_t head = 0; head < r.key_heads; ++head) {
      done = 0;
      for (const int64_t size : sizes) {
        std::copy_n(from, size, row + done + head * size);
        from += size;
        done += size * r.key_heads;
      }
    }
    row += done;
  };
  const int64_t sharing = r.heads / r.key_heads;
  gather({r.key_dim, r.key_dim, sharing * r.value_dim, sharing * r.value_dim});
  gather({sharing, sharing});
}

void GatedDeltaNet::mix(const Step& step, int64_t layer, const float* x, float* mixed, bool) const {
  const Recurrence& r = recurrence_;
  const int64_t tokens = step.tokens(), rows = inputs_.rows, channels = convolution_.channels;
  const Temporary projected(tokens * rows), qkv(tokens * channels);
  inputs_.apply(x, tokens, projected.data, step.threads);
  if (by_key_head_)
    for_tokens(tokens, step.threads,
               [&](int64_t token) { gather_key_heads(projected.data + token * rows); });
  convolution_.apply(step, layer, {projected.data, rows}, true, qkv.data);

  float *strengths = projected.data + channels + r.values(), *decays = strengths + r.heads;
  for_tokens(tokens, step.threads, [&](int64_t token) {
    query_norm_.apply_to_each(qkv.data + token * channels, r.keys());
    key_norm_.apply_to_each(qkv.data + token * channels + r.keys(), r.keys());
    float *strength = strengths + token * rows, *decay = decays + token * rows;
    gate(Activation::sigmoid, strength, nullptr, r.heads, strength);
    for (int64_t head = 0; head < r.heads; ++head)
      decay[head] = decay_by(r.rates[head] * softplus(decay[head] + r.step_bias[head]));
  });
  const Recurrence::Inputs inputs{{qkv.data, channels},
                                  {qkv.data + r.keys(), channels},
                                  {qkv.data + 2 * r.keys(), channels},
                                  {decays, rows},
                                  {strengths, rows}};
  r.apply(step, layer, convolution_.state_size(), inputs, true, mixed);
  for_tokens(tokens, step.threads, [&](int64_t token) {
    float* row = mixed + token * r.values();
    norm_.apply_to_each(row, r.values());
    gate(Activation::silu, projected.data + token * rows + channels, row, r.values(), row);
  });
}

Mamba2::Mamba2(Projection inputs, Convolution convolution, Recurrence recurrence,
               std::vector<float> skips, Norm norm, Projection out_, float shortest_step,
               float longest_step)
    : Mixer(std::move(out_)),
      inputs_(std::move(inputs)),
      convolution_(std::move(convolution)),
      recurrence_(std::move(recurrence)),
      skips_(std::move(skips)),
      norm_(std::move(norm)),
      shortest_step_(shortest_step),
      longest_step_(longest_step) {
  const Recurrence& r = recurrence_;
  require(convolution_.channels == r.values() + 2 * r.keys() && out.columns == r.values() &&
              inputs_.rows == r.values() + convolution_.channels + r.heads &&
              inputs_.columns == out.rows && norm_.width() == r.values() &&
              int64_t(skips_.size()) == r.heads && shortest_step <= longest_step,
          "the Mamba layer's shapes do not fit");
}

void Mamba2::check(const Segment& segment, int64_t layer) const {
  check_states(segment, layer, convolution_.state_size() + recurrence_.state_size());
}

void Mamba2::mix(const Step& step, int64_t layer, const float* x, float* mixed, bool) const {
  const Recurrence& r = recurrence_;
  const int64_t tokens = step.tokens(), rows = inputs_.rows, channels = convolution_.channels;
  const int64_t size = r.values(), group = size / r.key_heads;
  const Temporary projected(tokens * rows), vkq(tokens * channels), factors(tokens * 2 * r.heads);
  inputs_.apply(x, tokens, projected.data, step.threads);
  convolution_.apply(step, layer, {projected.data + size, rows}, true, vkq.data);

  for_tokens(tokens, step.threads, [&](int64_t token) {
    const float* given = projected.data + token * rows + size + channels;
    float *decays = factors.data + token * 2 * r.heads, *steps = decays + r.heads;
    for (int64_t head = 0; head < r.heads; ++head) {
      const float time = softplus(given[head] + r.step_bias[head]);
      steps[head] = std::clamp(time, shortest_step_, longest_step_);
      decays[head] = decay_by(r.rates[head] * steps[head]);
    }
  });
  const Recurrence::Inputs inputs{{vkq.data + size + r.keys(), channels},
                                  {vkq.data + size, channels},
                                  {vkq.data, channels},
                                  {factors.data, 2 * r.heads},
                                  {factors.data + r.heads, 2 * r.heads}};
  r.apply(step, layer, convolution_.state_size(), inputs, false, mixed);
  for_tokens(tokens, step.threads, [&](int64_t token) {
    float* row = mixed + token * size;
    for (int64_t at = 0; at < size; at += r.value_dim)
      add_scaled(row + at, inputs.values[token] + at, skips_[at / r.value_dim], r.value_dim);
    gate(Activation::silu, projected.data + token * rows, row, size, row);
    for (int64_t at = 0; at < size; at += group)
      current_isa().decoder->normalise(row + at, &norm_.weight[at], norm_.eps, group, row + at);
  });
}

}  // namespace compress
