// The kinds of MLP that a block can have. Their fields are those of arch/spec.py.
#pragma once

#include <optional>
#include <variant>

#include "layers.h"

namespace compress {

class Mlp {
 public:
  virtual ~Mlp() = default;
  // Maps x[tokens, width] to y, which may be x itself.
  virtual void apply(const float* x, int64_t tokens, float* y, int threads) const = 0;
  virtual int64_t width() const = 0;
};

class DenseMlp : public Mlp {
 public:
  // It is gated if `inputs` gives twice what `down` takes.
  DenseMlp(Projection inputs, Projection down, std::variant<Activation, Clamp>);
  void apply(const float* x, int64_t tokens, float* y, int threads) const override;
  int64_t width() const override { return down_.rows; }

 private:
  Projection inputs_, down_;
  std::variant<Activation, Clamp> activation_;
};

struct Choice {
  int32_t expert;
  float weight;
};

struct Router {
  Projection logits;
  bool sigmoid;
  int top_k;
  bool normalise;
  float scale;
  std::vector<float> bias;
  int groups, top_groups;
  std::vector<float> expert_scales = {};

  // Turns one token's logits into scores, and fills chosen[top_k], the best first.
  void choose(float* scores, Choice* chosen) const;
};

// A mixture. An expert's weights are read once in a step, and only if a token chose it.
class Experts : public Mlp {
 public:
  using Latent = std::pair<Projection, Projection>;

  Experts(Router, std::vector<DenseMlp> experts, std::optional<DenseMlp> shared,
          std::optional<Projection> shared_gate, std::optional<Latent> = {});
  void apply(const float* x, int64_t tokens, float* y, int threads) const override;
  // The same, where the router has an input of its own.
  void apply_routed(const float* routed, const float* x, int64_t tokens, float* y,
                    int threads) const;
  int64_t width() const override { return router_.logits.columns; }

 private:
  void mix(const std::vector<Choice>&, const float* x, int64_t tokens, float* y, int threads) const;

  Router router_;
  std::vector<DenseMlp> experts_;
  std::optional<DenseMlp> shared_;
  std::optional<Projection> shared_gate_;
  std::optional<Latent> latent_;
};

class SideBySide : public Mlp {
 public:
  struct Norms {
    Norm before_dense, after_dense, before_router, before_experts, after_experts;
  };

  SideBySide(DenseMlp, Experts, Norms);
  void apply(const float* x, int64_t tokens, float* y, int threads) const override;
  int64_t width() const override { return dense_.width(); }

 private:
  DenseMlp dense_;
  Experts experts_;
  Norms norms_;
};

}  // namespace compress
