"""What the CPU and CUDA backends share."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from compress.arch import DecoderSpec, Unsupported
from compress.arch.spec import Recurrent
from compress.kernels import Kernel
from compress.runtime.batch import Backend, Batch, Sequence
from compress.runtime.builder import Builder
from compress.runtime.rotary import RotaryTable
from compress.runtime.state import dense_states


class NativeBackend(Backend):
    """Runs a whole step in our own kernels, and no module.

    `decoder` points into the weights that `kernels` holds, so they live and die together.
    """

    longest_step = math.inf  # An entry with more tokens goes through the modules.

    def __init__(self, model: PreTrainedModel, spec: DecoderSpec, parts: Any) -> None:
        """`parts` has a class for each kind of part: it is the C++ module, or its Triton twin."""
        super().__init__(model)
        self.spec = spec
        self.dtype: torch.dtype = model.dtype
        self.device: torch.device = model.device
        if self.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise Unsupported(f"there is no KV cache of {self.dtype}")
        self.rotary = RotaryTable(model, spec)
        builder = Builder(model, parts, self.rotary.places, self.matrix_for, self.vector_for)
        try:
            self.decoder = builder.build(spec)
        except ValueError as error:
            raise Unsupported(str(error)) from error
        if per_layer := spec.per_layer_embedding:
            builder.kernel(per_layer.embedding)
            builder.kernel(per_layer.projection)
        self.kernels = builder.kernels
        self.vocabulary = self.kernels[spec.head].format.rows
        self.slides = any(attention.window for attention in spec.attentions)
        self.needs_marks = self.slides or any(isinstance(m, Recurrent) for m in spec.mixers)

    @abstractmethod
    def matrix_for(self, kernel: Kernel) -> Any:
        """A weight as the decoder takes it. Raises `Unsupported` if its format has no kernel."""

    @abstractmethod
    def vector_for(self, tensor: torch.Tensor) -> Any:
        """A copy in FP32, as the decoder takes it."""

    def new_sequences(
        self, prompts: list[list[int]], dtype: torch.dtype | None = None
    ) -> list[Sequence]:
        """Their keys and values have the model's dtype, unless another is given."""
        return [
            Sequence(list(prompt), dense_states(self.spec, dtype or self.dtype, self.device))
            for prompt in prompts
        ]

    def advance(self, batch: Batch, hidden: torch.Tensor | None) -> None:
        """Counts a step's tokens. `hidden` has the head's inputs, if any sequence wants those."""
        first = 0
        for sequence, tokens, *_ in batch:
            if sequence.on_hidden and hidden is not None:
                sequence.on_hidden(sequence.length, hidden[first : first + len(tokens)])
            sequence.advance(len(tokens))
            first += len(tokens)

    def finish(self, logits: torch.Tensor) -> torch.Tensor:
        """Scales and caps the head's outputs in place."""
        if self.spec.logit_scale != 1:
            logits.mul_(self.spec.logit_scale)
        if cap := self.spec.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    def layer_inputs(
        self, ids: torch.Tensor, hidden: torch.Tensor, embeddings: torch.Tensor | None = None
    ) -> torch.Tensor | None:
        """FP32 [tokens, blocks * width], if the model has per-layer embeddings."""
        if (part := self.spec.per_layer_embedding) is None:
            return None
        if embeddings is None:
            embeddings = self.kernels[part.embedding].lookup(ids) * part.embedding_gain
        weight = self.model.get_submodule(part.norm.module).weight.detach().float()
        projected = self.kernels[part.projection].multiply(hidden).float() * part.projection_gain
        by_block = projected.unflatten(1, (-1, len(weight)))
        normalised = rms_norm(by_block, weight.shape, weight, part.norm.eps)
        return (normalised.flatten(1) + embeddings.flatten(1)) * part.gain
