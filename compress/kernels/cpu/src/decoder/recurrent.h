// The mixers that keep a state of fixed size. Their fields are those of arch/spec.py.
//
// Tokens are read one after another, while a strip of the state stays in the nearest cache. On a
// CPU that is quicker than the chunked form, and a prompt rounds as single steps would.
#pragma once

#include "mixer.h"

namespace compress {

struct Convolution {
  Convolution(std::vector<float> weight, std::vector<float> bias, int taps);

  // Fills y[tokens, channels], and leaves the last inputs at the start of the states.
  void apply(const Batch&, int64_t layer, PerToken x, bool ends_in_silu, float* y) const;
  int64_t state_size() const { return divide_up((taps - 1) * channels, kStrip) * kStrip; }

  std::vector<float> weight, bias;  // [taps, channels], and [channels].
  int64_t taps, channels;
};

struct Recurrence {
  // A head's state decays by exp(rate * softplus(time step + bias)) at each token.
  Recurrence(int64_t key_heads, int64_t key_dim, int64_t value_dim, std::vector<float> rates,
             std::vector<float> step_bias);

  struct Inputs {
    PerToken queries, keys, values, decays, strengths;
  };
  // Fills y[tokens, heads, value_dim]. Its states begin `offset` floats into the layer's.
  void apply(const Batch&, int64_t layer, int64_t offset, const Inputs&, bool is_delta,
             float* y) const;
  int64_t state_size() const { return heads * divide_up(value_dim, kStrip) * kStrip * key_dim; }
  int64_t keys() const { return key_heads * key_dim; }
  int64_t values() const { return heads * value_dim; }

  int64_t heads, key_heads, key_dim, value_dim;
  std::vector<float> rates, step_bias;
};

class ShortConv : public Mixer {
 public:
  ShortConv(Projection inputs, Convolution, Projection out);
  void check(const Segment&, int64_t layer) const override;
  void mix(const Step&, int64_t layer, const float* x, float* mixed, bool) const override;

 private:
  Projection inputs_;
  Convolution convolution_;
};

class GatedDeltaNet : public Mixer {
 public:
  GatedDeltaNet(Projection inputs, Convolution, Recurrence, Norm, Projection out, bool by_key_head);
  void check(const Segment&, int64_t layer) const override;
  void mix(const Step&, int64_t layer, const float* x, float* mixed, bool) const override;

 private:
  void gather_key_heads(float* row) const;

  Projection inputs_;
  Convolution convolution_;
  Recurrence recurrence_;
  Norm norm_, query_norm_, key_norm_;
  bool by_key_head_;
};

class Mamba2 : public Mixer {
 public:
  // `skips` has each head's D, the share of its input that goes around the state.
  Mamba2(Projection inputs, Convolution, Recurrence, std::vector<float> skips, Norm, Projection out,
         float shortest_step, float longest_step);
  void check(const Segment&, int64_t layer) const override;
  void mix(const Step&, int64_t layer, const float* x, float* mixed, bool) const override;

 private:
  Projection inputs_;
  Convolution convolution_;
  Recurrence recurrence_;
  std::vector<float> skips_;
  Norm norm_;
  float shortest_step_, longest_step_;
};

}  // namespace compress
