"""Text that a model writes itself, for when there is no other."""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.arch.memory import kv_bytes
from compress.display import progress
from compress.runtime.batch import Backend, Sequence
from compress.runtime.cpu import CpuBackend
from compress.runtime.hf import engine_of
from compress.runtime.scheduler import Request, Scheduler
from compress.text.samples import opening_tokens
from compress.util.memory import free_memory

# On a CPU, a larger batch would be no faster, and would raise the peak memory of the whole run.
CPU_CACHE_BYTES, LARGEST_CPU_BATCH = 600e6, 48
GPU_MEMORY_FRACTION, LARGEST_GPU_BATCH = 0.7, 256
LOGIT_COPIES = 6  # In FP32, while a token is drawn.


def batch_size(model: PreTrainedModel, length: int, itemsize: int, device: torch.device) -> int:
    """How many samples of this length are written at once."""
    cache = kv_bytes(model, length, itemsize)
    if device.type != "cuda":
        return max(1, min(LARGEST_CPU_BATCH, int(CPU_CACHE_BYTES // cache)))
    logits = 4 * LOGIT_COPIES * model.config.get_text_config().vocab_size
    fitting = int(GPU_MEMORY_FRACTION * free_memory(device) // (cache + logits))
    return max(1, min(LARGEST_GPU_BATCH, fitting))


@torch.no_grad()
def write_samples(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    count: int,
    length: int,
    seed: int,
    part: slice = slice(None),
) -> torch.Tensor:
    """Draws [count, length] tokens from the model's own distribution, or a `part` of those samples.

    Each sample opens with a word from the vocabulary, which spreads them over topics.
    """
    generator = torch.Generator().manual_seed(seed)
    opening = opening_tokens(tokenizer)
    words = _words(tokenizer)
    first = words[torch.randint(len(words), (count, 1), generator=generator)]
    prompts = torch.cat([torch.tensor(opening, dtype=torch.long).expand(count, -1), first], dim=1)
    # Drawn beforehand, so that the text doesn't depend on the size of a batch.
    draws = torch.rand(count, length - prompts.shape[1], generator=generator)
    prompts, draws = prompts[part], draws[part]
    if not len(prompts):
        return prompts

    backend, samples = engine_of(model).backend(), []
    itemsize = 2 if isinstance(backend, CpuBackend) else model.dtype.itemsize
    batches = -(-len(prompts) // batch_size(model, length, itemsize, model.device))
    with progress("Writing text", draws.numel()) as advance:
        for ids, uniform in zip(prompts.chunk(batches), draws.chunk(batches), strict=True):
            sequences = _sequences(backend, ids.tolist(), length)
            sampler = _InverseSampler(uniform.T.to(model.device), advance)
            Scheduler(backend).run(Request(sequences, sampler))
            samples += [sequence.tokens for sequence in sequences]
            del sequences  # Or two batches' caches would exist at once.
    return torch.tensor(samples)


def _sequences(backend: Backend, prompts: list[list[int]], length: int) -> list[Sequence]:
    if isinstance(backend, CpuBackend):
        sequences = backend.new_sequences(prompts, torch.bfloat16)
    else:
        sequences = backend.new_sequences(prompts)
    for sequence in sequences:
        sequence.expect(length)  # All at once, since growing would hold two copies.
    return sequences


class _InverseSampler:
    """Takes the token at which the cumulative probability passes a given uniform draw."""

    def __init__(self, draws: torch.Tensor, advance: Callable[[int], None]) -> None:
        self._draws, self._advance = list(reversed(draws.unbind())), advance
        self.finished = not self._draws

    def __call__(self, logits: torch.Tensor) -> list[int]:
        cumulative = logits.softmax(-1).cumsum(-1)
        tokens = torch.searchsorted(cumulative, self._draws.pop()[:, None] * cumulative[:, -1:])
        self.finished = not self._draws
        self._advance(len(tokens))
        return tokens[:, 0].tolist()


def _words(tokenizer: PreTrainedTokenizerBase) -> torch.Tensor:
    """Tokens that can open a sentence. Low ids are the common ones."""
    special = set(tokenizer.all_special_ids)
    ids = [i for i in range(min(len(tokenizer), 20_000)) if i not in special]
    pieces = tokenizer.batch_decode([[i] for i in ids])
    words = [i for i, piece in zip(ids, pieces, strict=True) if piece.istitle() and piece.isalpha()]
    return torch.tensor(words if len(words) >= 100 else ids)
