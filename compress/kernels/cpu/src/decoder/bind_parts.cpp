// A decoder's parts, for Python. Each takes the arguments of its namesake in kernels/triton.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "attention_mixers.h"
#include "bindings.h"
#include "decoder.h"
#include "recurrent.h"

namespace compress {
namespace {

using namespace nb::literals;
using Vector = MaybeArray<float, 1>;
using MaybeNorm = std::optional<Norm>;
using Pair = std::pair<float, float>;

Norm or_absent(const MaybeNorm& norm) { return norm.value_or(Norm{}); }

Activation activation_named(const std::string& name) {
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  if (name == "relu2") return Activation::relu2;
  require(name == "silu", "there is no such activation");
  return Activation::silu;
}

void bind_layers(nb::module_& module) {
  nb::class_<Norm>(module, "Norm").def("__init__", [](Norm* self, Vector weight, float eps) {
    new (self) Norm{copy_of(weight), eps};
  });
  nb::class_<Projection>(module, "Projection")
      .def(
          "__init__",
          [](Projection* self, std::vector<const Linear*> parts, Vector bias) {
            new (self) Projection(parts, copy_of(bias));
          },
          "parts"_a, "bias"_a.none());
  nb::class_<Rope>(module, "Rope").def(nb::init<int64_t, int>());
  nb::class_<Mixer>(module, "Mixer");
  nb::class_<Mlp>(module, "Mlp");
}

void bind_attention(nb::module_& module) {
  nb::class_<SelfAttention, Mixer>(module, "SelfAttention")
      .def(
          "__init__",
          [](SelfAttention* self, Projection qkv, Projection out, int64_t heads, int64_t kv_heads,
             int64_t head_dim, Rope rope, int64_t window, float scale, float softcap,
             MaybeNorm query_norm, MaybeNorm key_norm, MaybeNorm value_norm, Vector sinks,
             bool has_output_gate, bool keys_are_values, std::optional<int64_t> shares,
             bool sees_whole_images) {
            new (self) SelfAttention(qkv, out, rope,
                                     {heads, kv_heads, head_dim, window, scale, softcap,
                                      copy_of(sinks), sees_whole_images},
                                     {or_absent(query_norm), or_absent(key_norm),
                                      or_absent(value_norm), has_output_gate, keys_are_values,
                                      shares});
          },
          "qkv"_a, "out"_a, "heads"_a, "kv_heads"_a, "head_dim"_a, "rope"_a, "window"_a, "scale"_a,
          "softcap"_a, "query_norm"_a.none(), "key_norm"_a.none(), "value_norm"_a.none(),
          "sinks"_a.none(), "has_output_gate"_a, "keys_are_values"_a, "shares"_a.none(),
          "sees_whole_images"_a);
  nb::class_<LatentAttention, Mixer>(module, "LatentAttention")
      .def(
          "__init__",
          [](LatentAttention* self, Projection inputs, MaybeNorm query_norm,
             std::optional<Projection> query_up, Norm latent_norm,
             std::vector<const Linear*> to_latent, std::vector<const Linear*> from_latent,
             Projection out, Rope rope, bool interleaved_rope, float scale) {
            new (self) LatentAttention(inputs, or_absent(query_norm), query_up, latent_norm,
                                       to_latent, from_latent, out, rope, interleaved_rope, scale);
          },
          "inputs"_a, "query_norm"_a.none(), "query_up"_a.none(), "latent_norm"_a, "to_latent"_a,
          "from_latent"_a, "out"_a, "rope"_a, "interleaved_rope"_a, "scale"_a);
}

void bind_recurrent(nb::module_& module) {
  nb::class_<Convolution>(module, "Convolution")
      .def(
          "__init__",
          [](Convolution* self, Vector weight, Vector bias, int taps) {
            new (self) Convolution(copy_of(weight), copy_of(bias), taps);
          },
          "weight"_a, "bias"_a.none(), "taps"_a);
  nb::class_<Recurrence>(module, "Recurrence")
      .def("__init__", [](Recurrence* self, int64_t key_heads, int64_t key_dim, int64_t value_dim,
                          Vector rates, Vector step_bias) {
        new (self) Recurrence(key_heads, key_dim, value_dim, copy_of(rates), copy_of(step_bias));
      });
  nb::class_<ShortConv, Mixer>(module, "ShortConv")
      .def(nb::init<Projection, Convolution, Projection>());
  nb::class_<GatedDeltaNet, Mixer>(module, "GatedDeltaNet")
      .def(nb::init<Projection, Convolution, Recurrence, Norm, Projection, bool>());
  nb::class_<Mamba2, Mixer>(module, "Mamba2")
      .def("__init__", [](Mamba2* self, Projection inputs, Convolution convolution,
                          Recurrence recurrence, Norm norm, Projection out, Vector skips,
                          Pair step_limits) {
        new (self) Mamba2(inputs, convolution, recurrence, copy_of(skips), norm, out,
                          step_limits.first, step_limits.second);
      });
}

void bind_mlps(nb::module_& module) {
  nb::class_<DenseMlp, Mlp>(module, "DenseMlp")
      .def("__init__",
           [](DenseMlp* self, Projection inputs, Projection down, std::string activation) {
             new (self) DenseMlp(inputs, down, activation_named(activation));
           })
      .def("__init__", [](DenseMlp* self, Projection inputs, Projection down, Pair clamp) {
        new (self) DenseMlp(inputs, down, Clamp{clamp.first, clamp.second});
      });
  nb::class_<Router>(module, "Router")
      .def(
          "__init__",
          [](Router* self, Projection logits, bool sigmoid, int top_k, bool normalise, float scale,
             Vector bias, int groups, int top_groups, Vector expert_scales) {
            new (self) Router{logits,        sigmoid, top_k,      normalise,             scale,
                              copy_of(bias), groups,  top_groups, copy_of(expert_scales)};
          },
          "logits"_a, "sigmoid"_a, "top_k"_a, "normalise"_a, "scale"_a, "bias"_a.none(), "groups"_a,
          "top_groups"_a, "expert_scales"_a.none());
  nb::class_<Experts, Mlp>(module, "Experts")
      .def(nb::init<Router, std::vector<DenseMlp>, std::optional<DenseMlp>,
                    std::optional<Projection>, std::optional<Experts::Latent>>(),
           "router"_a, "experts"_a, "shared"_a.none(), "shared_gate"_a.none(), "latent"_a.none());
  nb::class_<SideBySide, Mlp>(module, "SideBySide")
      .def(
          "__init__",
          [](SideBySide* self, DenseMlp dense, Experts experts, Norm before_dense, Norm after_dense,
             Norm before_router, Norm before_experts, Norm after_experts) {
            new (self) SideBySide(
                dense, experts,
                {before_dense, after_dense, before_router, before_experts, after_experts});
          },
          "dense"_a, "experts"_a, "before_dense"_a, "after_dense"_a, "before_router"_a,
          "before_experts"_a, "after_experts"_a);
}

void bind_block(nb::module_& module) {
  nb::class_<LayerInput>(module, "LayerInput")
      .def("__init__", [](LayerInput* self, Projection gate, Projection down, Norm norm,
                          std::string activation) {
        new (self) LayerInput{gate, down, norm, activation_named(activation)};
      });
  nb::class_<Block>(module, "Block")
      .def(
          "__init__",
          [](Block* self, std::shared_ptr<Mixer> mixer, std::shared_ptr<Mlp> mlp,
             MaybeNorm before_mixer, MaybeNorm after_mixer, MaybeNorm before_mlp,
             MaybeNorm after_mlp, float residual_gain, std::optional<LayerInput> layer_input,
             float output_scale) {
            new (self) Block{mixer,
                             mlp,
                             or_absent(before_mixer),
                             or_absent(after_mixer),
                             or_absent(before_mlp),
                             or_absent(after_mlp),
                             residual_gain,
                             layer_input,
                             output_scale};
          },
          "mixer"_a.none(), "mlp"_a.none(), "before_mixer"_a.none(), "after_mixer"_a.none(),
          "before_mlp"_a.none(), "after_mlp"_a.none(), "residual_gain"_a, "layer_input"_a.none(),
          "output_scale"_a);
}

}  // namespace

void bind_parts(nb::module_& module) {
  bind_layers(module);
  bind_attention(module);
  bind_recurrent(module);
  bind_mlps(module);
  bind_block(module);
}

}  // namespace compress
