// Encoders and their decoders, for Python. Every shape is checked here, before a loop sees it.
// Python must keep the weights alive for as long as these.
#include <nanobind/stl/pair.h>

#include "../arrays.h"
#include "../isa.h"
#include "cross_decoder.h"
#include "encoder.h"

namespace compress {
namespace {

using Vector = MaybeArray<float, 1>;

std::vector<float> copy_of(const Vector& values) {
  if (!values) return {};
  return {values->data(), values->data() + values->size()};
}

void init_sublayer(Sublayer* self, Projection first, Projection second, Vector weight, Vector bias,
                   float eps, Vector gains, bool norms_first) {
  const LayerNorm norm{copy_of(weight), copy_of(bias), eps};
  new (self) Sublayer{first, second, norm, copy_of(gains), norms_first};
}

void run(const Encoder& encoder, Array<const float, 3> hidden, MaybeArray<uint8_t, 2> roles,
         MaybeArray<float, 3> bias, std::vector<float> kept, Array<float, 3> out, int threads) {
  const int64_t sequences = hidden.shape(0), length = hidden.shape(1);
  require(has_shape(hidden, sequences, length, encoder.width) && length < 1 << 30 &&
              has_shape(out, sequences, length, encoder.width),
          "the hidden states have the wrong shape");
  require(!roles || has_shape(*roles, sequences, length), "the roles have the wrong shape");
  for (const EncoderBlock& block : encoder.blocks)
    require(!bias || has_shape(*bias, block.heads, length, length), "the bias has the wrong shape");
  require(kept.empty() || kept.size() == encoder.blocks.size(), "each block needs a fraction");
  for (const float fraction : kept) require(fraction >= 0 && fraction <= 1, "bad fraction");
  require(threads > 0, "there must be a thread");
  // A copy, since another thread could change them between their counting and their use.
  std::vector<Role> copied;
  for (size_t at = 0; roles && at < roles->size(); ++at)
    copied.push_back(Role(smaller(roles->data()[at], int(Role::token))));
  const EncoderInputs inputs{
      hidden.data(), roles ? copied.data() : nullptr, data_or_null(bias), sequences, length, kept};
  nb::gil_scoped_release unlocked;
  encoder.run(inputs, out.data(), threads);
}

// Each block's keys and values, as bytes.
using Caches = std::vector<std::pair<Array<uint8_t, 4>, Array<uint8_t, 4>>>;

std::vector<StackCache> checked(const CrossDecoder& decoder, const Caches& given, CacheType type,
                            int64_t sequences) {
  require(given.size() == decoder.blocks.size() && type <= CacheType::float16, "bad cache");
  std::vector<StackCache> caches;
  for (const auto& [keys, values] : given) {
    const EncoderBlock& block = decoder.blocks[caches.size()];
    const int64_t length = given[0].first.shape(2);
    const int64_t bytes = block.head_width() * (type == CacheType::float32 ? 4 : 2);
    require(length > 0 && has_shape(keys, sequences, block.heads, length, bytes) &&
                has_shape(values, sequences, block.heads, length, bytes),
            "the cache has the wrong shape");
    caches.push_back({keys.data(), values.data(), type, length});
  }
  return caches;
}

void step(const CrossDecoder& decoder, Array<float, 2> hidden, Caches own, Caches encoded,
          CacheType type, std::vector<int64_t> lengths, MaybeArray<float, 2> bias, int threads) {
  const int64_t sequences = lengths.size();
  require(has_shape(hidden, sequences, decoder.width), "the hidden states have the wrong shape");
  const auto own_caches = checked(decoder, own, type, sequences);
  const auto encoded_caches = checked(decoder, encoded, type, sequences);
  for (const int64_t length : lengths)
    require(length > 0 && length <= encoded_caches[0].length, "bad length");
  for (const EncoderBlock& block : decoder.blocks)
    require(!bias || has_shape(*bias, block.heads, own_caches[0].length), "bad shape of bias");
  require(threads > 0, "there must be a thread");
  nb::gil_scoped_release unlocked;
  decoder.step({sequences, own_caches, encoded_caches, lengths, data_or_null(bias)},
               hidden.data(), threads);
}

void multiply_exactly(Array<const int16_t, 2> x, Array<const int8_t, 2> weights,
                      Array<int32_t, 2> sums, int threads) {
  constexpr int64_t kRows = 16;  // They stay in L1 for all tokens.
  const int64_t tokens = x.shape(0), rows = weights.shape(0), columns = weights.shape(1);
  require(has_shape(x, tokens, columns) && has_shape(sums, tokens, rows) && threads > 0,
          "the shapes do not fit");
  nb::gil_scoped_release unlocked;
  parallel_for(divide_up(rows, kRows), threads, [&](int64_t task) {
    const int64_t row = task * kRows;
    for (int64_t token = 0; token < tokens; ++token)
      current_isa().encoder->multiply_exactly(weights.data() + row * columns,
                                              smaller(kRows, rows - row), columns,
                                              x.data() + token * columns,
                                              sums.data() + token * rows + row);
  });
}

}  // namespace

void bind_encoder(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Nonlinearity>(module, "Nonlinearity")
      .value("gelu", Nonlinearity::gelu)
      .value("gelu_tanh", Nonlinearity::gelu_tanh)
      .value("relu", Nonlinearity::relu)
      .value("silu", Nonlinearity::silu);
  nb::class_<Sublayer>(module, "Sublayer")
      .def("__init__", init_sublayer, "first"_a, "second"_a, "weight"_a, "bias"_a.none(), "eps"_a,
           "gains"_a.none(), "norms_first"_a);
  nb::class_<EncoderBlock>(module, "EncoderBlock")
      .def(nb::init<Sublayer, Sublayer, int, float, Nonlinearity>());
  nb::class_<Encoder>(module, "Encoder")
      .def(nb::init<std::vector<EncoderBlock>>())
      .def("run", run, "hidden"_a, "roles"_a.none(), "bias"_a.none(), "kept"_a, "out"_a.noconvert(),
           "threads"_a);
  nb::class_<CrossDecoder>(module, "CrossDecoder")
      .def(nb::init<std::vector<EncoderBlock>, std::vector<Sublayer>>())
      .def("step", step, "hidden"_a.noconvert(), "own"_a.noconvert(), "encoded"_a.noconvert(),
           "type"_a, "lengths"_a, "bias"_a.none(), "threads"_a);
  module.def("multiply_exactly", multiply_exactly, "x"_a, "weights"_a, "sums"_a.noconvert(),
             "threads"_a);
}

}  // namespace compress
