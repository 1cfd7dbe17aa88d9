"""FP8, MXFP4, BitNet and compressed-tensors sources, read as the weights that they stand for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from compress.errors import CompressError
from compress.formats import Tensors, TensorSpec
from compress.formats.bits import unpack_bits
from compress.formats.small_floats import E2M1
from compress.models.source.shards import Shards

# To load one of these, transformers would need a GPU, or kernels from the Hub.
DECODED_AT_LOAD = ("fp8", "fbgemm_fp8", "mxfp4")
BITNET = "bitnet"
METHODS = (*DECODED_AT_LOAD, "compressed-tensors", BITNET)
# A quantized tensor is stored as several, each under its name followed by one of these.
CODES = ("", "_packed", "_blocks")
SCALES = ("_scale", "_scale_inv", "_scales")
SUFFIXES = (*CODES, *SCALES, "_shape", "_global_scale", "_zero_point", "_g_idx")
# These are for activations, which the original computed exactly.
DROPPED = (
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub"),
    *("activation_scale", "output_scale", ".q_scale", ".k_scale", ".v_scale"),
)
CODE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8, torch.int32)


def can_decode(stored: Mapping[str, Any]) -> bool:
    """Whether we can read the weights of a model that has this quantization config."""
    groups = (stored.get("config_groups") or {}).values()
    is_sparse = (stored.get("sparsity_config") or {}).get("format", "dense") != "dense"
    types = {(g.get("weights") or {}).get("type", "int") for g in groups if isinstance(g, Mapping)}
    is_plain = not is_sparse and not stored.get("transform_config") and types <= {"int", "float"}
    # These BitNets round their weights as they run, or have a norm inside each projection.
    is_unfinished = stored.get("quantization_mode") == "online" or stored.get("use_rms_norm")
    return stored.get("quant_method") in METHODS and is_plain and not is_unfinished


@dataclass(frozen=True)
class DecodedShards(Shards):
    """Shards in which each quantized matrix, or stack of experts, shows as one dense tensor.

    Attributes:
        files: The tensors as they are stored.
        suffixes: For each quantized tensor, what its stored parts add to its name.
        block: The rows and columns that share a scale, or zeros if the config doesn't say.
        bitnet_class: For a BitNet, the class of its projections.
    """

    files: Shards = field(kw_only=True)
    suffixes: dict[str, list[str]] = field(kw_only=True)
    block: tuple[int, int] = field(kw_only=True)
    bitnet_class: str | None = field(kw_only=True)

    @staticmethod
    def over(files: Shards, config: Mapping[str, Any], dtype: torch.dtype) -> "DecodedShards":
        """Decodes `files` to `dtype`, as their quantization `config` describes them."""
        groups = (config.get("config_groups") or {}).values()
        blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
        rows, columns = next(filter(None, [config.get("weight_block_size"), *blocks]), (0, 0))
        specs = {name: spec for name, spec in files.specs.items() if not name.endswith(DROPPED)}
        scaled = [n.removesuffix(end) for n in specs for end in SCALES if n.endswith(end)]
        is_bitnet = config.get("quant_method") == BITNET
        suffixes = {}
        for name in scaled:
            codes = next((specs[name + end] for end in CODES if name + end in specs), None)
            if codes is None or not (codes.dtype in CODE_DTYPES or name.endswith(".weight")):
                continue
            suffixes[name] = [end for end in SUFFIXES if specs.pop(name + end, None)]
            shape = (4 * codes.shape[0], *codes.shape[1:]) if is_bitnet else codes.shape
            specs[name] = TensorSpec(shape, dtype)
        return DecodedShards(
            specs,
            files.paths,
            files=files,
            suffixes=suffixes,
            block=(rows, columns),
            bitnet_class=config.get("linear_class", "bitlinear") if is_bitnet else None,
        )

    def read(self, names: Iterable[str], backend: str = "pread") -> Tensors:
        names = list(names)
        tensors = self.files.read([name for name in names if name not in self.suffixes], backend)
        for name in filter(self.suffixes.__contains__, names):
            stored = self.files.read(name + suffix for suffix in self.suffixes[name])
            parts = {key.removeprefix(name): tensor for key, tensor in stored.items()}
            try:
                if self.bitnet_class:
                    parts = _from_bitnet(parts, self.bitnet_class)
                tensors[name] = _decode(parts, self.block, self.specs[name].dtype)
            except (IndexError, KeyError, RuntimeError, ValueError) as error:
                raise CompressError(
                    f"{name} is quantized in a way that can't be read: start from the original"
                ) from error
        return tensors


def _from_bitnet(parts: Tensors, linear_class: str) -> Tensors:
    """A byte has a digit from each quarter of the rows. One class divides by its scale."""
    digits = torch.cat([parts[""] >> shift & 3 for shift in (0, 2, 4, 6)])
    scale = parts["_scale"].float()
    return {"": digits.float() - 1, "_scale": 1 / scale if linear_class == "bitlinear" else scale}


def _decode(parts: Tensors, block: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    """Experts are decoded one at a time, so that only one is ever held in FP32."""
    if (
        "_blocks" in parts
    ):  # MXFP4: [experts, outputs, groups, 16 bytes], used as [inputs, outputs].
        experts = [
            {"_packed": blocks.flatten(1), "_scale": scales}
            for blocks, scales in zip(parts["_blocks"], parts["_scales"], strict=True)
        ]
        return torch.stack([_decode_matrix(expert, block).to(dtype).T for expert in experts])
    if "" in parts and parts[""].ndim == 3:
        count = len(parts[""])
        stacks = {key: t.expand(count, *t.shape[1:]) for key, t in parts.items()}
        experts = [{key: stack[index] for key, stack in stacks.items()} for index in range(count)]
        return torch.stack([_decode_matrix(expert, block).to(dtype) for expert in experts])
    return _decode_matrix(parts, block).to(dtype)


def _decode_matrix(parts: Tensors, block: tuple[int, int]) -> torch.Tensor:
    zeros = parts.get("_zero_point")
    if "" in parts:
        values = parts[""].to(torch.float32, copy=True)
    elif parts["_packed"].dtype == torch.uint8:
        packed = parts["_packed"]
        values = E2M1.decode(unpack_bits(packed, 4, 2 * packed.shape[1]))
    else:
        rows, columns = parts["_shape"].tolist()
        words = parts["_packed"]
        # Older releases left gaps between codes of odd widths, and so match none of these.
        (bits,) = (b for b in range(2, 9) if math.ceil(columns * b / 32) == words.shape[1])
        values = _signed(words, bits, columns)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _signed(zeros.T, bits, rows).T
    scales = parts["_scale_inv" if "_scale_inv" in parts else "_scale"]
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()

    def spread(small: torch.Tensor) -> torch.Tensor:
        """Repeats each group's value for every weight in the group."""
        small = small.reshape(-1, 1) if small.ndim < 2 else small
        groups = parts.get("_g_idx")
        for axis, (count, length) in enumerate(zip(small.shape, values.shape, strict=True)):
            is_block = block[axis] and math.ceil(length / block[axis]) == count
            if not is_block and length % count:
                raise ValueError("the groups are not whole")
            index = torch.arange(length) // (block[axis] if is_block else length // count)
            if axis and groups is not None and groups.min() >= 0:
                index = groups.long()
            small = small.index_select(axis, index)
        return small

    if zeros is not None:
        values -= spread(zeros.float())
    return values.mul_(spread(scales / parts.get("_global_scale", torch.ones(())).float()))


def _signed(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    stream = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    return unpack_bits(stream, bits, count).float() - (1 << (bits - 1))
