// The encoder, for Python. Every shape is checked here, before a loop sees it.
// Python must keep the weights alive for as long as the encoder.
#include "../arrays.h"
#include "encoder.h"

namespace compress {
namespace {

using Vector = MaybeArray<float, 1>;

std::vector<float> copy_of(const Vector& values) {
  if (!values) return {};
  return {values->data(), values->data() + values->size()};
}

void init_sublayer(Sublayer* self, Projection first, Projection second, Vector weight, Vector bias,
                   float eps, Vector gains) {
  new (self) Sublayer{first, second, {copy_of(weight), copy_of(bias), eps}, copy_of(gains)};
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

}  // namespace

void bind_encoder(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<Nonlinearity>(module, "Nonlinearity")
      .value("gelu", Nonlinearity::gelu)
      .value("gelu_tanh", Nonlinearity::gelu_tanh)
      .value("relu", Nonlinearity::relu)
      .value("silu", Nonlinearity::silu);
  nb::class_<Sublayer>(module, "Sublayer")
      .def("__init__", init_sublayer, "first"_a, "second"_a, "weight"_a, "bias"_a, "eps"_a,
           "gains"_a.none());
  nb::class_<EncoderBlock>(module, "EncoderBlock")
      .def(nb::init<Sublayer, Sublayer, int, Nonlinearity, bool>());
  nb::class_<Encoder>(module, "Encoder")
      .def(nb::init<std::vector<EncoderBlock>>())
      .def("run", run, "hidden"_a, "roles"_a.none(), "bias"_a.none(), "kept"_a, "out"_a.noconvert(),
           "threads"_a);
}

}  // namespace compress
