"""Cutting a loaded model with nested widths down to a size."""

import math
from collections.abc import Collection, Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

from compress.checkpoint.manifest import Manifest, group_formats
from compress.checkpoint.methods import keep_manifest
from compress.display import size
from compress.errors import CompressError
from compress.formats import Dense, Format, Integer, TensorSpec, Transformed, Weight
from compress.formats.bits import pack_bits, unpack_bits
from compress.models.modules.matrices import from_matrix
from compress.models.modules.nesting import NESTING, NestedMlp, Nesting
from compress.models.modules.packed import PackedModule
from compress.models.modules.resize import SHAPES, set_shape
from compress.models.trace.structure import matrix_of


def narrow_to_size(
    model: PreTrainedModel, nesting: Nesting, stored: Collection[TensorSpec], max_size: int
) -> None:
    """Drops the last units of its MLPs, until the checkpoint's tensors would fit in `max_size`."""
    whole = sum(spec.nbytes for spec in stored)
    floats = (spec for spec in stored if spec.dtype.is_floating_point and spec.dtype.itemsize > 1)
    dense_bytes = max(floats, key=lambda spec: spec.nbytes).dtype.itemsize  # Not as it was loaded.

    def nbytes(mlp: NestedMlp, width: int) -> int:
        return sum(
            _with_shape(module.format, *shape).nbytes
            if isinstance(module, PackedModule)
            else math.prod(shape) * dense_bytes
            for _, module, shape in _shapes(model, mlp, width)
        )

    widths, total = [mlp.widths[0] for mlp in nesting.mlps], whole
    for level in range(1, nesting.sizes):
        for index, mlp in enumerate(nesting.mlps):
            if total > max_size:
                total += nbytes(mlp, mlp.widths[level]) - nbytes(mlp, widths[index])
                widths[index] = mlp.widths[level]
    if total > max_size:
        raise CompressError(
            f"the narrowest model takes {size(total)} ({total:,} bytes): raise max_size"
        )
    shapes = dict(getattr(model.config, SHAPES, None) or {})
    for mlp, width in zip(nesting.mlps, widths, strict=True):
        for name, module, shape in list(_shapes(model, mlp, width)):
            _cut(module, mlp.widths[0], width, is_consumer=name == mlp.consumer)
            shapes[name] = list(shape)
    _describe_as_pruned(model, shapes)


def _shapes(
    model: nn.Module, mlp: NestedMlp, width: int
) -> Iterator[tuple[str, nn.Module, tuple[int, int]]]:
    """Each of the MLP's projections, with its rows and columns at this width."""
    for name in (*mlp.producers, mlp.consumer):
        module = model.get_submodule(name)
        whole = _format(module)
        if name == mlp.consumer:
            yield name, module, (whole.rows, width)
        else:
            yield name, module, (whole.rows // mlp.widths[0] * width, whole.columns)


def _format(module: nn.Module) -> Format:
    if isinstance(module, PackedModule):
        return module.format
    return Dense.holding(matrix_of(module)).format


def _with_shape(format: Format, rows: int, columns: int) -> Format:
    changes: dict[str, object] = {"rows": rows, "columns": columns}
    if isinstance(format, Transformed):
        changes["inner"] = _with_shape(format.inner, rows, columns)
    return format.model_copy(update=changes)


def _cut(module: nn.Module, count: int, width: int, is_consumer: bool) -> None:
    is_packed = isinstance(module, PackedModule)
    weight = module.stored() if is_packed else Dense.holding(matrix_of(module).detach())  # type: ignore[operator]
    device = module.get_parameter("weight").device
    if is_consumer:
        weight = _first_columns(weight, width)
    else:  # A fused projection has all its gates first.
        rows = torch.arange(weight.format.rows, device=device).view(-1, count)[:, :width].flatten()
        weight = weight.take(rows)
        if isinstance(bias := module.bias, torch.Tensor):
            module.bias = nn.Parameter(bias[rows], bias.requires_grad)
    set_shape(module, weight.format.rows, weight.format.columns)
    if isinstance(module, PackedModule):
        module.hold(weight, device)
    else:
        module.weight = nn.Parameter(from_matrix(module, weight.tensors["values"]).contiguous())


def _first_columns(weight: Weight, count: int) -> Weight:
    format, tensors = weight.format, weight.tensors
    cut = _with_shape(format, format.rows, count)
    if isinstance(format, Transformed) and format.block == 1 and not format.permuted:
        inner = _first_columns(format.split(tensors)[0], count)
        return Weight(
            cut, inner.tensors | {"input_scales": tensors["input_scales"][:count].clone()}
        )
    if isinstance(format, Dense):
        return Dense.holding(tensors["values"][:, :count].clone())
    if not isinstance(format, Integer):
        raise CompressError(f"{format.label} can't be cut to a width: load it without max_size")
    groups = math.ceil(count / format.group_size)
    kept = {"scales": tensors["scales"][:, :groups].clone()}
    for name, fields in (("codes", count), ("zeros", groups)):
        if name in tensors:
            kept[name] = pack_bits(unpack_bits(tensors[name], format.bits, fields), format.bits)
    return Weight(cut, kept)


def _describe_as_pruned(model: PreTrainedModel, shapes: dict[str, list[int]]) -> None:
    """Makes the config true again, so that the model can be saved."""
    delattr(model.config, NESTING)
    setattr(model.config, SHAPES, shapes)
    if (stored := getattr(model.config, "quantization_config", None)) is not None:
        manifest = Manifest.parse(vars(stored))
        formats = {name: _format(model.get_submodule(name)) for name in manifest.formats}
        keep_manifest(model, manifest.model_copy(update={"weights": group_formats(formats)}))
