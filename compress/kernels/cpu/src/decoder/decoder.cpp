#include "decoder.h"

#include <algorithm>

#include "../integer.h"
#include "../isa.h"
#include "../threads.h"

namespace compress {
namespace {

// They belong to the calling thread, and only grow.
thread_local Scratch<float> hidden_scratch, narrow_scratch, wide_scratch, inner_scratch;

const DecoderLoops& loops() { return *current_isa().decoder; }

// A few tokens are not worth waking a thread for.
template <class Body>
void for_tokens(int64_t tokens, int threads, const Body& body) {
  constexpr int kRun = 8;
  parallel_for(divide_up(tokens, kRun), threads, [&](int64_t run) {
    for (int64_t token = run * kRun; token < smaller(tokens, (run + 1) * kRun); ++token)
      body(token);
  });
}

void normalise(const Norm& norm, const float* x, float* out) {
  if (!norm.weight.empty())
    loops().normalise(x, norm.weight.data(), norm.eps, norm.weight.size(), out);
}

void add(float* sum, const float* x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum[i] += x[i];
}

void keep_last(float* x, const Step& step, int64_t kept, int64_t width) {
  for (int64_t sequence = 0; kept < step.tokens && sequence < step.sequences; ++sequence)
    memmove(x + sequence * kept * width, x + ((sequence + 1) * step.tokens - kept) * width,
            kept * width * sizeof(float));
}

bool fits(const Norm& norm, int64_t width, bool optional = false) {
  return int64_t(norm.weight.size()) == width || (optional && norm.weight.empty());
}

}  // namespace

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
    for_tokens(tokens, threads, [&](int64_t token) { add(y + token * rows, bias_.data(), rows); });
}

Decoder::Decoder(const Linear& embedding, float gain, std::vector<Block> blocks_, Norm norm_,
                 Projection head_, int head_width)
    : embedding(embedding),
      gain(gain),
      blocks(std::move(blocks_)),
      norm(std::move(norm_)),
      head(std::move(head_)),
      head_width(head_width),
      width(embedding.columns) {
  require(head_width > 0, "there are no heads");
  require(head_width <= kMaxHeadWidth, "its heads are over 256 wide");
  require(!blocks.empty() && fits(norm, width) && head.columns == width, "the head does not fit");
  for (const Block& b : blocks) {
    const int64_t keys = int64_t(key_heads(b)) * head_width;
    require(keys > 0 && b.qkv.columns == width && b.out.rows == width &&
                b.out.columns % keys == 0 && b.qkv.rows == b.out.columns + 2 * keys &&
                b.window > 0 && b.rotation >= 0,
            "the attention's shapes do not fit");
    require(b.gate_up.columns == width && b.gate_up.rows == 2 * b.down.columns &&
                b.down.rows == width,
            "the MLP's shapes do not fit");
    require(fits(b.before_attention, width) && fits(b.before_mlp, width) &&
                fits(b.after_attention, width, true) && fits(b.after_mlp, width, true) &&
                fits(b.query_norm, head_width, true) && fits(b.key_norm, head_width, true),
            "a norm's shape does not fit");
  }
}

void Decoder::step(const Step& step, const int64_t* ids, int64_t kept, float* logits) const {
  float* hidden = hidden_scratch.reserve(step.sequences * step.tokens * width);
  for_tokens(step.sequences * step.tokens, step.threads, [&](int64_t token) {
    float* row = hidden + token * width;
    embedding.decode_row(ids[token], row);
    for (int64_t i = 0; i < width; ++i) row[i] *= gain;
  });
  for (size_t index = 0; index < blocks.size(); ++index)
    run_block(step, index, hidden, index + 1 < blocks.size() ? step.tokens : kept);
  if (kept) read_out(hidden, step.sequences * kept, logits, step.threads);
}

void Decoder::read_out(const float* hidden, int64_t tokens, float* logits, int threads) const {
  float* narrow = narrow_scratch.reserve(tokens * width);
  for_tokens(tokens, threads, [&](int64_t token) {
    normalise(norm, hidden + token * width, narrow + token * width);
  });
  head.apply(narrow, tokens, logits, threads);
}

void Decoder::run_block(const Step& step, int64_t index, float* hidden, int64_t kept) const {
  const Block& block = blocks[index];
  const int threads = step.threads;
  int64_t tokens = step.sequences * step.tokens;
  float* narrow = narrow_scratch.reserve(tokens * width);
  float* wide = wide_scratch.reserve(tokens * std::max(block.qkv.rows, block.gate_up.rows));
  float* inner = inner_scratch.reserve(tokens * std::max(block.out.columns, block.down.columns));
  const auto add_narrow_to_hidden = [&](const Norm& after, int64_t at) {
    normalise(after, narrow + at, narrow + at);
    add(hidden + at, narrow + at, width);
  };

  for_tokens(tokens, threads, [&](int64_t token) {
    normalise(block.before_attention, hidden + token * width, narrow + token * width);
  });
  block.qkv.apply(narrow, tokens, wide, threads);
  rotate(step, block, wide);
  const Attention attention{block.out.columns / head_width, block.window, block.scale,
                            block.softcap};
  attention.remember(step.caches[index], step, wide);
  if (!kept) return;
  attention.attend(step.caches[index], step, wide, inner, kept);
  keep_last(inner, step, kept, block.out.columns);
  keep_last(hidden, step, kept, width);
  tokens = step.sequences * kept;
  block.out.apply(inner, tokens, narrow, threads);

  for_tokens(tokens, threads, [&](int64_t token) {
    add_narrow_to_hidden(block.after_attention, token * width);
    normalise(block.before_mlp, hidden + token * width, narrow + token * width);
  });
  block.gate_up.apply(narrow, tokens, wide, threads);
  for_tokens(tokens, threads, [&, size = block.down.columns](int64_t token) {
    const float* gate = wide + token * 2 * size;
    loops().gate(block.activation, gate, gate + size, size, inner + token * size);
  });
  block.down.apply(inner, tokens, narrow, threads);
  for_tokens(tokens, threads,
             [&](int64_t token) { add_narrow_to_hidden(block.after_mlp, token * width); });
}

// Normalises and rotates the queries and keys.
void Decoder::rotate(const Step& step, const Block& block, float* qkv) const {
  const int64_t tokens = step.sequences * step.tokens, heads = block.out.columns / head_width;
  for_tokens(tokens, step.threads, [&](int64_t token) {
    const float* cos = step.rotations + (block.rotation * tokens + token) * 2 * step.half;
    for (int64_t head = 0; head < heads + key_heads(block); ++head) {
      float* x = qkv + token * block.qkv.rows + head * head_width;
      normalise(head < heads ? block.query_norm : block.key_norm, x, x);
      loops().rotate(x, cos, cos + step.half, step.half);
    }
  });
}

}  // namespace compress
