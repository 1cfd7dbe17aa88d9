"""Builds a native decoder from a description and the model's weights."""

from collections.abc import Callable
from dataclasses import astuple
from functools import singledispatchmethod
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from compress.arch import DecoderSpec, Unsupported
from compress.arch.spec import (
    Attention,
    BlockSpec,
    Clamp,
    Convolution,
    DenseMlp,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    LayerInput,
    Mamba2,
    Norm,
    Recurrence,
    Rope,
    Router,
    ShortConv,
    SideBySide,
)
from compress.formats import Dense
from compress.kernels import Kernel, prepare
from compress.kernels.attention import NO_WINDOW
from compress.models.modules.experts import SplitExperts
from compress.models.modules.packed import PackedLinear, PackedModule, PackedProjection


class Builder:
    """Turns each part of a description into its namesake in `parts`.

    Attributes:
        kernels: The weights that the built parts point into, by name.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        parts: Any,
        places: dict[Rope, tuple[int, int]],
        matrix_for: Callable[[Kernel], Any],
        vector_for: Callable[[torch.Tensor], Any],
    ) -> None:
        """`places` says where each table of angles is among a token's rotations."""
        self._model, self._parts, self._places = model, parts, places
        self._matrix_for, self._vector_for = matrix_for, vector_for
        self.kernels: dict[str, Kernel] = {}

    def kernel(self, name: str) -> Kernel:
        module = self._model.get_submodule(name)
        if not isinstance(module, PackedModule):
            return self._dense(name, module.weight)
        self.kernels[name] = module.kernel
        return self.kernels[name]

    @singledispatchmethod
    def build(self, part: Any) -> Any:
        """A part that is absent stays so."""
        assert part is None
        return None

    @build.register
    def _decoder(self, spec: DecoderSpec) -> Any:
        embedding = self._matrix_for(self.kernel(spec.embedding))
        blocks = [self.build(block) for block in spec.blocks]
        norm, head = self.build(spec.norm), self._projection(spec.head)
        return self._parts.Decoder(embedding, spec.embedding_gain, blocks, norm, head)

    @build.register
    def _block(self, block: BlockSpec) -> Any:
        roles = ("mixer", "mlp", "before_mixer", "after_mixer", "before_mlp", "after_mlp")
        return self._parts.Block(
            **self._built(block, *roles, "layer_input"),
            residual_gain=block.residual_gain,
            output_scale=float(self._tensor(block.output_scale)) if block.output_scale else 1.0,
        )

    @build.register
    def _layer_input(self, part: LayerInput) -> Any:
        gate, down = self._projection(part.gate), self._projection(part.down)
        return self._parts.LayerInput(gate, down, self.build(part.norm), part.activation)

    @build.register
    def _norm(self, norm: Norm, width: int = 0, gain: float = 1.0) -> Any:
        """Only one without a weight needs to be told its width."""
        weight = torch.ones(width, device=self._model.device)
        if norm.parameter:
            weight = self._tensor(f"{norm.module}.{norm.parameter}").float() + norm.offset
        return self._parts.Norm(self._vector_for(weight * gain), norm.eps)

    # Mixers

    @build.register
    def _attention(self, part: Attention) -> Any:
        return self._parts.SelfAttention(
            qkv=self._projection(*part.qkv),
            out=self._projection(part.out),
            heads=part.heads,
            kv_heads=part.kv_heads,
            head_dim=part.head_dim,
            rope=self._rope(part.rope),
            window=part.window or NO_WINDOW,
            scale=part.scale,
            softcap=part.softcap or 0.0,
            **self._built(part, "query_norm", "key_norm"),
            value_norm=part.value_norm and self._norm(part.value_norm, part.head_dim),
            sinks=self._vector(part.sinks),
            has_output_gate=part.has_output_gate,
            keys_are_values=part.keys_are_values,
            shares=part.shares,
            sees_whole_images=part.sees_whole_images,
        )

    @build.register
    def _latent_attention(self, part: LatentAttention) -> Any:
        """No packed format can be split by heads and transposed, so `latent_up` is decoded."""
        (module,) = self._plain_projections(part.latent_up)
        weight = module.dequantize() if isinstance(module, PackedModule) else module.weight
        by_head = weight.view(part.heads, -1, part.latent_dim)
        sides = {
            "to_latent": by_head[:, : -part.value_dim].mT.contiguous(),
            "from_latent": by_head[:, -part.value_dim :].contiguous(),
        }
        matrices = {
            side: [
                self._matrix_for(self._dense(f"{part.latent_up}.{side}.{head}", matrix))
                for head, matrix in enumerate(stack)
            ]
            for side, stack in sides.items()
        }
        return self._parts.LatentAttention(
            inputs=self._projection(part.query, part.latent),
            query_up=self._projection(part.query_up) if part.query_up else None,
            **self._built(part, "query_norm", "latent_norm"),
            **matrices,
            out=self._projection(part.out),
            rope=self._rope(part.rope),
            interleaved_rope=part.interleaved_rope,
            scale=part.scale,
        )

    @build.register
    def _short_conv(self, part: ShortConv) -> Any:
        inputs, out = self._projection(part.inputs), self._projection(part.out)
        return self._parts.ShortConv(inputs, self.build(part.convolution), out)

    @build.register
    def _gated_delta_net(self, part: GatedDeltaNet) -> Any:
        inner = self._built(part, "convolution", "recurrence", "norm").values()
        inputs, out = self._projection(*part.inputs), self._projection(part.out)
        return self._parts.GatedDeltaNet(inputs, *inner, out, part.by_key_head)

    @build.register
    def _mamba2(self, part: Mamba2) -> Any:
        inner = self._built(part, "convolution", "recurrence", "norm").values()
        inputs, out = self._projection(part.inputs), self._projection(part.out)
        skips = self._vector(f"{part.recurrence.module}.D")
        return self._parts.Mamba2(inputs, *inner, out, skips, part.step_limits)

    @build.register
    def _convolution(self, part: Convolution) -> Any:
        module = self._model.get_submodule(part.module)
        if type(module) is not nn.Conv1d:
            raise Unsupported(f"{part.module} is a {type(module).__name__}, not a convolution")
        bias = None if module.bias is None else self._vector_for(module.bias)
        weight = self._vector_for(module.weight[:, 0].T.flatten())
        return self._parts.Convolution(weight, bias, part.taps)

    @build.register
    def _recurrence(self, part: Recurrence) -> Any:
        rates = self._vector_for(-self._tensor(f"{part.module}.A_log").float().exp())
        bias = self._vector(f"{part.module}.dt_bias")
        return self._parts.Recurrence(part.key_heads, part.key_dim, part.value_dim, rates, bias)

    # MLPs

    @build.register
    def _mlp(self, mlp: DenseMlp) -> Any:
        inputs, down = self._projection(*mlp.inputs), self._projection(mlp.down)
        return self._parts.DenseMlp(inputs, down, mlp.activation)

    @build.register
    def _experts(self, part: Experts) -> Any:
        sides = [self._expert_projections(part, side) for side in ("up", "down")]
        is_clamped = isinstance(part.activation, Clamp)
        activation = astuple(part.activation) if is_clamped else part.activation  # type: ignore[arg-type]
        return self._parts.Experts(
            **self._built(part, "router", "shared"),
            experts=[self._parts.DenseMlp(*pair, activation) for pair in zip(*sides, strict=True)],
            shared_gate=self._projection(part.shared_gate) if part.shared_gate else None,
            latent=tuple(map(self._projection, part.latent)) if part.latent else None,
        )

    def _expert_projections(self, part: Experts, side: str) -> list[Any]:
        module = self._model.get_submodule(part.module)
        fused = (
            "gate_up_proj" if side == "up" and hasattr(module, "gate_up_proj") else f"{side}_proj"
        )
        names = [f"{part.module}.{side}.{index}" for index in range(part.count)]
        if isinstance(module, SplitExperts):
            self._plain_projections(*names)
            kernels = list(map(self.kernel, names))
        else:
            stack = module.get_parameter(fused)
            if module.is_transposed:  # The same values in the kernels' order, with no second copy.
                stack.data = stack.data.mT.contiguous().mT
            kernels = list(map(self._dense, names, stack.mT if module.is_transposed else stack))
        stacked = getattr(module, f"{fused}_bias", None)
        biases = [None] * part.count if stacked is None else self._vector_for(stacked)
        pairs = zip(map(self._matrix_for, kernels), biases, strict=True)
        return [self._parts.Projection([matrix], bias) for matrix, bias in pairs]

    @build.register
    def _router(self, router: Router) -> Any:
        bias = getattr(self._model.get_submodule(router.module), "bias", None)
        matrix = self._matrix_for(self.kernel(router.module))
        return self._parts.Router(
            logits=self._parts.Projection(
                [matrix], None if bias is None else self._vector_for(bias)
            ),
            sigmoid=router.scoring == "sigmoid",
            top_k=router.top_k,
            normalise=router.normalise,
            scale=router.scale,
            bias=self._vector(router.bias),
            groups=router.groups,
            top_groups=router.top_groups,
            expert_scales=self._vector(router.expert_scales),
        )

    @build.register
    def _side_by_side(self, part: SideBySide) -> Any:
        roles = ("dense", "experts", "before_dense", "after_dense", "before_experts")
        gain = self._model.config.get_text_config().hidden_size ** -0.5
        return self._parts.SideBySide(
            **self._built(part, *roles, "after_experts"),
            before_router=self._norm(part.before_router, gain=gain),
        )

    # Weights

    def _built(self, whole: Any, *roles: str) -> dict[str, Any]:
        return {role: self.build(getattr(whole, role)) for role in roles}

    def _rope(self, rope: Rope | None) -> Any:
        return self._parts.Rope(*(self._places[rope] if rope else (0, 0)))

    def _projection(self, *names: str) -> Any:
        modules = self._plain_projections(*names)
        matrices = [self._matrix_for(self.kernel(name)) for name in names]
        if all(module.bias is None for module in modules):
            return self._parts.Projection(matrices, None)
        biases = [m.weight.new_zeros(m.out_features) if m.bias is None else m.bias for m in modules]
        return self._parts.Projection(matrices, self._vector_for(torch.cat(biases)))

    def _plain_projections(self, *names: str) -> list[Any]:
        modules = [self._model.get_submodule(name) for name in names]
        for name, module in zip(names, modules, strict=True):
            if type(module) not in (nn.Linear, PackedLinear, PackedProjection):
                raise Unsupported(f"{name} is a {type(module).__name__}, not a plain projection")
        return modules

    def _dense(self, name: str, weight: torch.Tensor) -> Kernel:
        self.kernels[name] = prepare(Dense.holding(weight.detach()), weight.device)
        return self.kernels[name]

    def _vector(self, name: str | None) -> Any:
        return self._vector_for(self._tensor(name)) if name else None

    def _tensor(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._model.get_parameter_or_buffer(name)
        return tensor.detach()
