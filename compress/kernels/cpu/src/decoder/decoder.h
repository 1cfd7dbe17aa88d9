// A whole step of a decoder over a ragged batch, on weights of any format, with FP32 activations.
// The structs mirror those of arch/spec.py, with weights in place of modules' names.
#pragma once

#include "mixer.h"
#include "mlp.h"

namespace compress {

struct LayerInput {
  Projection gate, down;
  Norm norm;
  Activation activation;
};

// It may lack its mixer or its MLP.
struct Block {
  std::shared_ptr<const Mixer> mixer;
  std::shared_ptr<const Mlp> mlp;
  Norm before_mixer, after_mixer, before_mlp, after_mlp;
  float residual_gain;
  std::optional<LayerInput> layer_input = {};
  float output_scale = 1;
};

// It changes nothing of its own as it runs, so threads may share it.
class Decoder {
 public:
  Decoder(const Linear& embedding, float embedding_gain, std::vector<Block> blocks, Norm norm,
          Projection head);

  // Throws unless the step's states and inputs are for this decoder.
  void check(const Step&) const;
  void embed(const int64_t* ids, int64_t tokens, float* hidden, int threads) const;
  // Fills logits[outputs, vocabulary], for the outputs of all segments in turn. It changes
  // hidden[tokens, width]: with `keeps_hidden`, into what the head would be given for each token.
  void step(const Step&, float* hidden, float* logits, bool keeps_hidden = false) const;

  void run_block(const Step&, int64_t index, float* hidden) const;
  void read_out(const float* hidden, int64_t tokens, float* logits, int threads) const;

  const Linear& embedding;
  const float embedding_gain;
  const std::vector<Block> blocks;
  const Norm norm;
  const Projection head;
  const int64_t width;

 private:
  void step_keeping_hidden(const Step&, float* hidden, float* logits) const;
  // A block's two halves: up to the mixer's last projection, and from there on.
  void mix(const Step&, int64_t index, const float* hidden, float* mixed, bool only_outputs) const;
  void finish_block(const Step&, int64_t index, const float* mixed, float* hidden) const;
  void add_layer_input(const Step&, int64_t index, float* hidden) const;

  int64_t last_remembering_ = 0;  // Later blocks run only for the tokens that give logits.
};

}  // namespace compress
