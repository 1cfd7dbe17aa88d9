"""`compress.load`, and the loading of any model that a command is given."""

from typing import Any

import torch
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from compress.checkpoint.loader import Loader
from compress.checkpoint.manifest import Manifest, find_manifest, read_manifest
from compress.checkpoint.source import live_source, open_weights
from compress.checkpoint.stacks import cut_to_size
from compress.checkpoint.widths import narrow_to_size
from compress.errors import CompressError
from compress.models.modules.layercast import cast_by_layer
from compress.models.modules.nesting import Nesting
from compress.models.source import hub
from compress.models.source.config import (
    quantization_of,
    read_config,
)
from compress.models.source.decoded import DECODED_AT_LOAD
from compress.models.source.kinds import class_of
from compress.models.source.shards import Shards
from compress.models.source.tokenizer import find_tokenizer
from compress.recipe.target import read_size
from compress.runtime.encoder_forward import set_token_pruning
from compress.runtime.flash_svd import stream
from compress.runtime.hf import accelerate_generate
from compress.runtime.integer_only import run_in_integers


def load(
    model: hub.Name,
    *,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    expand: bool = False,
    max_size: int | str | None = None,
    layercast: bool = False,
    streamed: bool = False,
    prune_tokens: float | None = None,
    integer_only: bool = False,
    base: hub.Name | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """Opens a compressed checkpoint, or a PEFT adapter on its base. Weights stay packed.

    Args:
        model: The folder or Hub name of a checkpoint or an adapter.
        dtype: That of the activations and of whatever was not compressed. By default, the source's.
        device_map: A device, or a map as `from_pretrained` takes it.
        expand: Gives an ordinary dense model with the same weights, and any adapter merged in.
        max_size: How much to take of a BitStack or of nested widths, in stored bytes or as "80MB".
        layercast: Keeps 16-bit weights as they are, and computes in FP32, for results that don't
            change with the batch or the threads. It takes a model that is not compressed, too.
        streamed: Makes a low-rank model's `forward` take less memory, and more time.
        prune_tokens: Makes a classifier faster, by dropping this fraction of its tokens on the way.
        integer_only: Makes a `W8A8` classifier compute without floats, for the same bits anywhere.
        base: For an adapter, a base to take the place of the one that it names.
        revision: A branch, tag or commit on the Hub.
        trust_remote_code: Whether the model's own code may run.

    Raises:
        CompressError: If a file is damaged or missing, or the folder is no checkpoint of ours.
    """
    location = hub.locate(model, revision, base=base, code=trust_remote_code)
    if layercast and dtype is not None:
        raise CompressError("layercast keeps the stored dtype, and computes in FP32: give no dtype")
    if location.base is None and not layercast:
        read_manifest(location.folder)
    if max_size is None:
        loaded = load_any(location, dtype, device_map, trust_remote_code)
    else:
        loaded = _load_within(_bytes(max_size), location, dtype, device_map, trust_remote_code)
    if expand:
        loaded = _expanded(loaded, trust_remote_code)
    if layercast:
        use_layercast(loaded)
    if streamed:
        stream(loaded)
    set_modes(loaded, prune_tokens, integer_only)
    return loaded


def _load_within(
    max_size: int,
    location: hub.Location,
    dtype: torch.dtype | str | None,
    device_map: Any,
    trust_remote_code: bool,
) -> PreTrainedModel:
    """Stacks are cut before they are read, and nested widths afterwards."""
    holder = location.base or location
    manifest, shards = read_manifest(holder.folder), Shards.open(hub.shard_paths(holder.folder))
    nesting = Nesting.of(read_config(holder, trust_remote_code))
    if nesting is None:
        manifest = cut_to_size(manifest, shards, max_size)
        return load_any(location, dtype, device_map, trust_remote_code, manifest)
    if location.base is not None:
        raise CompressError("an adapter needs its base's whole width: leave out max_size")
    model = load_any(location, dtype, device_map, trust_remote_code)
    narrow_to_size(model, nesting, shards.specs.values(), max_size)
    return model


def use_layercast(model: PreTrainedModel) -> None:
    """Applies that option of `load`."""
    cast_by_layer(model)
    accelerate_generate(model)


def set_modes(model: PreTrainedModel, prune_tokens: float | None, integer_only: bool) -> None:
    """Applies these options of `load` to a classifier."""
    if prune_tokens is not None and integer_only:
        raise CompressError("an integer-only model prunes no tokens: give one of the two options")
    if prune_tokens is not None:
        set_token_pruning(model, prune_tokens)
    if integer_only:
        run_in_integers(model)


def _expanded(model: PreTrainedModel, trust_remote_code: bool) -> PreTrainedModel:
    dense = live_source(model, trust_remote_code, packed=True).whole(model.device, model.dtype)
    dense.name_or_path = model.name_or_path
    return dense.requires_grad_(True)


def _bytes(size: int | float | str) -> int:
    try:
        return int(size) if isinstance(size, int | float) else read_size(size)
    except (ValueError, OverflowError) as error:
        raise CompressError(f"max_size: {error}") from None


def load_any(
    location: hub.Location,
    dtype: torch.dtype | str | None = None,
    device_map: Any = None,
    trust_remote_code: bool = False,
    manifest: Manifest | None = None,
) -> PreTrainedModel:
    """Opens a model, compressed or not, or an adapter on its base.

    The arguments are those of `load`. `manifest` takes the place of the checkpoint's own.
    """
    loader, holder = Loader(dtype, device_map, trust_remote_code), location.base or location
    manifest = manifest or find_manifest(holder.folder)
    config = read_config(holder, trust_remote_code)
    quantization = quantization_of(config)
    if manifest and quantization:
        return loader.packed(location, config, manifest)
    if (
        quantization
        and quantization.get("quant_method") not in DECODED_AT_LOAD
        and not location.base
    ):
        return loader.stock(location, class_of(config), config)
    source = open_weights(location, trust_remote_code)
    if source.is_as_stored:
        model = loader.stock(location, source.model_class, source.config)
    else:
        model = loader.dense(source)
    if manifest or location.base:
        accelerate_generate(model)
    return model


def load_tokenizer(
    location: hub.Location, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    """The tokenizer of a model or an adapter. It is an error if there is none."""
    tokenizer = find_tokenizer(location, trust_remote_code)
    if tokenizer is None:
        raise CompressError(f"{location} has no tokenizer: copy the original's files into it")
    return tokenizer
