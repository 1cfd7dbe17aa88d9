"""Trading the precision of torch's matmuls for speed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

BAND, BAND_DTYPE = 128, torch.bfloat16
MOST_EXPERTS = 512


@contextmanager
def fast_matmuls() -> Iterator[None]:
    """Lets FP32 matmuls round their inputs to BF16 or TF32, where the hardware gains by it."""
    backends = {torch.backends.mkldnn.matmul: "bf16", torch.backends.cuda.matmul: "tf32"}  # type: ignore[attr-defined]
    before = {backend: backend.fp32_precision for backend in backends}
    try:
        for backend, precision in backends.items():
            backend.fp32_precision = precision
        yield
    finally:
        for backend, precision in before.items():
            backend.fp32_precision = precision


class _FastProducts(TorchFunctionMode):
    """Attention, and perhaps linear layers, in BF16. Unlike autocast, it returns FP32."""

    def __init__(self, with_linear: bool) -> None:
        super().__init__()
        self._with_linear = with_linear

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_linear = self._with_linear and func is functional.linear
        if is_linear and not kwargs and _is_worth_halving(args[1]):
            return func(*(each if each is None else each.bfloat16() for each in args)).float()
        if func is functional.scaled_dot_product_attention and _is_plainly_causal(args, kwargs):
            q, k, v = args
            return _attention_in_bands(q, k, v, kwargs.get("scale"))
        return func(*args, **kwargs)


def _is_worth_halving(weight: torch.Tensor) -> bool:
    """A short matrix takes little time, and may be a router whose choices rounding would change."""
    return weight.dtype == torch.float32 and len(weight) > MOST_EXPERTS


def _is_plainly_causal(args: Any, kwargs: dict[str, Any]) -> bool:
    if len(args) != 3 or kwargs.get("attn_mask") is not None or kwargs.get("dropout_p"):
        return False
    q, k, _ = args
    return bool(kwargs.get("is_causal")) and q.ndim == 4 and q.shape[2] == k.shape[2]


def _attention_in_bands(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Causal attention, for a band of queries at a time. torch's own multiplies with MKL.

    The keys' mean adds the same to all of a query's scores. BF16 has less to round without it.
    """
    queries = (q * (q.shape[-1] ** -0.5 if scale is None else scale)).unflatten(1, (k.shape[1], -1))
    k = k - k.detach().mean(2, keepdim=True)
    queries, k, v = (
        each.to(BAND_DTYPE, memory_format=torch.contiguous_format) for each in (queries, k, v)
    )
    future = k.new_full((BAND, BAND), -torch.inf).triu(1)
    outputs, stop = [], 0
    for band in queries.split(BAND, dim=3):
        count = band.shape[3]
        stop += count
        scores = band.flatten(2, 3) @ k[:, :, :stop].mT
        scores.unflatten(2, (-1, count))[..., -count:] += future[:count, :count]
        outputs.append((scores.softmax(-1) @ v[:, :, :stop]).unflatten(2, (-1, count)))
    return torch.cat(outputs, dim=3).flatten(1, 2).to(q.dtype)


@contextmanager
def calibration_precision(device: torch.device) -> Iterator[None]:
    """Runs a model's matmuls and attention as fast as the hardware can, for statistics.

    A CPU without AMX multiplies BF16 only if it is given BF16, and is then over twice as fast.
    """
    in_bf16 = device.type == "cpu" and has_bf16_matmuls(device)
    with fast_matmuls(), _FastProducts(with_linear=True) if in_bf16 else nullcontext():
        yield


def bf16_attention(device: torch.device, enabled: bool) -> AbstractContextManager[Any]:
    """On a CPU, halves the time of causal attention. It keeps the scores for a backward pass."""
    return _FastProducts(with_linear=False) if enabled and device.type == "cpu" else nullcontext()


def has_bf16_matmuls(device: torch.device) -> bool:
    """Whether the hardware multiplies BF16. Where it is emulated, it is far slower than FP32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())
