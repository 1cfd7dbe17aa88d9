// The decoder, for Python. Every shape and index is checked here, before a loop sees it.
// Python must keep the weights alive for as long as the decoder, and the caches during a call.
#include "bindings.h"

#include <nanobind/stl/tuple.h>

#include "decoder.h"

namespace compress {
namespace {

using Ids = Array<const int64_t, 1>;
using Matrix = Array<float, 2>;
// One sequence's part of a step: its layers' states, its past, its new tokens, its outputs, and
// whether those tokens are an image.
using Entry = std::tuple<std::vector<nb::handle>, int64_t, int64_t, int64_t, bool>;

LayerState state_of(nb::handle given) {
  if (given.is_none()) return {};
  if (nb::isinstance<OwningLayerCache>(given)) return {nb::cast<const OwningLayerCache*>(given)};
  return {nullptr, nb::cast<const OwningRecurrentCache*>(given)};
}

// A step, and the lists that it points into.
class CheckedStep {
 public:
  CheckedStep(const Decoder& decoder, const std::vector<Entry>& entries, const Matrix& hidden,
              const MaybeArray<float, 2>& rotations, const MaybeArray<float, 2>& layer_inputs,
              const MaybeArray<float, 2>& additions, int threads) {
    require(!entries.empty() && threads > 0, "there are no tokens, or no threads");
    states_.reserve(entries.size() * decoder.blocks.size());
    int64_t tokens = 0;
    for (const auto& [layers, past, count, wanted, is_image] : entries) {
      require(layers.size() == decoder.blocks.size(), "the cache has the wrong shape");
      require(count > 0, "there are no tokens");
      require(wanted >= 0 && wanted <= count, "more logits are wanted than there are tokens");
      segments_.push_back({tokens, count, past, is_image ? count : count - wanted, wanted,
                           states_.data() + states_.size(), is_image});
      for (nb::handle layer : layers) states_.push_back(state_of(layer));
      tokens += count;
      outputs += wanted;
    }
    const auto per_token = [&](const MaybeArray<float, 2>& given) {
      require(!given || has_shape(*given, tokens), "an input has the wrong shape");
      return given ? PerToken{given->data(), int64_t(given->shape(1))} : PerToken{};
    };
    require(has_shape(hidden, tokens, decoder.width), "the hidden states have the wrong shape");
    step = {
        {segments_, threads}, per_token(rotations), per_token(layer_inputs), per_token(additions)};
    decoder.check(step);
  }

  Step step;
  int64_t outputs = 0;

 private:
  std::vector<LayerState> states_;
  std::vector<Segment> segments_;
};

void embed(const Decoder& decoder, Ids ids, Matrix hidden) {
  require(has_shape(hidden, ids.size(), decoder.width), "the hidden states have the wrong shape");
  for (const int64_t id : std::span(ids.data(), ids.size()))
    if (id < 0 || id >= decoder.embedding.rows) throw nb::index_error("token id out of range");
  decoder.embed(ids.data(), ids.size(), hidden.data(), 1);
}

void step(const Decoder& decoder, const std::vector<Entry>& entries, Matrix hidden,
          MaybeArray<float, 2> rotations, MaybeArray<float, 2> layer_inputs,
          MaybeArray<float, 2> additions, Matrix logits, bool keeps_hidden, int threads) {
  const CheckedStep checked(decoder, entries, hidden, rotations, layer_inputs, additions, threads);
  require(has_shape(logits, checked.outputs, decoder.head.rows), "the logits have the wrong shape");
  nb::gil_scoped_release unlocked;
  with_team(threads,
            [&] { decoder.step(checked.step, hidden.data(), logits.data(), keeps_hidden); });
}

void run_block(const Decoder& decoder, const std::vector<Entry>& entries, Matrix hidden,
               MaybeArray<float, 2> rotations, MaybeArray<float, 2> layer_inputs, size_t index,
               int threads) {
  const CheckedStep checked(decoder, entries, hidden, rotations, layer_inputs, {}, threads);
  require(index < decoder.blocks.size(), "there is no such block");
  nb::gil_scoped_release unlocked;
  decoder.run_block(checked.step, index, hidden.data());
}

void read_out(const Decoder& decoder, Array<const float, 2> hidden, Matrix logits, int threads) {
  const int64_t tokens = hidden.shape(0);
  require(has_shape(hidden, tokens, decoder.width) &&
              has_shape(logits, tokens, decoder.head.rows) && threads > 0,
          "the hidden states or the logits have the wrong shape");
  nb::gil_scoped_release unlocked;
  decoder.read_out(hidden.data(), tokens, logits.data(), threads);
}

}  // namespace

void bind_decoder(nb::module_& module) {
  using namespace nb::literals;
  module.def("cpu_quota", cpu_quota, "root"_a = "/sys/fs/cgroup");
  bind_cache(module);
  bind_parts(module);
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<const Linear&, float, std::vector<Block>, Norm, Projection>())
      .def("embed", embed, "ids"_a, "hidden"_a.noconvert())
      .def("step", step, "entries"_a, "hidden"_a.noconvert(), "rotations"_a.none(),
           "layer_inputs"_a.none(), "additions"_a.none(), "logits"_a.noconvert(),
           "keeps_hidden"_a, "threads"_a)
      .def("run_block", run_block, "entries"_a, "hidden"_a.noconvert(), "rotations"_a.none(),
           "layer_inputs"_a.none(), "index"_a, "threads"_a)
      .def("read_out", read_out, "hidden"_a, "logits"_a.noconvert(), "threads"_a);
}

}  // namespace compress
