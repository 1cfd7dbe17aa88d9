"""The blocks of an encoder, or of its decoder, in one call into C++."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import EncoderDecoderCache, PreTrainedModel

from compress.arch import Unsupported
from compress.arch.encoders import NONLINEARITIES, EncoderSpec, Sublayer
from compress.formats import Dense
from compress.formats.cache import narrow
from compress.kernels import Kernel, prepare
from compress.kernels.cpu.attention import cache_type
from compress.kernels.cpu.extension import NativeKernel, native
from compress.models.modules.packed import PackedLinear

# What a position of a padded batch is. A query is masked, but its own state is still wanted.
PADDING, QUERY, TOKEN = 0, 1, 2
RMS_NORMS = ("T5LayerNorm", "MT5LayerNorm")


class NativeBlocks:
    """The blocks of `model`, which is a base model or one of two stacks.

    It points into the weights that `_kernels` holds, and has copies of the vectors. A sequence's
    states are the same to the last bit whatever else is in its batch, except with 2:4 sparsity.
    """

    def __init__(self, model: PreTrainedModel, spec: EncoderSpec) -> None:
        if native is None:
            raise Unsupported("the CPU kernels were not built")
        self.spec, self._config = spec, model.config
        self._kernels: list[Kernel] = []
        self.modules = list(model.get_submodule(spec.blocks).children())
        if not all(each.is_cpu for block in self.modules for each in block.parameters()):
            raise Unsupported("the native step of an encoder or its decoder is for CPUs")
        if model.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise Unsupported(f"the native step has no {model.dtype}")
        try:
            self._stack = self._build([self._block(block) for block in self.modules])
        except (AttributeError, ValueError) as error:
            raise Unsupported(f"its blocks are not as described ({error})") from error

    def position_bias(self, queries: int, keys: int) -> torch.Tensor | None:
        """That of the last queries, as [1, heads, queries, keys], if the first block makes it."""
        if self.spec.bias_maker is None:
            return None
        maker: Any = self.modules[0].get_submodule(self.spec.bias_maker)
        bias: torch.Tensor = maker.compute_bias(queries, keys, past_seen_tokens=keys - queries)
        return bias

    def _build(self, blocks: list[Any]) -> Any:
        raise NotImplementedError

    def _block(self, block: nn.Module) -> Any:
        spec, heads = self.spec, getattr(self._config, self.spec.heads)
        output: Any = block.get_submodule(spec.attention.second)
        return native.EncoderBlock(
            self._sublayer(block, spec.attention),
            self._sublayer(block, spec.mlp),
            heads,
            (output.in_features / heads) ** -0.5 if spec.scales_scores else 1.0,
            native.Nonlinearity[NONLINEARITIES[getattr(self._config, spec.nonlinearity)]],
        )

    def _sublayer(self, block: nn.Module, layer: Sublayer) -> Any:
        norm: Any = block.get_submodule(layer.norm)
        is_rms = type(norm).__name__ in RMS_NORMS
        if not (is_rms or (type(norm) is nn.LayerNorm and norm.bias is not None)):
            raise Unsupported(f"{layer.norm} is a {type(norm).__name__}, not a plain layer norm")
        return native.Sublayer(
            self._projection(block, *layer.first),
            self._projection(block, layer.second),
            _array(norm.weight),
            None if is_rms else _array(norm.bias),
            norm.variance_epsilon if is_rms else norm.eps,
            _array(block.get_parameter(layer.gains)) if layer.gains else None,
            self.spec.norms_first,
        )

    def _projection(self, block: nn.Module, *names: str) -> Any:
        matrices, biases = [], []
        for name in names:
            module: Any = block.get_submodule(name)
            if type(module) not in (nn.Linear, PackedLinear):
                raise Unsupported(f"{name} is a {type(module).__name__}, not a plain projection")
            if isinstance(module, PackedLinear):
                kernel = module.kernel
            else:
                kernel = prepare(Dense.holding(module.weight.detach()), module.weight.device)
            if not isinstance(kernel, NativeKernel):
                raise Unsupported(f"{kernel.format.label} has no C++ kernel")
            self._kernels.append(kernel)
            matrices.append(kernel.linear)
            biases.append(torch.zeros(module.out_features) if module.bias is None else module.bias)
        return native.Projection(matrices, _array(torch.cat(biases)))


class NativeEncoder(NativeBlocks):
    def _build(self, blocks: list[Any]) -> Any:
        return native.Encoder(blocks)

    def run(
        self,
        hidden: torch.Tensor,
        roles: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        kept: Sequence[float] = (),
    ) -> torch.Tensor:
        """Returns the last block's output. Padding is not computed, and gets zeros.

        Args:
            hidden: The first block's input, as [sequences, length, width].
            roles: Each position's, as uint8 [sequences, length]. By default all are tokens.
            bias: What is added to the attention scores, as [heads, length, length].
            kept: For each block, the fraction of the tokens that is left after its attention.
        """
        out = torch.empty(hidden.shape, dtype=torch.float32, device="cpu")
        self._stack.run(
            _array(hidden),
            None if roles is None else roles.contiguous().numpy(),
            None if bias is None else _array(bias),
            list(kept),
            out.numpy(),
            torch.get_num_threads(),
        )
        return _like(out, hidden)


class NativeCrossDecoder(NativeBlocks):
    def _build(self, blocks: list[Any]) -> Any:
        assert self.spec.cross
        crosses = [self._sublayer(block, self.spec.cross) for block in self.modules]
        return native.CrossDecoder(blocks, crosses)

    def step(
        self, hidden: torch.Tensor, cache: EncoderDecoderCache, lengths: list[int]
    ) -> torch.Tensor:
        """Returns the last block's output for one new token, which joins the cache.

        Args:
            hidden: The first block's input, as [sequences, 1, width].
            cache: It has the encoder's keys and values, and at least one token's.
            lengths: How many of the encoder's positions each sequence attends to.
        """
        own, encoded = (each.layers[: len(self.modules)] for each in halves_of(cache))
        room = torch.empty_like(own[0].keys[:, :, :1])
        for layer in own:
            layer.update(room, room)
        bias = self.position_bias(1, own[0].keys.shape[2])
        state = _array(hidden[:, 0]).copy()
        self._stack.step(
            state,
            *([(_bytes(x.keys), _bytes(x.values)) for x in layers] for layers in (own, encoded)),
            cache_type(room.dtype),
            lengths,
            None if bias is None else _array(bias[0, :, 0]),
            torch.get_num_threads(),
        )
        return _like(torch.from_numpy(state)[:, None], hidden)


def halves_of(cache: EncoderDecoderCache) -> tuple[Any, Any]:
    return cache.self_attention_cache, cache.cross_attention_cache


def _like(out: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """T5's states can pass the range of FP16."""
    return narrow(out) if hidden.dtype == torch.float16 else out.to(hidden.dtype)


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy()


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()
