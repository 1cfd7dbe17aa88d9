"""An encoder's blocks in one call into C++, on a ragged batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from compress.arch import Unsupported
from compress.arch.encoders import NONLINEARITIES, EncoderSpec, Sublayer
from compress.formats import Dense
from compress.kernels import Kernel, prepare
from compress.kernels.cpu.extension import NativeKernel, native
from compress.models.modules.packed import PackedLinear

# What a position of a padded batch is. A query is masked, but its own state is still wanted.
PADDING, QUERY, TOKEN = 0, 1, 2


class NativeEncoder:
    """The blocks of `model`, which is a base model or the encoder of one with two stacks.

    It points into the weights that `_kernels` holds, and has copies of the vectors. A sequence's
    states are the same to the last bit whatever else is in its batch, except with 2:4 sparsity.
    """

    def __init__(self, model: PreTrainedModel, spec: EncoderSpec) -> None:
        if native is None:
            raise Unsupported("the CPU kernels were not built")
        self._kernels: list[Kernel] = []
        blocks = model.get_submodule(spec.blocks)
        if not all(parameter.is_cpu for parameter in blocks.parameters()):
            raise Unsupported("the encoder's native step is for CPUs")
        if model.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise Unsupported(f"the native step has no {model.dtype}")
        nonlinearity = native.Nonlinearity[NONLINEARITIES[getattr(model.config, spec.nonlinearity)]]
        settings = getattr(model.config, spec.heads), nonlinearity, spec.norms_first
        try:
            self._encoder = native.Encoder(
                [
                    native.EncoderBlock(
                        self._sublayer(block, spec.attention),
                        self._sublayer(block, spec.mlp),
                        *settings,
                    )
                    for block in blocks.children()
                ]
            )
        except (AttributeError, ValueError) as error:
            raise Unsupported(f"its blocks are not as described ({error})") from error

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
        self._encoder.run(
            _array(hidden),
            None if roles is None else roles.contiguous().numpy(),
            None if bias is None else _array(bias),
            list(kept),
            out.numpy(),
            torch.get_num_threads(),
        )
        return out.to(hidden.dtype)

    def _sublayer(self, block: nn.Module, layer: Sublayer) -> Any:
        norm = block.get_submodule(layer.norm)
        if type(norm) is not nn.LayerNorm or norm.weight is None or norm.bias is None:
            raise Unsupported(f"{layer.norm} is a {type(norm).__name__}, not a plain layer norm")
        return native.Sublayer(
            self._projection(block, *layer.first),
            self._projection(block, layer.second),
            _array(norm.weight),
            _array(norm.bias),
            norm.eps,
            _array(block.get_parameter(layer.gains)) if layer.gains else None,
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


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().contiguous().numpy()
