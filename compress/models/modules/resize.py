"""Projections whose shapes the family's config can't express."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from compress.errors import CompressError
from compress.models.trace.structure import is_projection, matrix_of

# In a config: [rows, columns], by the name of each projection that is smaller than the rest says.
SHAPES = "pruned_shapes"


def resize_projections(model: PreTrainedModel) -> None:
    """Gives the pruned projections their shapes, in a model whose weights are not loaded yet."""
    shapes, modules = getattr(model.config, SHAPES, None) or {}, dict(model.named_modules())
    for name, shape in shapes.items():
        module = modules.get(name) or modules.get(name.removeprefix(f"{model.base_model_prefix}."))
        if not (module and is_projection(module) and _is_within(shape, matrix_of(module).shape)):
            raise CompressError(f"the config's shape for {name} does not fit the model: restore it")
        rows, columns = shape
        set_shape(module, rows, columns)
        stored = (columns, rows) if isinstance(module, Conv1D) else (rows, columns)
        for leaf, size in {"weight": stored, "bias": (rows,)}.items():
            if (old := getattr(module, leaf)) is not None:
                setattr(module, leaf, nn.Parameter(old.new_empty(size), old.requires_grad))


def set_shape(module: Any, rows: int, columns: int) -> None:
    """Tells a projection the shape that its weight is about to have."""
    if isinstance(module, Conv1D):
        module.nf, module.nx = rows, columns
    else:
        module.out_features, module.in_features = rows, columns


def widened(name: str, tensor: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Pads a pruned tensor to `shape` with units of zeros, which leave the function unchanged."""
    chunks = 2 if "gate_up" in name else 1
    parts = tensor.unflatten(0, (chunks, -1))
    whole = tensor.new_zeros(shape).unflatten(0, (chunks, -1))
    whole[tuple(map(slice, parts.shape))] = parts
    return whole.flatten(0, 1)


def _is_within(shape: object, most: torch.Size) -> bool:
    if not (isinstance(shape, list | tuple) and len(shape) == 2):
        return False
    return all(type(n) is int and 0 < n <= limit for n, limit in zip(shape, most, strict=True))
