"""Running dense models: faster than torch does, and a block at a time where they don't fit."""

from collections.abc import Iterable
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from compress.checkpoint.source import open_weights
from compress.display import log
from compress.eval.live import MEMORY_FRACTION
from compress.eval.subjects import PLAIN, StoredSubject, Subject
from compress.formats import Tensors
from compress.kernels.precision import has_bf16_matmuls
from compress.models.source.config import read_generation_config
from compress.models.source.decoded import DECODED_AT_LOAD
from compress.models.source.kinds import class_of
from compress.models.source.skeleton import build_skeleton, stored_names
from compress.models.trace.structure import find_structure
from compress.util.memory import free_memory


def load_to_fit(
    subject: Subject, dtype: torch.dtype | None, device: torch.device
) -> PreTrainedModel:
    """Loads the model whole, or block by block if it is dense and would not fit in memory."""
    if can_stream(subject):
        config = subject.config()
        needed = dtype or config.dtype or torch.float32
        skeleton = build_skeleton(config, subject.trust_remote_code, class_of(config))
        if skeleton.num_parameters() * needed.itemsize > MEMORY_FRACTION * free_memory(device):
            log.info("%s does not fit in memory, so it runs a block at a time.", subject.name)
            return load_streamed(subject, needed, device)
    return subject.load(dtype, device)


def can_stream(subject: Subject) -> TypeGuard[StoredSubject]:
    if not isinstance(subject, StoredSubject) or subject.layercast:
        return False
    return subject.kind in (PLAIN, *DECODED_AT_LOAD)


def load_streamed(
    subject: StoredSubject, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    """Makes a model whose blocks each read their weights when called, and free them afterwards."""
    source = open_weights(subject.location, subject.trust_remote_code)
    model = source.skeleton()

    def fill(prefix: str, names: Iterable[str], module: nn.Module, *_: object) -> None:
        tensors = {
            name.removeprefix(prefix): t.to(device, dtype if t.is_floating_point() else None)
            for name, t in source.weights.read(prefix + name for name in names).items()
        }
        assign(tensors, module)

    def assign(tensors: Tensors, module: nn.Module, *_: object) -> None:
        module.load_state_dict(tensors, strict=False, assign=True)

    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    blocks = {f"{name}.": model.get_submodule(name) for name in find_structure(model).blocks}
    for prefix, block in blocks.items():
        empty = block.state_dict()
        block.register_forward_pre_hook(partial(fill, prefix, list(empty)))
        block.register_forward_hook(partial(assign, empty))
    fill("", [name for name in stored_names(model) if not name.startswith(tuple(blocks))], model)
    model.tie_weights()
    if generation := read_generation_config(source.folders):
        model.generation_config = generation
    return model


def is_streamed(model: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())


class FastMatmuls(TorchFunctionMode):
    """Sends a CPU's dense matmuls to oneDNN, which is as exact as torch's default.

    On AMD's CPUs it is twice as fast in FP32. Without BF16 instructions, a BF16 matmul is far
    faster in FP32, where it is summed in any case.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and not kwargs and _is_faster(args[0], args[1]):
            return _matmul(*args)
        if (
            func is torch.addmm
            and not kwargs
            and args[0].ndim == 1
            and _is_faster(args[1], args[2])
        ):
            return _matmul(args[1], args[2].T, args[0])
        if func is torch._grouped_mm and _is_by_expert(*args, **kwargs) and _is_faster(*args[:2]):
            return _matmul_by_expert(args[0], args[1], kwargs["offs"])
        return func(*args, **(kwargs or {}))


def _is_by_expert(x: torch.Tensor, weights: torch.Tensor, **options: Any) -> bool:
    given = {name for name, value in options.items() if value is not None}
    return (x.ndim, weights.ndim) == (2, 3) and given == {"offs"}


def _matmul_by_expert(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    y, stops = x.new_zeros(len(x), weights.shape[2]), ends.tolist()
    for weight, start, stop in zip(weights, [0, *stops], stops, strict=False):
        if start < stop:
            y[start:stop] = _matmul(x[start:stop], weight.T)
    return y


def _is_faster(x: torch.Tensor, weight: torch.Tensor) -> bool:
    if not (x.is_cpu and x.numel() and torch.backends.mkldnn.is_available()):
        return False
    slow_bf16 = x.dtype == torch.bfloat16 and not has_bf16_matmuls(x.device)
    return x.ndim > 1 and x.dtype == weight.dtype and (x.dtype == torch.float32 or slow_bf16)


def _matmul(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    wide = x.float(), weight.float(), None if bias is None else bias.float()
    return torch.ops.mkldnn._linear_pointwise(*wide, "none", [], "").to(x.dtype)
