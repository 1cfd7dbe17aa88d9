"""A short comparison of a native backend with the modules that it stands in for.

The tokens are placed far into the context, and their keys are compared as well as the outputs. A
wrong RoPE barely changes attention over a few tokens, but there it changes the keys entirely.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import linear
from transformers import DynamicCache

from compress.arch import Unsupported
from compress.arch.rope import steady_length
from compress.kernels import Kernel
from compress.models.modules.experts import SplitExperts
from compress.models.modules.packed import PackedModule
from compress.models.trace.block_call import patched
from compress.runtime.batch import Entry, Sequence
from compress.runtime.cpu import CpuBackend, as_array, native_entries
from compress.runtime.dynamic_cache import write_cache
from compress.runtime.native import NativeBackend
from compress.runtime.state import DenseKV

TOKENS = 5
FURTHEST_POSITION = 1000
CPU_TOLERANCE = 0.02
GPU_TOLERANCE = 0.25  # End to end and in 16 bits, only a gross fault shows above the noise.


class _Reference(NamedTuple):
    hidden: list[torch.Tensor]  # [tokens, width] before each block, and after the last.
    cache: DynamicCache
    logits: torch.Tensor


def verify_cpu(backend: CpuBackend) -> None:
    """Compares each block alone and in FP32, since quantized activations are noisy end to end."""
    sequence = _probe(backend, torch.float32)
    with _in_fp32(backend):
        expected = _run_modules(backend, sequence)
    decoder, threads = backend.decoder, torch.get_num_threads()
    ids, hidden = torch.tensor(sequence.tokens, device="cpu"), torch.empty_like(expected.hidden[0])
    decoder.embed(ids.numpy(), hidden.numpy())
    _compare("the embedding", hidden, expected.hidden[0], CPU_TOLERANCE)

    sequence.reserve(TOKENS)
    batch = [Entry(sequence, sequence.tokens, TOKENS // 2)]  # Both ways to attend are tried.
    entries = native_entries(batch)
    per_token = [as_array(x) for x in (backend.rotary(batch), backend.layer_inputs(ids, hidden))]
    for index, state in enumerate(sequence.layers):
        before, after = expected.hidden[index : index + 2]
        hidden = before.clone()
        decoder.run_block(entries, hidden.numpy(), *per_token, index, threads)
        _compare_keys(index, state, expected, CPU_TOLERANCE)
        _compare(f"block {index}", hidden - before, after - before, CPU_TOLERANCE)

    logits = torch.empty_like(expected.logits)
    decoder.read_out(expected.hidden[-1].numpy(), logits.numpy(), threads)
    _compare("the head", backend.finish(logits), expected.logits, CPU_TOLERANCE)


def verify_cuda(backend: NativeBackend) -> None:
    """Takes single steps, so that a graph is captured and replayed."""
    sequence = _probe(backend, backend.dtype)
    expected = _run_modules(backend, sequence)
    logits = torch.cat([backend.step([Entry(sequence, [token])]) for token in sequence.tokens])
    for index, state in enumerate(sequence.layers):
        _compare_keys(index, state, expected, GPU_TOLERANCE)
    _compare("the logits", logits, expected.logits, GPU_TOLERANCE)


def _probe(backend: NativeBackend, dtype: torch.dtype) -> Sequence:
    vocabulary = backend.kernels[backend.spec.embedding].format.rows
    tokens = [vocabulary * index // (TOKENS + 1) for index in range(1, TOKENS + 1)]
    (sequence,) = backend.new_sequences([tokens], dtype)
    config = backend.model.config.get_text_config()
    end = min(FURTHEST_POSITION, steady_length(config) - 1, config.max_position_embeddings)
    sequence.position_shift = max(0, int(end) - TOKENS)
    for state in sequence.layers:
        if isinstance(state, DenseKV):
            state.slides = False
    return sequence


def _run_modules(backend: NativeBackend, sequence: Sequence) -> _Reference:
    model, cache, hidden = backend.model, DynamicCache(), []
    write_cache(cache, [sequence], None)
    blocks = [model.get_submodule(block.module) for block in backend.spec.blocks]
    ids = torch.tensor([sequence.tokens], device=backend.device)
    positions = sequence.position + torch.arange(TOKENS, device=backend.device)[None]
    with ExitStack() as hooks:
        hooks.enter_context(
            blocks[0].register_forward_pre_hook(lambda _, x: hidden.append(x[0][0]))
        )
        for block in blocks:
            hooks.enter_context(
                block.register_forward_hook(lambda _, __, y: hidden.append(y[0].clone()))
            )
        output = model(input_ids=ids, position_ids=positions, use_cache=True, cache=cache)
    return _Reference(hidden, cache, output.logits[0])


@contextmanager
def _in_fp32(backend: CpuBackend) -> Iterator[None]:
    """Keeps the modules from taking or giving 16 bits, and copies none of the large weights."""
    model, spec = backend.model, backend.spec
    forwards: dict[nn.Module, Any] = {}
    mixtures = [model.get_submodule(mixture.module) for mixture in spec.mixtures]
    for name, module in model.named_modules():
        if type(module) is nn.Linear and name in backend.kernels:
            forwards[module] = partial(_multiply, backend.kernels[name], module.bias)
        elif type(module) is nn.Linear:
            forwards[module] = partial(_multiply_widened, module)
        elif isinstance(module, nn.Embedding) and name in backend.kernels:
            forwards[module] = partial(_look_up, module.forward)
    forwards |= {m: partial(_mix, m) for m in mixtures if not isinstance(m, SplitExperts)}
    small = [
        (parameter, parameter.data)
        for module in model.get_decoder().modules()
        if module not in forwards and not isinstance(module, PackedModule | SplitExperts)
        for parameter in module._parameters.values()
        if parameter is not None
    ]
    try:
        for parameter, data in small:
            parameter.data = data.float()
        with patched(forwards):
            yield
    finally:
        for parameter, data in small:
            parameter.data = data


def _look_up(forward: Any, ids: torch.Tensor) -> torch.Tensor:
    rows: torch.Tensor = forward(ids)
    return rows.float()


def _multiply_widened(module: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    bias: Any = module.bias
    return linear(x, module.weight.float(), None if bias is None else bias.float())


def _multiply(kernel: Kernel, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    y = kernel.multiply(x.flatten(0, -2)).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias


def _mix(
    experts: Any, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    def project(name: str, index: int, inputs: torch.Tensor) -> torch.Tensor:
        matrix, bias = getattr(experts, name)[index].float(), getattr(experts, f"{name}_bias", None)
        y = inputs @ matrix if experts.is_transposed else linear(inputs, matrix)
        return y if bias is None else y + bias[index]

    up = "gate_up_proj" if experts.has_gate else "up_proj"
    activate = experts._apply_gate if experts.has_gate else experts.act_fn
    y = torch.zeros_like(x)
    for index in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == index)
        outputs = project("down_proj", index, activate(project(up, index, x[tokens])))
        y[tokens] += outputs * weights[tokens, ranks, None]
    return y


def _compare_keys(index: int, state: Any, expected: _Reference, tolerance: float) -> None:
    if isinstance(state, DenseKV):
        layer, sides = expected.cache.layers[index], state.sides(state.buffer[:, :, :TOKENS])
        for pair in zip(sides, (layer.keys[0], layer.values[0]), strict=True):
            found, wanted = (x.transpose(0, 1).flatten(1) for x in pair)
            _compare(f"the keys of block {index}", found, wanted, tolerance)


def _compare(place: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    # The median token counts. In another, a value may lie on the edge between two codes or experts.
    sizes = expected.float().norm(dim=-1) + 1e-20
    error = float(((found.float() - expected.float()).norm(dim=-1) / sizes).median())
    if not error <= tolerance:
        raise Unsupported(f"the native step differs from the modules in {place}, by {error:.0%}")
