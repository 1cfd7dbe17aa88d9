// The decoder, for Python. Every shape and index is checked here, before a loop sees it.
// Python must keep the weights alive for as long as the decoder.
#include <span>

#include "../threads.h"
#include "bind_cache.h"
#include "decoder.h"

namespace compress {
namespace {

using Vector = Array<const float, 1>;

std::vector<float> copy_of(const Vector& values) {
  return {values.data(), values.data() + values.size()};
}

// The arrays of a Step. Python must keep the layers' caches alive.
struct Context {
  Array<const float, 5> rotations;
  Place place;
  std::vector<const OwningLayerCache*> layers;
  mutable std::vector<LayerCache> caches = {};

  Step checked(const Decoder& decoder, int64_t sequences, int64_t tokens) const {
    const Tokens step = place.checked(sequences, tokens);
    const int64_t half = rotations.shape(4), tables = rotations.shape(0);
    require(has_shape(rotations, tables, sequences, tokens, 2) && 2 * half <= decoder.head_width,
            "the rotations have the wrong shape");
    require(layers.size() == decoder.blocks.size(), "the cache has the wrong shape");
    caches.clear();
    for (const Block& block : decoder.blocks) {
      const OwningLayerCache* layer = layers[caches.size()];
      require(block.rotation < tables, "a rotation is missing");
      require(layer && layer->key_heads == decoder.key_heads(block) &&
                  layer->width == decoder.head_width,
              "the cache has the wrong shape");
      layer->check(step, block.out.columns / decoder.head_width);
      caches.push_back(*layer);
    }
    return {step, rotations.data(), int(half), caches.data()};
  }
};

void step(const Decoder& decoder, const Context& context, Array<const int64_t, 2> ids,
          Array<float, 3> logits) {
  const Step step = context.checked(decoder, ids.shape(0), ids.shape(1));
  const int64_t kept = logits.shape(1);
  require(kept <= step.tokens && has_shape(logits, step.sequences, kept, decoder.head.rows),
          "the logits have the wrong shape");
  for (const int64_t id : std::span(ids.data(), ids.size()))
    if (id < 0 || id >= decoder.embedding.rows) throw nb::index_error("token id out of range");
  nb::gil_scoped_release unlocked;
  with_team(step.threads, [&] { decoder.step(step, ids.data(), kept, logits.data()); });
}

void run_block(const Decoder& decoder, const Context& context, size_t index,
               Array<float, 3> hidden) {
  const Step step = context.checked(decoder, hidden.shape(0), hidden.shape(1));
  require(index < decoder.blocks.size(), "there is no such block");
  require(int64_t(hidden.shape(2)) == decoder.width, "the hidden states have the wrong width");
  nb::gil_scoped_release unlocked;
  decoder.run_block(step, index, hidden.data(), step.tokens);
}

void read_out(const Decoder& decoder, Array<const float, 3> hidden, Array<float, 3> logits,
              int threads) {
  const int64_t sequences = hidden.shape(0), tokens = hidden.shape(1);
  require(has_shape(hidden, sequences, tokens, decoder.width) &&
              has_shape(logits, sequences, tokens, decoder.head.rows) && threads > 0,
          "the hidden states or the logits have the wrong shape");
  nb::gil_scoped_release unlocked;
  decoder.read_out(hidden.data(), sequences * tokens, logits.data(), threads);
}

}  // namespace

void bind_decoder(nb::module_& module) {
  using namespace nb::literals;
  module.def("cpu_quota", cpu_quota, "root"_a = "/sys/fs/cgroup");

  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh);
  bind_cache(module);

  nb::class_<Norm>(module, "Norm").def("__init__", [](Norm* self, Vector weight, float eps) {
    new (self) Norm{copy_of(weight), eps};
  });
  nb::class_<Projection>(module, "Projection")
      .def("__init__", [](Projection* self, std::vector<const Linear*> parts, Vector bias) {
        new (self) Projection(parts, copy_of(bias));
      });
  nb::class_<Block>(module, "Block")
      .def(nb::init<Projection, Projection, Projection, Projection, Norm, Norm, Norm, Norm, Norm,
                    Norm, Activation, int, int64_t, float, float>(),
           "qkv"_a, "out"_a, "gate_up"_a, "down"_a, "before_attention"_a, "query_norm"_a,
           "key_norm"_a, "after_attention"_a, "before_mlp"_a, "after_mlp"_a, "activation"_a,
           "rotation"_a, "window"_a, "scale"_a, "softcap"_a);
  nb::class_<Context>(module, "Context")
      .def(nb::init<Array<const float, 5>, Place, std::vector<const OwningLayerCache*>>());
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<const Linear&, float, std::vector<Block>, Norm, Projection, int>())
      .def_prop_ro("key_heads",
                   [](const Decoder& decoder) {
                     std::vector<int> counts;
                     for (const Block& b : decoder.blocks) counts.push_back(decoder.key_heads(b));
                     return counts;
                   })
      .def("step", step, "context"_a, "ids"_a, "logits"_a.noconvert())
      .def("run_block", run_block, "context"_a, "index"_a, "hidden"_a.noconvert())
      .def("read_out", read_out, "hidden"_a, "logits"_a.noconvert(), "threads"_a);
}

}  // namespace compress
