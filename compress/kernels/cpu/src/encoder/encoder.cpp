#include "encoder.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "../isa.h"

namespace compress {
namespace {

// Whole sequences go through all blocks in passes of about this many tokens, which stay in cache.
constexpr int64_t kPassTokens = 384;
constexpr int64_t kTaskQueries = 256;

// A sequence's rows in a pass. Those that others attend to come first.
struct Sequence {
  int64_t index, first, count, keys;
  int64_t length;  // Its `count` before any pruning.
};

// Some sequences, end to end, on their way through the blocks.
class Pass {
 public:
  Pass(const Encoder& encoder, const EncoderInputs& inputs, std::vector<Sequence> sequences,
       float* out, int threads)
      : inputs_(inputs), sequences_(std::move(sequences)), out_(out), threads_(threads),
        width_(encoder.width), tokens_(sequences_.back().first + sequences_.back().count),
        hidden_(tokens_ * width_), positions_(tokens_), scores_(tokens_) {
    for (const Sequence& sequence : sequences_) gather(sequence);
  }

  void run(const EncoderBlock& block, float kept, bool scores_tokens) {
    const Temporary attended(tokens_ * block.attention.second.columns);
    {
      const Temporary qkv(tokens_ * block.attention.first.rows);
      block.attention.project(hidden_.data, tokens_, qkv.data, threads_);
      attend(block, qkv.data, attended.data, scores_tokens);
    }
    const int64_t inner = block.attention.second.columns;
    if (kept < 1) prune(kept, attended.data, inner);
    const int64_t part = divide_up(tokens_, divide_up(tokens_, kPassTokens));
    for (int64_t first = 0; first < tokens_; first += part) {
      const int64_t count = smaller(part, tokens_ - first);
      float* hidden = hidden_.data + first * width_;
      block.attention.join(attended.data + first * inner, count, hidden, threads_);
      block.add_mlp(hidden, count, threads_);
    }
  }

  void finish() const {
    for (const Sequence& sequence : sequences_)
      for (int64_t row = sequence.first; row < sequence.first + sequence.count; ++row)
        scatter(sequence, row);
  }

 private:
  int64_t offset_of(const Sequence& sequence, int64_t row) const {
    return (sequence.index * inputs_.length + positions_[row]) * width_;
  }

  void gather(const Sequence& sequence) {
    int64_t next_key = sequence.first, next_query = sequence.first + sequence.keys;
    for (int64_t position = 0; position < inputs_.length; ++position) {
      const int64_t at = sequence.index * inputs_.length + position;
      const Role role = inputs_.roles ? inputs_.roles[at] : Role::token;
      if (role == Role::padding) continue;
      const int64_t row = role == Role::token ? next_key++ : next_query++;
      positions_[row] = position;
      std::copy_n(inputs_.hidden + at * width_, width_, hidden_.data + row * width_);
    }
  }

  void scatter(const Sequence& sequence, int64_t row) const {
    std::copy_n(hidden_.data + row * width_, width_, out_ + offset_of(sequence, row));
  }

  void attend(const EncoderBlock& block, const float* qkv, float* out, bool scores_tokens) {
    struct Task {
      const Sequence* sequence;
      int64_t first, count;
    };
    std::vector<Task> tasks;
    for (const Sequence& sequence : sequences_) {
      // Tasks of one head would race for what its keys have received.
      const int64_t step = scores_tokens ? sequence.count : kTaskQueries;
      for (int64_t first = 0; first < sequence.count; first += step)
        tasks.push_back({&sequence, first, smaller(step, sequence.count - first)});
    }
    const int64_t inner = block.attention.second.columns, length = inputs_.length;
    const int width = block.head_width();
    std::vector<float> received(scores_tokens ? block.heads * tokens_ : 0);
    parallel_for(tasks.size() * block.heads, threads_, [&](int64_t index) {
      const auto [sequence, first, count] = tasks[index / block.heads];
      const int64_t head = index % block.heads, keys = sequence->keys;
      const float* queries = qkv + sequence->first * 3 * inner + head * width;
      float* results = out + sequence->first * inner + head * width;
      if (!keys) {
        for (int64_t row = first; row < first + count; ++row)
          std::fill_n(results + row * inner, width, 0.0f);
        return;
      }
      // Rows that lie far apart would share few sets of the cache.
      const Temporary packed(2 * keys * width), work(attention_work(keys, width));
      float* values = packed.data + keys * width;
      for (int64_t key = 0; key < keys; ++key) {
        std::copy_n(queries + (3 * key + 1) * inner, width, packed.data + key * width);
        std::copy_n(queries + (3 * key + 2) * inner, width, values + key * width);
      }
      const EncoderHead job{
          queries, packed.data, values, results, 3 * inner, inner, keys, width,
          block.scale,
          inputs_.bias ? inputs_.bias + head * length * length : nullptr,
          positions_.data() + sequence->first, length,
          scores_tokens ? received.data() + head * tokens_ + sequence->first : nullptr};
      loops_.attend(job, first, count, work.data);
    });
    for (size_t at = 0; at < received.size(); ++at) scores_[at % tokens_] += received[at];
  }

  // SpAtten's cascade: the tokens that have received the least attention so far leave for good.
  void prune(float kept, float* attended, int64_t inner) {
    int64_t next = 0;
    for (Sequence& sequence : sequences_) {
      const int64_t wanted = std::max<int64_t>(1, std::ceil(kept * sequence.length - 1e-3f));
      std::vector<int64_t> rows(sequence.count);
      std::iota(rows.begin(), rows.end(), sequence.first);
      const auto rank = [&](int64_t row) { return std::isnan(scores_[row]) ? 0 : scores_[row]; };
      std::stable_sort(rows.begin() + 1, rows.end(),
                       [&](int64_t a, int64_t b) { return rank(a) > rank(b); });
      for (; int64_t(rows.size()) > wanted; rows.pop_back()) scatter(sequence, rows.back());
      std::sort(rows.begin(), rows.end());
      const auto keys_end = std::ranges::lower_bound(rows, sequence.first + sequence.keys);
      sequence = {sequence.index, next, int64_t(rows.size()), keys_end - rows.begin(), sequence.length};
      for (const int64_t row : rows) {
        if (row != next) {
          std::copy_n(hidden_.data + row * width_, width_, hidden_.data + next * width_);
          std::copy_n(attended + row * inner, inner, attended + next * inner);
          positions_[next] = positions_[row];
          scores_[next] = scores_[row];
        }
        ++next;
      }
    }
    tokens_ = next;
  }

  const EncoderLoops& loops_ = *current_isa().encoder;
  const EncoderInputs& inputs_;
  std::vector<Sequence> sequences_;
  float* const out_;
  const int threads_;
  const int64_t width_;
  int64_t tokens_;
  const Temporary hidden_;
  std::vector<int32_t> positions_;
  std::vector<float> scores_;  // The attention that each token has received.
};

// The sequences that are not all padding, in passes.
std::vector<std::vector<Sequence>> passes_of(const EncoderInputs& inputs) {
  std::vector<std::vector<Sequence>> passes;
  int64_t tokens = kPassTokens;
  for (int64_t index = 0; index < inputs.sequences; ++index) {
    int64_t count = inputs.length, keys = count;
    if (const Role* roles = inputs.roles ? inputs.roles + index * inputs.length : nullptr) {
      count -= std::count(roles, roles + inputs.length, Role::padding);
      keys = std::count(roles, roles + inputs.length, Role::token);
    }
    if (!count) continue;
    if (tokens + count > kPassTokens) {
      passes.emplace_back();
      tokens = 0;
    }
    passes.back().push_back({index, tokens, count, keys, count});
    tokens += count;
  }
  return passes;
}

}  // namespace

Encoder::Encoder(std::vector<EncoderBlock> given)
    : blocks(std::move(given)), width(blocks.empty() ? 0 : blocks[0].mlp.second.rows) {
  require(!blocks.empty(), "there are no blocks");
  for (const EncoderBlock& block : blocks) block.check(width);
}

void Encoder::run(const EncoderInputs& inputs, float* out, int threads) const {
  for (int64_t at = 0; inputs.roles && at < inputs.sequences * inputs.length; ++at)
    if (inputs.roles[at] == Role::padding) std::fill_n(out + at * width, width, 0.0f);
  const bool prunes = !inputs.kept.empty();
  with_team(threads, [&] {
    for (std::vector<Sequence>& sequences : passes_of(inputs)) {
      Pass pass(*this, inputs, std::move(sequences), out, threads);
      for (size_t index = 0; index < blocks.size(); ++index)
        pass.run(blocks[index], prunes ? inputs.kept[index] : 1, prunes);
      pass.finish();
    }
  });
}

}  // namespace compress
