#include "cross_decoder.h"

#include "../isa.h"

namespace compress {
namespace {

// The first `count` rows of the head that has this index among all sequences' heads.
CachedHead head_of(const EncoderBlock& block, const StackCache& cache, int64_t index, int64_t count) {
  const int width = block.head_width();
  const int64_t at = index * cache.length * width * (cache.type == CacheType::float32 ? 4 : 2);
  return {cache.keys + at, cache.values + at, cache.type, count, width, block.scale, nullptr};
}

void attend(const CachedHead& head, const float* query, float* out) {
  current_isa().encoder->attend_cached(head, query, Temporary(head.count + 16).data, out);
}

}  // namespace

CrossDecoder::CrossDecoder(std::vector<EncoderBlock> given, std::vector<Sublayer> given_crosses)
    : blocks(std::move(given)),
      crosses(std::move(given_crosses)),
      width(blocks.empty() ? 0 : blocks[0].mlp.second.rows) {
  require(!blocks.empty() && blocks.size() == crosses.size(), "each block needs two attentions");
  for (size_t index = 0; index < blocks.size(); ++index) {
    const EncoderBlock& block = blocks[index];
    block.check(width);
    require(crosses[index].fits(1, width) &&
                crosses[index].second.columns == block.attention.second.columns,
            "a block's two attentions differ in shape");
    require(block.head_width() % 16 == 0, "the width of a head is no multiple of 16");
  }
}

void CrossDecoder::step(const CrossInputs& inputs, float* hidden, int threads) const {
  const int64_t sequences = inputs.sequences;
  with_team(threads, [&] {
    for (size_t layer = 0; layer < blocks.size(); ++layer) {
      const EncoderBlock& block = blocks[layer];
      const int64_t inner = block.attention.second.columns, head_width = block.head_width();
      const Temporary projected(sequences * 3 * inner), attended(sequences * inner);

      block.attention.project(hidden, sequences, projected.data, threads);
      parallel_for(sequences * block.heads, threads, [&](int64_t index) {
        const int64_t sequence = index / block.heads, number = index % block.heads;
        CachedHead head = head_of(block, inputs.own[layer], index, inputs.own[layer].length);
        if (inputs.bias) head.bias = inputs.bias + number * head.count;
        const float* query = projected.data + sequence * 3 * inner + number * head_width;
        const auto store_row = current_isa().decoder->store_row;
        store_row(head.type, head.keys, head.count - 1, query + inner, head_width);
        store_row(head.type, head.values, head.count - 1, query + 2 * inner, head_width);
        attend(head, query, attended.data + index * head_width);
      });
      block.attention.join(attended.data, sequences, hidden, threads);

      crosses[layer].project(hidden, sequences, projected.data, threads);
      parallel_for(sequences * block.heads, threads, [&](int64_t index) {
        const int64_t count = inputs.encoded_lengths[index / block.heads], at = index * head_width;
        attend(head_of(block, inputs.encoded[layer], index, count), projected.data + at,
               attended.data + at);
      });
      crosses[layer].join(attended.data, sequences, hidden, threads);

      block.add_mlp(hidden, sequences, threads);
    }
  });
}

}  // namespace compress
