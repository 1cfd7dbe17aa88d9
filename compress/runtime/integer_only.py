"""Integer-only inference for BERT and ViT classifiers, after I-ViT (Li and Gu, 2023).

From the embedding's rows, or the pixels, to the logits, every value is an integer in units of
2^-POINT. So the logits have the same bits on any CPU, at any batch size and with any padding.
Softmax and GELU take shifts, and the layer norm an integer root, as in the paper. Ours departs
from it in the scale of a matmul's input, which is each token's own peak, and not a calibrated one.

Paper: https://arxiv.org/abs/2207.01405
"""

import copy
from functools import update_wrapper
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.activations import GELUActivation
from transformers.masking_utils import sdpa_mask

from compress.errors import CompressError
from compress.formats import Integer, Rounded, Transformed
from compress.formats.bits import unpack_bits
from compress.kernels.cpu.extension import native
from compress.models.modules.convolution import Window, as_matrix
from compress.models.modules.packed import PackedLinear

POINT = 14
ONE = 1 << POINT
ATTENTION = "compress_integer"
CLASSES = (
    "BertForSequenceClassification",
    "DistilBertForSequenceClassification",
    "ViTForImageClassification",
)
ROOT_STEPS = 24  # Newton's, from 2^20. They are enough for any variance below 2^60.


def run_in_integers(model: PreTrainedModel) -> None:
    """Gives a `W8A8` classifier a `forward` that uses no floats. Its own modules stay."""
    if type(model).__name__ not in CLASSES or model.device.type != "cpu":
        raise CompressError(
            f"--integer-only is for BERT, DistilBERT and ViT classifiers on a CPU, and this is "
            f"{type(model).__name__} on {model.device.type}: leave it out"
        )
    model.forward = IntegerForward(model)


class IntegerForward:
    """Runs a copy of the model as it was, in which every module and parameter is of integers."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = twin = copy.deepcopy(model).requires_grad_(False)
        for name, module in list(twin.named_modules()):
            vars(module).pop("forward", None)
            if replacement := _in_integers(name, module):
                twin.set_submodule(name, replacement)
            else:
                for parameter in module.parameters(recurse=False):
                    parameter.data = to_fixed(parameter)
        twin.config._attn_implementation = ATTENTION
        update_wrapper(self, type(model).forward, updated=())

    def __call__(self, *args: Any, labels: object = None, **kwargs: Any) -> Any:
        if labels is not None:
            raise CompressError("an integer-only model has no loss: load it without integer_only")
        output = self.model(*args, **kwargs | {"return_dict": True})
        output.logits = output.logits.float() / ONE
        return output if kwargs.get("return_dict", True) else output.to_tuple()


def to_fixed(values: torch.Tensor, point: int = POINT) -> torch.Tensor:
    return (values.double() * 2.0**point).round().long()


def shift_exp(x: torch.Tensor) -> torch.Tensor:
    """e^x for x ≤ 0. It is a power of two, with a line between whole exponents."""
    halvings = -(x + (x >> 1) - (x >> 4))
    return (ONE - ((halvings & (ONE - 1)) >> 1)) >> (halvings >> POINT).clamp(max=POINT + 1)


def shift_sigmoid(x: torch.Tensor) -> torch.Tensor:
    small = shift_exp(-x.abs())
    return (torch.where(x < 0, small, ONE) << POINT) // (ONE + small)


def shift_gelu(x: torch.Tensor) -> torch.Tensor:
    """x · σ(1.702 x), with 1.6875 for the factor."""
    return x * shift_sigmoid(x + (x >> 1) + (x >> 3) + (x >> 4)) >> POINT


def shift_tanh(x: torch.Tensor) -> torch.Tensor:
    return 2 * shift_sigmoid(2 * x) - ONE


def shiftmax_attention(
    module: nn.Module,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    scores = (queries @ keys.mT >> POINT) * round(scaling * ONE) >> POINT
    if mask is not None:
        scores = scores.where(mask, -(ONE << 20))
    weights = shift_exp(scores - scores.amax(-1, keepdim=True))
    return (weights @ values // weights.sum(-1, keepdim=True)).transpose(1, 2), None


AttentionInterface.register(ATTENTION, shiftmax_attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


class IntegerLinear(nn.Module):
    """INT8 levels times INT8 inputs. A multiplication and a shift stand for each scale."""

    def __init__(
        self,
        levels: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        input_scales: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self._levels = levels.to(torch.int8).contiguous()
        self._scales = to_fixed(scales.double().flatten() / 127, 36)
        self._bias = 0 if bias is None else to_fixed(bias)
        self._input_scales = None if input_scales is None else to_fixed(input_scales)

    @staticmethod
    def nearest(matrix: torch.Tensor, bias: torch.Tensor | None) -> "IntegerLinear":
        scales = matrix.double().abs().amax(1, keepdim=True).clamp(min=1e-20) / 127
        return IntegerLinear((matrix / scales).round(), scales, bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._input_scales is not None:
            x = x * self._input_scales >> POINT
        peaks = x.abs().amax(-1, keepdim=True).clamp(min=1)
        rounded = (254 * x + peaks) // (2 * peaks)
        sums = self._multiply(rounded.flatten(0, -2)).view(*x.shape[:-1], -1)
        return ((sums * self._scales >> 16) * peaks >> 20) + self._bias

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        if native is None:
            return x.int() @ self._levels.int().T
        sums = torch.empty(len(x), len(self._levels), dtype=torch.int32)
        arrays = x.short().contiguous().numpy(), self._levels.numpy(), sums.numpy()
        native.multiply_exactly(*arrays, torch.get_num_threads())
        return sums


class IntegerNorm(nn.Module):
    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self._weight, self._bias = to_fixed(norm.weight), to_fixed(norm.bias)
        self._eps = max(1, round(norm.eps * ONE**2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x - x.sum(-1, keepdim=True) // x.shape[-1]
        variance = x.square().sum(-1, keepdim=True) // x.shape[-1] + self._eps
        root = torch.full_like(variance, 1 << 20)
        for _ in range(ROOT_STEPS):
            root = (root + variance // root) >> 1
        return x * self._weight // root + self._bias


class _Lookup(nn.Module):
    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self._embedding = (copy.deepcopy(embedding).float(),)  # It is no submodule.

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return to_fixed(self._embedding[0](ids))


class _Patches(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight = torch.empty(0)  # ViT casts its pixels to this dtype.
        self._window = Window.of(convolution)
        self._linear = IntegerLinear.nearest(as_matrix(convolution.weight), convolution.bias)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._window.convolve(self._linear, to_fixed(pixels))


class _Function(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.forward = function


def _in_integers(name: str, module: nn.Module) -> nn.Module | None:
    match module:
        case PackedLinear():
            return _packed_in_integers(name, module)
        case nn.Linear():
            return IntegerLinear.nearest(module.weight, module.bias)
        case nn.LayerNorm():
            return IntegerNorm(module)
        case nn.Embedding():
            return _Lookup(module)
        case nn.Conv2d():
            return _Patches(module)
        case GELUActivation():
            return _Function(shift_gelu)
        case nn.Tanh():
            return _Function(shift_tanh)
    if type(module).__module__ == GELUActivation.__module__:
        raise CompressError(f"--integer-only has no {type(module).__name__}: leave it out")
    return None


def _packed_in_integers(name: str, module: PackedLinear) -> IntegerLinear:
    format, tensors = module.format, module.stored().tensors
    if isinstance(format, Transformed) and format.block == 1 and not format.permuted:
        format = format.inner
    if isinstance(format, Rounded):
        format = format.inner
    if not (type(format) is Integer and format.symmetric and format.groups == 1):
        raise CompressError(
            f"--integer-only needs per-channel integers, and {name} is {module.format.label}: "
            "compress with --scheme W8A8"
        )
    codes = unpack_bits(tensors["codes"], format.bits, format.columns).short()
    levels = codes - (1 << (format.bits - 1))
    return IntegerLinear(levels, tensors["scales"], module.bias, tensors.get("input_scales"))
