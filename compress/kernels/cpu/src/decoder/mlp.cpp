#include "mlp.h"

#include <cmath>
#include <numeric>

#include "../isa.h"

namespace compress {
namespace {

constexpr float kExcluded = -INFINITY;

float logistic(float x) { return 1 / (1 + std::exp(-x)); }

void softmax(float* x, int64_t count) {
  const float peak = *std::max_element(x, x + count);
  float total = 0;
  for (int64_t i = 0; i < count; ++i) total += x[i] = std::exp(x[i] - peak);
  for (int64_t i = 0; i < count; ++i) x[i] /= total;
}

// The index of the largest, which is then excluded. It is in range even if all are NaN.
int32_t take_best(float* x, int64_t count) {
  float* best = std::max_element(x, x + count);
  *best = kExcluded;
  return best - x;
}

// Excludes all but the `kept` groups whose two best experts rank highest.
void keep_best_groups(float* ranks, int64_t count, int groups, int kept) {
  const int64_t size = count / groups;
  const Temporary totals(groups), copy(count);
  std::copy_n(ranks, count, copy.data);
  for (int group = 0; group < groups; ++group) {
    const float* members = ranks + group * size;
    totals.data[group] = members[take_best(copy.data + group * size, size)];
    totals.data[group] += members[take_best(copy.data + group * size, size)];
  }
  for (int taken = 0; taken < kept; ++taken) take_best(totals.data, groups);
  for (int group = 0; group < groups; ++group)
    if (totals.data[group] != kExcluded) std::fill_n(ranks + group * size, size, kExcluded);
}

}  // namespace

DenseMlp::DenseMlp(Projection inputs, Projection down, std::variant<Activation, Clamp> activation)
    : inputs_(std::move(inputs)), down_(std::move(down)), activation_(activation) {
  const bool is_plain = inputs_.rows == down_.columns && !std::get_if<Clamp>(&activation_);
  require((is_plain || inputs_.rows == 2 * down_.columns) && inputs_.columns == down_.rows,
          "the MLP's shapes do not fit");
}

void DenseMlp::apply(const float* x, int64_t tokens, float* y, int threads) const {
  const int64_t size = down_.columns;
  const Temporary projected(tokens * inputs_.rows), activated(tokens * size);
  inputs_.apply(x, tokens, projected.data, threads);
  for_tokens(tokens, threads, [&](int64_t token) {
    const float* row = projected.data + token * inputs_.rows;
    const float* up = inputs_.rows > size ? row + size : nullptr;
    float* result = activated.data + token * size;
    if (const Clamp* clamp = std::get_if<Clamp>(&activation_))
      current_isa().decoder->gate_clamped(*clamp, row, size, result);
    else
      gate(std::get<Activation>(activation_), row, up, size, result);
  });
  down_.apply(activated.data, tokens, y, threads);
}

void Router::choose(float* scores, Choice* chosen) const {
  const int64_t count = logits.rows;
  if (sigmoid)
    std::transform(scores, scores + count, scores, logistic);
  else
    softmax(scores, count);
  const Temporary ranks(count);
  std::copy_n(scores, count, ranks.data);
  add_scaled(ranks.data, bias.data(), 1, bias.size());
  if (groups > 1) keep_best_groups(ranks.data, count, groups, top_groups);
  float total = 1e-20f;
  for (int rank = 0; rank < top_k; ++rank) {
    const int32_t expert = take_best(ranks.data, count);
    chosen[rank] = {expert, scores[expert]};
    total += scores[expert];
  }
  for (Choice* choice = chosen; choice < chosen + top_k; ++choice) {
    choice->weight *= normalise ? scale / total : scale;
    if (!expert_scales.empty()) choice->weight *= expert_scales[choice->expert];
  }
}

Experts::Experts(Router router, std::vector<DenseMlp> experts, std::optional<DenseMlp> shared,
                 std::optional<Projection> shared_gate, std::optional<Latent> latent)
    : router_(std::move(router)),
      experts_(std::move(experts)),
      shared_(std::move(shared)),
      shared_gate_(std::move(shared_gate)),
      latent_(std::move(latent)) {
  const Router& r = router_;
  const int64_t count = experts_.size();
  const auto fits = [&](const auto& each) { return each.empty() || std::ssize(each) == count; };
  require(r.logits.rows == count && fits(r.bias) && fits(r.expert_scales) &&
              r.groups > 0 && count % r.groups == 0 && (r.groups == 1 || count / r.groups > 1) &&
              r.top_groups > 0 && r.top_groups <= r.groups && r.top_k > 0 &&
              r.top_k <= r.top_groups * (count / r.groups),
          "the router does not fit its experts");
  const int64_t inner = latent_ ? latent_->first.rows : width();
  require(!latent_ || (latent_->first.columns == width() && latent_->second.columns == inner &&
                       latent_->second.rows == width()),
          "the experts' latent projections do not fit");
  for (const DenseMlp& expert : experts_)
    require(expert.width() == inner, "an expert's shapes do not fit");
  require(!shared_ || shared_->width() == width(), "the shared expert's shapes do not fit");
  require(!shared_gate_ || (shared_ && shared_gate_->rows == 1 && shared_gate_->columns == width()),
          "the shared expert's gate does not fit");
}

void Experts::apply(const float* x, int64_t tokens, float* y, int threads) const {
  apply_routed(x, x, tokens, y, threads);
}

void Experts::apply_routed(const float* routed, const float* x, int64_t tokens, float* y,
                           int threads) const {
  const int64_t count = experts_.size(), top_k = router_.top_k, size = width();
  const Temporary scores(tokens * count), gates(tokens), shared(shared_ ? tokens * size : 0);
  router_.logits.apply(routed, tokens, scores.data, threads);
  std::vector<Choice> choices(tokens * top_k);
  for_tokens(tokens, threads, [&](int64_t token) {
    router_.choose(scores.data + token * count, &choices[token * top_k]);
  });
  if (shared_gate_) shared_gate_->apply(x, tokens, gates.data, threads);
  if (shared_) shared_->apply(x, tokens, shared.data, threads);
  if (latent_) {
    const Temporary narrow(tokens * latent_->first.rows);
    latent_->first.apply(x, tokens, narrow.data, threads);
    mix(choices, narrow.data, tokens, narrow.data, threads);
    latent_->second.apply(narrow.data, tokens, y, threads);
  } else {
    mix(choices, x, tokens, y, threads);
  }
  if (!shared_) return;
  for_tokens(tokens, threads, [&](int64_t token) {
    const float weight = shared_gate_ ? logistic(gates.data[token]) : 1;
    add_scaled(y + token * size, shared.data + token * size, weight, size);
  });
}

void Experts::mix(const std::vector<Choice>& choices, const float* x, int64_t tokens, float* y,
                  int threads) const {
  const int64_t count = experts_.size(), top_k = router_.top_k, size = experts_[0].width();
  // A counting sort gives each choice a row, so that an expert's inputs are neighbours.
  std::vector<int64_t> starts(count + 1), row_of(choices.size()), chosen;
  for (size_t i = 0; i < choices.size(); ++i) row_of[i] = starts[choices[i].expert + 1]++;
  for (int64_t expert = 0; expert < count; ++expert)
    if (starts[expert + 1]) chosen.push_back(expert);
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const Temporary rows(choices.size() * size);
  for_tokens(tokens, threads, [&](int64_t token) {
    for (int64_t i = token * top_k; i < (token + 1) * top_k; ++i) {
      row_of[i] += starts[choices[i].expert];
      std::copy_n(x + token * size, size, rows.data + row_of[i] * size);
    }
  });

  // With enough experts, a thread takes whole ones, and waits for the others only once.
  const bool by_expert = int64_t(chosen.size()) >= 2 * threads;
  parallel_for(chosen.size(), by_expert ? threads : 1, [&](int64_t task) {
    const int64_t expert = chosen[task], first = starts[expert];
    float* inputs = rows.data + first * size;
    experts_[expert].apply(inputs, starts[expert + 1] - first, inputs, by_expert ? 1 : threads);
  });

  // Each token adds up in the order of its own choices, so the batch can't change its rounding.
  for_tokens(tokens, threads, [&](int64_t token) {
    float* sum = y + token * size;
    std::fill_n(sum, size, 0.0f);
    for (int64_t i = token * top_k; i < (token + 1) * top_k; ++i)
      add_scaled(sum, rows.data + row_of[i] * size, choices[i].weight, size);
  });
}

SideBySide::SideBySide(DenseMlp dense, Experts experts, Norms norms)
    : dense_(std::move(dense)), experts_(std::move(experts)), norms_(std::move(norms)) {
  const Norms& n = norms_;
  require(experts_.width() == width(), "the mixture's width does not fit");
  for (const Norm& norm :
       {n.before_dense, n.after_dense, n.before_router, n.before_experts, n.after_experts})
    require(norm.fits(width()), "a norm's shape does not fit");
}

void SideBySide::apply(const float* x, int64_t tokens, float* y, int threads) const {
  const int64_t size = width();
  const Temporary routed(tokens * size), mixed(tokens * size);
  for_tokens(tokens, threads, [&](int64_t token) {
    const int64_t at = token * size;
    norms_.before_router.apply(x + at, size, routed.data + at);
    norms_.before_experts.apply(x + at, size, mixed.data + at);
    norms_.before_dense.apply(x + at, size, y + at);
  });
  dense_.apply(y, tokens, y, threads);
  experts_.apply_routed(routed.data, mixed.data, tokens, mixed.data, threads);
  for_tokens(tokens, threads, [&](int64_t token) {
    const int64_t at = token * size;
    norms_.after_dense.apply(y + at, size, y + at);
    norms_.after_experts.apply(mixed.data + at, size, mixed.data + at);
    add_scaled(y + at, mixed.data + at, 1, size);
  });
}

}  // namespace compress
