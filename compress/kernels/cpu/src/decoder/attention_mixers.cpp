#include "attention_mixers.h"

#include "../isa.h"

namespace compress {
namespace {

constexpr int64_t kNoWindow = 1 << 30;

// y[token] = matrix x[token], on this thread.
void multiply_head(const Linear& matrix, PerToken x, int64_t tokens, float* y, int64_t y_stride) {
  const Temporary inputs(tokens * matrix.columns);
  for (int64_t token = 0; token < tokens; ++token)
    std::copy_n(x[token], matrix.columns, inputs.data + token * matrix.columns);
  matrix.multiply(inputs.data, tokens, y, y_stride, 1);
}

bool all_have_shape(const std::vector<const Linear*>& matrices, int64_t rows, int64_t columns) {
  return std::all_of(matrices.begin(), matrices.end(), [&](const Linear* matrix) {
    return matrix && matrix->rows == rows && matrix->columns == columns;
  });
}

}  // namespace

void Rope::apply(const Step& step, int64_t token, float* x) const {
  if (!pairs) return;
  const float* cos = step.rotations[token] + offset;
  current_isa().decoder->rotate(x, cos, cos + pairs, pairs);
}

SelfAttention::SelfAttention(Projection qkv, Projection out_, Rope rope, Attention attention,
                             Options options)
    : Mixer(std::move(out_), rope),
      qkv_(std::move(qkv)),
      attention_(std::move(attention)),
      options_(std::move(options)) {
  const Attention& a = attention_;
  const Options& o = options_;
  require(a.width > 0 && a.width <= kMaxHeadWidth, "its heads are over 576 wide");
  const int64_t queries = a.heads * a.width, keys = a.kv_heads * a.width;
  const int64_t sides = o.shares ? 0 : o.keys_are_values ? 1 : 2;
  require(keys > 0 && queries % keys == 0 && queries == out.columns && qkv_.columns == out.rows &&
              qkv_.rows == (1 + o.has_output_gate) * queries + sides * keys && a.window > 0 &&
              2 * rope.pairs <= a.width && (a.sinks.empty() || int64_t(a.sinks.size()) == a.heads),
          "the attention's shapes do not fit");
  require((o.query_norm.fits(a.width) || o.query_norm.fits(queries)) &&
              (o.key_norm.fits(a.width) || o.key_norm.fits(keys)) && o.value_norm.fits(a.width),
          "a norm's shape does not fit");
}

void SelfAttention::check(const Segment& segment, int64_t layer) const {
  const int64_t source = options_.shares.value_or(layer);
  require(source >= 0 && source <= layer, "a block can share only the keys of an earlier one");
  const LayerCache* cache = segment.layers[source].cache;
  attention_.check(cache, segment.past, segment.count);
  require(!cache->is_latent && (remembers() || !cache->bases), "the cache is of the wrong kind");
}

void SelfAttention::arrange(const float* projected, float* qkv, float* gates) const {
  const int64_t width = attention_.width, queries = out.columns;
  for (int64_t at = 0; at < queries; at += width) {
    std::copy_n(projected, width, qkv + at);
    if (options_.has_output_gate) std::copy_n(projected += width, width, gates + at);
    projected += width;
  }
  if (!remembers()) return;
  const int64_t keys = attention_.kv_heads * width;
  std::copy_n(projected, keys, qkv + queries);
  std::copy_n(projected + (options_.keys_are_values ? 0 : keys), keys, qkv + queries + keys);
}

void SelfAttention::mix(const Step& step, int64_t layer, const float* x, float* mixed,
                        bool only_outputs) const {
  const int64_t tokens = step.tokens(), width = attention_.width, queries = out.columns;
  const int64_t keys = remembers() ? attention_.kv_heads * width : 0, stride = queries + 2 * keys;
  const bool has_gate = options_.has_output_gate;
  const bool is_arranged = !has_gate && !options_.keys_are_values;
  const Temporary projected(tokens * qkv_.rows), gates(has_gate ? tokens * queries : 0);
  const Temporary arranged(is_arranged ? 0 : tokens * stride);
  float* const qkv = is_arranged ? projected.data : arranged.data;
  qkv_.apply(x, tokens, projected.data, step.threads);
  for_tokens(tokens, step.threads, [&](int64_t token) {
    float* row = qkv + token * stride;
    if (!is_arranged)
      arrange(projected.data + token * qkv_.rows, row, gates.data + has_gate * token * queries);
    options_.query_norm.apply_to_each(row, queries);
    options_.key_norm.apply_to_each(row + queries, keys);
    options_.value_norm.apply_to_each(row + queries + keys, keys);
    for (int64_t at = 0; at < queries + keys; at += width) rope.apply(step, token, row + at);
  });
  if (remembers()) attention_.store(step, layer, qkv);
  attention_.attend(step, options_.shares.value_or(layer), {qkv, stride}, mixed, only_outputs);
  if (!has_gate) return;
  for_tokens(tokens, step.threads, [&](int64_t token) {
    float* row = mixed + token * queries;
    gate(Activation::sigmoid, gates.data + token * queries, row, queries, row);
  });
}

LatentAttention::LatentAttention(Projection inputs, Norm query_norm,
                                 std::optional<Projection> query_up, Norm latent_norm,
                                 std::vector<const Linear*> to_latent,
                                 std::vector<const Linear*> from_latent, Projection out_, Rope rope,
                                 bool interleaved_rope, float scale)
    : Mixer(std::move(out_), rope),
      inputs_(std::move(inputs)),
      query_norm_(std::move(query_norm)),
      latent_norm_(std::move(latent_norm)),
      query_up_(std::move(query_up)),
      to_latent_(std::move(to_latent)),
      from_latent_(std::move(from_latent)),
      interleaved_rope_(interleaved_rope) {
  const int64_t heads = to_latent_.size(), latent = latent_norm_.width();
  const int64_t width = latent + 2 * rope.pairs, factor = inputs_.rows - width;
  require(width <= kMaxHeadWidth, "its latent is over 576 wide");
  require(heads > 0 && from_latent_.size() == to_latent_.size(), "the heads do not fit");
  const int64_t queries = query_up_ ? query_up_->rows : factor;
  require(inputs_.columns == out.rows && queries % heads == 0 && out.columns % heads == 0 &&
              (!query_up_ || query_up_->columns == factor) && query_norm_.fits(factor) &&
              all_have_shape(to_latent_, latent, queries / heads - 2 * rope.pairs) &&
              all_have_shape(from_latent_, out.columns / heads, latent),
          "the attention's shapes do not fit");
  attention_ = {heads, 1, width, kNoWindow, scale, 0};
}

void LatentAttention::check(const Segment& segment, int64_t layer) const {
  attention_.check(segment.layers[layer].cache, segment.past, segment.count);
}

void LatentAttention::rotate(const Step& step, int64_t token, const float* x,
                             float* rotated) const {
  for (int i = 0; i < 2 * rope.pairs; ++i)
    rotated[interleaved_rope_ ? i % 2 * rope.pairs + i / 2 : i] = x[i];
  rope.apply(step, token, rotated);
}

void LatentAttention::mix(const Step& step, int64_t layer, const float* x, float* mixed,
                          bool only_outputs) const {
  const int64_t tokens = step.tokens(), heads = attention_.heads, width = attention_.width;
  const int64_t latent = latent_norm_.width(), factor = inputs_.rows - width;
  const int64_t unrotated = to_latent_[0]->columns, head_dim = unrotated + 2 * rope.pairs;
  const int64_t stride = (heads + 2) * width;
  const Temporary projected(tokens * inputs_.rows), factors(tokens * factor);
  const Temporary raised(query_up_ ? tokens * query_up_->rows : 0);
  const Temporary qkv(tokens * stride), results(tokens * heads * width);
  inputs_.apply(x, tokens, projected.data, step.threads);
  for_tokens(tokens, step.threads, [&](int64_t token) {
    const float* row = projected.data + token * inputs_.rows;
    float* key = qkv.data + token * stride + heads * width;
    query_norm_.apply(row, factor, factors.data + token * factor);
    latent_norm_.apply(row + factor, latent, key);
    rotate(step, token, row + factor + latent, key + latent);
    std::copy_n(key, width, key + width);
  });
  if (query_up_) query_up_->apply(factors.data, tokens, raised.data, step.threads);

  parallel_for(heads, step.threads, [&](int64_t head) {
    const PerToken query{(query_up_ ? raised : factors).data + head * head_dim, heads * head_dim};
    float* moved = qkv.data + head * width;
    multiply_head(*to_latent_[head], query, tokens, moved, stride);
    for (int64_t token = 0; token < tokens; ++token)
      rotate(step, token, query[token] + unrotated, moved + token * stride + latent);
  });
  attention_.store(step, layer, qkv.data);
  attention_.attend(step, layer, {qkv.data, stride}, results.data, only_outputs);
  parallel_for(heads, step.threads, [&](int64_t head) {
    const Linear& matrix = *from_latent_[head];
    const PerToken result{results.data + head * width, heads * width};
    multiply_head(matrix, result, tokens, mixed + head * matrix.rows, out.columns);
  });
}

}  // namespace compress
