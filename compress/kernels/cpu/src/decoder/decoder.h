// A whole step of a transformer decoder, on weights of any format, with FP32 activations.
#pragma once

#include <vector>

#include "../linear.h"
#include "attention.h"

namespace compress {

class IntegerLinear;

// An RMS norm. With no weight, there is none.
struct Norm {
  std::vector<float> weight;
  float eps = 0;
};

// Weights that read one input, with their outputs side by side.
class Projection {
 public:
  Projection(std::vector<const Linear*> parts, std::vector<float> bias);
  void apply(const float* x, int64_t tokens, float* y, int threads) const;

  int64_t rows = 0, columns;

 private:
  std::vector<const Linear*> parts_;
  std::vector<const IntegerLinear*> fused_;  // The parts, if they can share one rounding of x.
  std::vector<float> bias_;
};

struct Block {
  Projection qkv, out, gate_up, down;
  Norm before_attention, query_norm, key_norm, after_attention, before_mlp, after_mlp;
  Activation activation;
  int rotation;  // Which of the step's tables it takes.
  int64_t window;
  float scale, softcap;
};

struct Step : Tokens {
  const float* rotations;  // [tables, sequences, tokens, (cos, sin), half]
  int half;
  const LayerCache* caches;  // [blocks]
};

// It changes nothing of its own as it runs, so threads may share it.
class Decoder {
 public:
  Decoder(const Linear& embedding, float gain, std::vector<Block> blocks, Norm norm,
          Projection head, int head_width);

  // logits[sequences, kept, vocabulary] for each sequence's last `kept` tokens.
  void step(const Step&, const int64_t* ids, int64_t kept, float* logits) const;
  // Changes hidden[sequences, tokens, width], and leaves only the last `kept` of each sequence.
  void run_block(const Step&, int64_t index, float* hidden, int64_t kept) const;
  // Pruning can leave each block its own number.
  int key_heads(const Block& b) const { return (b.qkv.rows - b.out.columns) / 2 / head_width; }
  void read_out(const float* hidden, int64_t tokens, float* logits, int threads) const;

  const Linear& embedding;
  const float gain;
  const std::vector<Block> blocks;
  const Norm norm;
  const Projection head;
  const int head_width;
  const int64_t width;

 private:
  void rotate(const Step&, const Block&, float* qkv) const;
};

}  // namespace compress
