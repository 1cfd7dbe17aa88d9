// The mixers that attend. Their fields are those of their namesakes in arch/spec.py.
#pragma once

#include <optional>

#include "attention.h"
#include "mixer.h"

namespace compress {

class SelfAttention : public Mixer {
 public:
  struct Options {
    // Each is over one head, or over all heads at once, as its width tells.
    Norm query_norm, key_norm, value_norm;
    bool has_output_gate = false, keys_are_values = false;
    std::optional<int64_t> shares = {};
  };

  SelfAttention(Projection qkv, Projection out, Rope, Attention, Options);

  void check(const Segment&, int64_t layer) const override;
  void mix(const Step&, int64_t layer, const float* x, float* mixed, bool) const override;
  bool remembers() const override { return !options_.shares; }

 private:
  // Makes one token's projections its queries, keys and values. Its gates go to `gates`.
  void arrange(const float* projected, float* qkv, float* gates) const;

  Projection qkv_;
  Attention attention_;
  Options options_;
};

// Queries are moved into the latent's space and results out of it, so that no key is ever rebuilt.
class LatentAttention : public Mixer {
 public:
  // `inputs` gives the queries or their factor, and then the latent. Each head has one matrix
  // [latent, unrotated] to move its query, and one [value, latent] to move its result.
  LatentAttention(Projection inputs, Norm query_norm, std::optional<Projection> query_up,
                  Norm latent_norm, std::vector<const Linear*> to_latent,
                  std::vector<const Linear*> from_latent, Projection out, Rope,
                  bool interleaved_rope, float scale);

  void check(const Segment&, int64_t layer) const override;
  void mix(const Step&, int64_t layer, const float* x, float* mixed, bool) const override;

 private:
  void rotate(const Step&, int64_t token, const float* x, float* rotated) const;

  Projection inputs_;
  Norm query_norm_, latent_norm_;
  std::optional<Projection> query_up_;
  std::vector<const Linear*> to_latent_, from_latent_;
  bool interleaved_rope_;
  Attention attention_;
};

}  // namespace compress
