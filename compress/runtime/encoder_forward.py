"""Puts the native encoder behind a model's ordinary `forward`.

The model's own code still embeds, pools and builds the output. For one call, it runs on a shallow
copy whose list of blocks is a single stand-in, so that other threads never see a changed model.
"""

import inspect
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import update_wrapper
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from compress.arch import Unsupported
from compress.arch.encoders import EncoderSpec, describe_encoder, encoder_of
from compress.display import log
from compress.errors import CompressError
from compress.formats import Format
from compress.kernels.base import has_kernels
from compress.kernels.cpu.extension import native
from compress.models.modules.packed import PackedModule
from compress.runtime.changes import Fingerprint, check_unpatched
from compress.runtime.encoder import PADDING, QUERY, TOKEN, NativeEncoder

# The tensors that only the embedding reads. Position ids can also mark packed sequences.
EMBEDDED = {"input_ids", "token_type_ids", "inputs_embeds", "bool_masked_pos"}
EMBEDDED |= {"pixel_values", "input_features", "input_values"}
NEED_MODULES = ("output_attentions", "output_hidden_states", "is_causal")
PROBE_TOKENS = 9
PROBE_TOLERANCE = 0.05  # Activations are rounded, so that small differences grow.

M = TypeVar("M", bound=nn.Module)


def accelerate_encoder(model: PreTrainedModel) -> None:
    """Gives a model with packed encoder blocks a `forward` that runs them natively."""
    with suppress(Unsupported, AttributeError):
        spec, encoder = describe_encoder(model.config), encoder_of(model)
        blocks = encoder.get_submodule(spec.blocks)
        is_packed = any(isinstance(module, PackedModule) for module in blocks.modules())
        if is_packed and "forward" not in vars(encoder):
            encoder.forward = EncoderForward(encoder)


def set_token_pruning(model: PreTrainedModel, ratio: float) -> None:
    """Makes a classifier drop tokens as they go through its blocks, `ratio` of them in the end."""
    if not isinstance(ratio, int | float) or not 0 <= ratio < 1:
        raise CompressError(f"--prune-tokens is {ratio!r}: give a fraction from 0 to under 1")
    is_classifier = type(model).__name__.endswith(("SequenceClassification", "ImageClassification"))
    if not is_classifier or model.config.model_type in ("bart", "dinov2"):  # These read others.
        raise CompressError(
            f"--prune-tokens is for classifiers and rerankers that read their first token, and "
            f"{type(model).__name__} is none: leave it out"
        )
    if reason := why_not_native_encoder(model):
        raise CompressError(f"--prune-tokens needs the native step, but {reason}")
    encoder_of(model).forward.pruned = ratio


def why_not_native_encoder(model: PreTrainedModel) -> str | None:
    """The reason why a loaded model's encoder runs eagerly, if it does."""
    forward = vars(encoder_of(model)).get("forward")
    if not isinstance(forward, EncoderForward):
        return why_not_covered_encoder(model.config, {}) or "no block is packed"
    found = forward.native()
    return found if isinstance(found, str) else None


def why_not_covered_encoder(config: PreTrainedConfig, formats: Mapping[str, Format]) -> str | None:
    """The same, as far as a checkpoint's config and formats tell."""
    try:
        describe_encoder(config)
    except Unsupported as reason:
        return str(reason)
    if native is None:
        return "the CPU kernels were not built"
    lacking = (
        f"{n} is {f.label}, which has no C++ kernel"
        for n, f in formats.items()
        if not has_kernels(f)
    )
    return next(lacking, None)


class EncoderForward:
    """The `forward` of a base model, or of the encoder of one with two stacks.

    Attributes:
        pruned: The fraction of the tokens that has left before the last block, or None.
    """

    def __init__(self, model: PreTrainedModel, pruned: float | None = None) -> None:
        self.pruned = pruned
        self._model = model
        self._signature = inspect.signature(type(model).forward.__get__(model))
        self._lock = threading.Lock()
        self._fingerprint: Fingerprint | None = None
        self._native: NativeEncoder | str = ""
        update_wrapper(self, type(model).forward.__get__(model))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return EncoderForward, (self._model, self.pruned)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_traced or torch.is_grad_enabled() or model.training:
            return type(model).forward(model, *args, **kwargs)
        given = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        is_valid = len(given) == len(args) + len(kwargs)
        encoder = self.native() if is_valid and _is_plain(given, model.config) else ""
        if isinstance(encoder, str):
            return type(model).forward(model, *args, **kwargs)
        roles = _roles(given, model.config)
        if roles is not None:
            given["attention_mask"] = None
        spec = describe_encoder(model.config)
        stand_in = _Blocks(encoder, spec, model.get_submodule(spec.blocks), roles, self.pruned)
        return type(model).forward(_with_blocks(model, spec.blocks, stand_in), **given)

    def native(self) -> NativeEncoder | str:
        """The native encoder for the model as it is now, or else the reason why it has none."""
        with self._lock, torch.no_grad():
            if (fingerprint := Fingerprint(self._model)) != self._fingerprint:
                try:
                    self._native = _build(self._model)
                except Unsupported as reason:
                    log.debug("The encoder runs eagerly, because %s.", reason)
                    self._native = str(reason)
                self._fingerprint = fingerprint
            return self._native


class _Blocks:
    """Takes the place of the list of blocks, and of its only block, for one call."""

    def __init__(
        self,
        encoder: NativeEncoder,
        spec: EncoderSpec,
        blocks: Any,
        roles: torch.Tensor | None,
        pruned: float | None,
    ) -> None:
        self._encoder = encoder
        self._spec = spec
        self._blocks = blocks
        self._roles = roles
        self._kept = [] if pruned is None else _schedule(pruned, len(blocks))

    def __iter__(self) -> Any:
        return iter([self])

    def __len__(self) -> int:
        return 1

    def __call__(self, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        has_bias = self._spec.has_position_bias
        if (args[0] if args else kwargs.get("attention_mask")) is None:
            hidden = self._encoder.run(
                hidden, self._roles, args[1][0] if has_bias else None, self._kept
            )
        else:  # The model has made a mask of its own.
            for block in self._blocks:
                output = block(hidden, *args, **kwargs)
                hidden = output[0] if has_bias else output
        return (hidden,) if has_bias else hidden


def _schedule(pruned: float, blocks: int) -> list[float]:
    """The kept fraction falls evenly. After the last attention, only the first token is read."""
    return [1 - pruned * (index + 1) / (blocks - 1) for index in range(blocks - 1)] + [0.0]


def _is_plain(given: Mapping[str, Any], config: PreTrainedConfig) -> bool:
    """Whether the call wants nothing from the blocks but the last one's output."""
    if any(
        given.get(name) not in (None, False) or getattr(config, name, None) for name in NEED_MODULES
    ):
        return False
    others = (value for name, value in given.items() if name not in (*EMBEDDED, "attention_mask"))
    return all(value is None or isinstance(value, bool | int | str) for value in others)


def _roles(given: Mapping[str, Any], config: PreTrainedConfig) -> torch.Tensor | None:
    """What each position of a batch of texts is, if the call has an ordinary mask for them."""
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if not (isinstance(ids, torch.Tensor) and isinstance(mask, torch.Tensor)):
        return None
    if ids.ndim != 2 or mask.shape != ids.shape or not (ids.is_cpu and mask.is_cpu):
        return None
    # ColBERT masks the tokens that it adds to a query, and then reads their states.
    is_padding = ids.numpy() == getattr(config, "pad_token_id", None)
    masked = torch.from_numpy(np.where(is_padding, PADDING, QUERY).astype(np.uint8))
    return masked.masked_fill_(mask.bool(), TOKEN)


def _with_blocks(module: M, path: str, blocks: object) -> M:
    twin = _shallow_copy(module)
    name, _, rest = path.partition(".")
    children: dict[str, Any] = dict(module._modules)
    children[name] = _with_blocks(children[name], rest, blocks) if rest else blocks
    vars(twin)["_modules"] = children
    return twin


def _shallow_copy(module: M) -> M:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def _build(model: PreTrainedModel) -> NativeEncoder:
    spec = describe_encoder(model.config)
    blocks = model.get_submodule(spec.blocks)
    # Only the blocks are skipped, so whatever else has hooks or patches still runs them.
    skipped = _shallow_copy(model)
    vars(skipped).update(_modules={spec.blocks: blocks}, _forward_hooks={}, _forward_pre_hooks={})
    vars(skipped).pop("forward", None)
    check_unpatched(skipped)
    owners = spec.blocks.split(".")[:-1]
    if any("forward" in vars(model.get_submodule(name)) for name in owners):
        raise Unsupported("the blocks' owner has its forward replaced")
    encoder = NativeEncoder(model, spec)
    _verify(encoder, spec, blocks)
    return encoder


def _verify(encoder: NativeEncoder, spec: EncoderSpec, blocks: Any) -> None:
    """Runs a few random states through both the native step and the modules."""
    like = blocks[0].get_submodule(spec.mlp.norm).weight
    draw = torch.Generator().manual_seed(0)
    hidden = torch.randn(1, PROBE_TOKENS, len(like), generator=draw).to(like)
    found = encoder.run(hidden).float()
    for block in blocks:
        output = block(hidden, None)
        hidden = output[0] if spec.has_position_bias else output
    if not (found - hidden).norm() <= PROBE_TOLERANCE * hidden.float().norm():
        raise Unsupported("the native step disagrees with the modules")
