"""The CPU backend: a step is one call into C++, without the GIL."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from compress.arch import DecoderSpec, Unsupported
from compress.kernels import Kernel
from compress.kernels.cpu.extension import NativeKernel, native
from compress.runtime.batch import Batch, chunks
from compress.runtime.native import NativeBackend

# Tokens in one native call. It bounds the working memory, and the wait for Ctrl-C.
CHUNK_TOKENS = 192


class CpuBackend(NativeBackend):
    """A sequence's logits are the same to the last bit, whatever else is in its batch.

    Tokens whose logits are wanted attend one at a time, and the others in tiles, which round
    differently. So checking a draft gives exactly what decoding it would. The one exception
    is 2:4 sparsity, whose kernel for a lone token adds up in another order.
    """

    prompt_tokens = CHUNK_TOKENS

    def __init__(self, model: PreTrainedModel, spec: DecoderSpec) -> None:
        if native is None:
            raise Unsupported("the CPU kernels were not built")
        super().__init__(model, spec, native)
        self.width = self.kernels[spec.embedding].format.columns

    def matrix_for(self, kernel: Kernel) -> Any:
        if not isinstance(kernel, NativeKernel):
            raise Unsupported(f"{kernel.format.label} has no C++ kernel")
        return kernel.linear

    def vector_for(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.detach().float().contiguous().numpy()

    def step(self, batch: Batch) -> torch.Tensor:
        for sequence, tokens, *_ in batch:
            sequence.expect(len(tokens))
            sequence.rope_length = max(sequence.rope_length, sequence.position + len(tokens))
        logits = np.empty((sum(entry.logits for entry in batch), self.vocabulary), np.float32)
        first = 0
        for chunk in chunks(batch, CHUNK_TOKENS):
            stop = first + sum(entry.logits for entry in chunk)
            self._step_chunk(chunk, logits[first:stop])
            first = stop
        return self.finish(torch.from_numpy(logits))

    def _step_chunk(self, chunk: Batch, logits: np.ndarray) -> None:
        ids = np.array([token for entry in chunk for token in entry.tokens], np.int64)
        hidden = np.empty((len(ids), self.width), np.float32)
        layer_embeddings = additions = layer_inputs = None
        if chunk[0].embedded is None:  # Entries of one batch are all embedded, or none is.
            self.decoder.embed(ids, hidden)
        else:
            given, _, layer_embeddings, additions, _ = _joined([e.embedded for e in chunk])
            hidden[:] = given.numpy()
        if self.spec.per_layer_embedding:
            given = torch.from_numpy(hidden)
            layer_inputs = self.layer_inputs(torch.from_numpy(ids), given, layer_embeddings)
        for entry in chunk:
            entry.sequence.reserve(len(entry.tokens), entry.guesses)
        per_token = map(as_array, (self.rotary(chunk), layer_inputs, additions))
        threads = torch.get_num_threads()
        keeps_hidden = any(entry.sequence.on_hidden for entry in chunk)
        self.decoder.step(native_entries(chunk), hidden, *per_token, logits, keeps_hidden, threads)
        self.advance(chunk, torch.from_numpy(hidden) if keeps_hidden else None)


def native_entries(batch: Batch) -> list[tuple[list[Any], int, int, int, bool]]:
    """Each entry's states, its tokens so far, its new tokens, its logits and if it is an image."""
    return [
        (
            [layer.native for layer in entry.sequence.layers],
            entry.sequence.layers[0].length,
            len(entry.tokens),
            entry.logits,
            entry.is_image,
        )
        for entry in batch
    ]


def as_array(tensor: torch.Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.numpy()


def _joined(parts: list[Any]) -> list[Any]:
    return [None if x[0] is None else torch.cat(x).detach() for x in zip(*parts, strict=True)]
