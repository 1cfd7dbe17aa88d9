#include "decoder.h"

#include <cstring>

namespace compress {
namespace {

// Copies the rows of the segments' outputs to `kept`, which may be where they are now.
PerToken keep_outputs(const Batch& batch, PerToken x, float* kept) {
  int64_t count = 0;
  for (const Segment& segment : batch.segments) {
    const int64_t first = segment.first + segment.count - segment.outputs;
    if (const int64_t size = segment.outputs * x.width)
      memmove(kept + count * x.width, x[first], size * sizeof(float));
    count += segment.outputs;
  }
  return {kept, x.width};
}

std::vector<Segment> outputs_of(const Batch& batch) {
  std::vector<Segment> outputs;
  int64_t first = 0;
  for (const Segment& whole : batch.segments) {
    const int64_t count = whole.outputs, past = whole.past + whole.count - count;
    if (count)
      outputs.push_back(
          {first, count, past, whole.is_image ? count : 0, count, whole.layers, whole.is_image});
    first += count;
  }
  return outputs;
}

int64_t mixed_width(const Block& block) { return block.mixer ? block.mixer->out.columns : 0; }

}  // namespace

Decoder::Decoder(const Linear& embedding, float embedding_gain, std::vector<Block> blocks_,
                 Norm norm_, Projection head_)
    : embedding(embedding),
      embedding_gain(embedding_gain),
      blocks(std::move(blocks_)),
      norm(std::move(norm_)),
      head(std::move(head_)),
      width(embedding.columns) {
  require(!blocks.empty() && norm.fits(width) && head.columns == width, "the head does not fit");
  for (const Block& b : blocks) {
    require((!b.mixer || b.mixer->out.rows == width) && (!b.mlp || b.mlp->width() == width),
            "a block's width does not fit");
    require(b.before_mixer.fits(width) && b.after_mixer.fits(width) && b.before_mlp.fits(width) &&
                b.after_mlp.fits(width),
            "a norm's shape does not fit");
    if (const auto& input = b.layer_input)
      require(input->gate.columns == width && input->gate.rows == input->down.columns &&
                  input->down.rows == width && input->norm.fits(width),
              "a per-layer input's shapes do not fit");
    if (b.mixer && b.mixer->remembers()) last_remembering_ = &b - blocks.data();
  }
}

void Decoder::check(const Step& step) const {
  const int64_t count = blocks.size();
  require(step.additions.width % width == 0, "the additions have the wrong shape");
  for (int64_t index = 0; index < count; ++index) {
    const Block& block = blocks[index];
    require(!block.layer_input || step.layer_inputs.width == count * block.layer_input->gate.rows,
            "the per-layer inputs have the wrong shape");
    if (!block.mixer) continue;
    const Rope rope = block.mixer->rope;
    require(rope.offset + 2 * rope.pairs <= step.rotations.width,
            "the rotations have the wrong shape");
    for (const Segment& segment : step.segments) block.mixer->check(segment, index);
  }
}

void Decoder::step(const Step& step, float* hidden, float* logits, bool keeps_hidden) const {
  if (keeps_hidden) return step_keeping_hidden(step, hidden, logits);
  const int64_t last = last_remembering_, size = mixed_width(blocks[last]);
  for (int64_t index = 0; index < last; ++index) run_block(step, index, hidden);
  const Temporary mixed(step.tokens() * size);
  mix(step, last, hidden, mixed.data, true);

  const std::vector<Segment> segments = outputs_of(step);
  if (segments.empty()) return;
  const Batch batch{segments, step.threads};
  const int64_t tokens = batch.tokens();
  const Temporary rotations(tokens * step.rotations.width);
  const Temporary layer_inputs(tokens * step.layer_inputs.width);
  const Temporary additions(tokens * step.additions.width);
  const Step outputs{batch, keep_outputs(step, step.rotations, rotations.data),
                     keep_outputs(step, step.layer_inputs, layer_inputs.data),
                     keep_outputs(step, step.additions, additions.data)};
  keep_outputs(step, {mixed.data, size}, mixed.data);
  keep_outputs(step, {hidden, width}, hidden);
  finish_block(outputs, last, mixed.data, hidden);
  for (size_t index = last + 1; index < blocks.size(); ++index) run_block(outputs, index, hidden);
  read_out(hidden, tokens, logits, step.threads);
}

void Decoder::step_keeping_hidden(const Step& step, float* hidden, float* logits) const {
  for (size_t index = 0; index < blocks.size(); ++index) run_block(step, index, hidden);
  for_tokens(step.tokens(), step.threads,
             [&](int64_t token) { norm.apply_to_each(hidden + token * width, width); });
  const std::vector<Segment> segments = outputs_of(step);
  if (segments.empty()) return;
  const int64_t tokens = Batch{segments, step.threads}.tokens();
  const Temporary outputs(tokens * width);
  keep_outputs(step, {hidden, width}, outputs.data);
  head.apply(outputs.data, tokens, logits, step.threads);
}

void Decoder::embed(const int64_t* ids, int64_t tokens, float* hidden, int threads) const {
  for_tokens(tokens, threads, [&](int64_t token) {
    float* row = hidden + token * width;
    embedding.decode_row(ids[token], row);
    for (int64_t i = 0; i < width; ++i) row[i] *= embedding_gain;
  });
}

void Decoder::run_block(const Step& step, int64_t index, float* hidden) const {
  const Temporary mixed(step.tokens() * mixed_width(blocks[index]));
  mix(step, index, hidden, mixed.data, false);
  finish_block(step, index, mixed.data, hidden);
}

void Decoder::mix(const Step& step, int64_t index, const float* hidden, float* mixed,
                  bool only_outputs) const {
  const Block& block = blocks[index];
  if (!block.mixer) return;
  const Temporary x(step.tokens() * width);
  for_tokens(step.tokens(), step.threads, [&](int64_t token) {
    block.before_mixer.apply(hidden + token * width, width, x.data + token * width);
  });
  block.mixer->mix(step, index, x.data, mixed, only_outputs);
}

void Decoder::finish_block(const Step& step, int64_t index, const float* mixed,
                           float* hidden) const {
  const Block& block = blocks[index];
  const int64_t tokens = step.tokens(), threads = step.threads;
  const Temporary branch(tokens * width);
  const auto leave_branch = [&](const Norm& after, int64_t token) {
    float* row = branch.data + token * width;
    after.apply(row, width, row);
    add_scaled(hidden + token * width, row, block.residual_gain, width);
  };
  if (block.mixer) block.mixer->out.apply(mixed, tokens, branch.data, threads);
  for_tokens(tokens, threads, [&](int64_t token) {
    if (block.mixer) leave_branch(block.after_mixer, token);
    block.before_mlp.apply(hidden + token * width, width, branch.data + token * width);
  });
  if (block.mlp) {
    block.mlp->apply(branch.data, tokens, branch.data, threads);
    for_tokens(tokens, threads, [&](int64_t token) { leave_branch(block.after_mlp, token); });
  }
  if (block.layer_input) add_layer_input(step, index, hidden);
  const bool adds = index < step.additions.width / width;
  if (!adds && block.output_scale == 1) return;
  for_tokens(tokens, threads, [&](int64_t token) {
    float* row = hidden + token * width;
    for (int64_t i = 0; i < width; ++i) row[i] *= block.output_scale;
    if (adds) add_scaled(row, step.additions[token] + index * width, 1, width);
  });
}

void Decoder::add_layer_input(const Step& step, int64_t index, float* hidden) const {
  const LayerInput& input = *blocks[index].layer_input;
  const int64_t tokens = step.tokens(), size = input.gate.rows;
  const Temporary gated(tokens * size), branch(tokens * width);
  input.gate.apply(hidden, tokens, gated.data, step.threads);
  for_tokens(tokens, step.threads, [&](int64_t token) {
    float* row = gated.data + token * size;
    gate(input.activation, row, step.layer_inputs[token] + index * size, size, row);
  });
  input.down.apply(gated.data, tokens, branch.data, step.threads);
  for_tokens(tokens, step.threads, [&](int64_t token) {
    float* row = branch.data + token * width;
    input.norm.apply(row, width, row);
    add_scaled(hidden + token * width, row, 1, width);
  });
}

void Decoder::read_out(const float* hidden, int64_t tokens, float* logits, int threads) const {
  const Temporary normalised(tokens * width);
  for_tokens(tokens, threads, [&](int64_t token) {
    norm.apply(hidden + token * width, width, normalised.data + token * width);
  });
  head.apply(normalised.data, tokens, logits, threads);
}

}  // namespace compress
