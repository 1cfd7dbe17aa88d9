"""Opening whatever a run is given as its source: a folder, a Hub name, an adapter or a model."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from compress.checkpoint.manifest import PLAIN_KEY, QUANT_METHOD
from compress.checkpoint.reader import CheckpointReader
from compress.checkpoint.verify import check_folder
from compress.errors import CompressError
from compress.formats import Tensors
from compress.models.source import hub
from compress.models.source.adapter import Adapter
from compress.models.source.config import QUANTIZATION, quantization_of, read_config, remove_entry
from compress.models.source.decoded import DecodedShards, can_decode
from compress.models.source.kinds import check_class, class_named, class_of
from compress.models.source.live import LiveWeights, unwrap_model
from compress.models.source.merged import MergedWeights, fit_adapter
from compress.models.source.model import Source
from compress.models.source.reconcile import reconciled, with_files
from compress.models.source.shards import Shards
from compress.models.source.skeleton import build_skeleton, stored_names
from compress.models.source.tokenizer import find_tokenizer
from compress.models.source.weights import AbsentWeights, FileWeights


def open_source(
    model: hub.Name | hub.Location | nn.Module,
    *,
    base: hub.Name | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    download: bool = True,
) -> Source:
    """Opens a model for reading, a few tensors at a time.

    Args:
        model: The folder or Hub name of a model or a PEFT adapter, or a model in memory.
        base: For an adapter, a base to take the place of the one that it names.
        tokenizer: One to use instead of the folder's. A model in memory needs it.
        revision: A branch, tag or commit on the Hub.
        trust_remote_code: Whether the model's own code may run.
        download: If False, weights that are not on this machine stay absent until
            `Source.with_weights` is called, so that a plan can be made from the config alone.
    """
    if isinstance(model, nn.Module):
        if base is not None:
            raise CompressError("a model in memory has its base already: leave out base=")
        return _open_live(model, tokenizer, trust_remote_code)
    if not isinstance(model, hub.Location):
        model = hub.locate(model, revision, base=base, weights=False, code=trust_remote_code)
    source = open_weights(model, trust_remote_code, download)
    is_given = tokenizer is not None
    tokenizer = tokenizer if is_given else find_tokenizer(model, trust_remote_code)
    return _with_tokenizer(source, tokenizer, is_given)


def _with_tokenizer(
    source: Source, tokenizer: PreTrainedTokenizerBase | None, is_given: bool
) -> Source:
    source = replace(source, tokenizer=tokenizer, tokenizer_given=is_given)
    if (fetch := source.fetch) is None:
        return source
    return replace(source, fetch=lambda: _with_tokenizer(fetch(), tokenizer, is_given))


def open_weights(location: hub.Location, trust_remote_code: bool, download: bool = True) -> Source:
    """Opens a model or an adapter as `open_source` does, but without its tokenizer."""
    # The config comes first, so that a model is refused before its weights are fetched.
    source = _open_config(location, trust_remote_code)
    fetch = partial(_with_weights, source, location)
    if download or hub.has_weights((location.base or location).folder):
        return fetch()
    return replace(_with_adapter(source, location, None), fetch=fetch)


def _open_config(location: hub.Location, trust_remote_code: bool) -> Source:
    """The model, or an adapter's base, as far as its config describes it."""
    config = read_config(location, trust_remote_code)
    model_class = class_of(config)
    if quantization := quantization_of(config):
        method = quantization.get("quant_method", "an unknown method")
        if method == QUANT_METHOD and location.base is not None:
            model_class = class_named(quantization.get("model_class"))
        elif not can_decode(quantization):
            raise _already_quantized(method)
    for key in (QUANTIZATION, PLAIN_KEY):
        remove_entry(config, key)
    skeleton = build_skeleton(config, trust_remote_code, model_class)
    check_class(skeleton)
    return Source(
        config=config,
        model=skeleton,
        model_class=model_class,
        weights=AbsentWeights(stored_names(skeleton), config.dtype or torch.float32),
        tokenizer=None,
        location=location.base or location,
        trust_remote_code=trust_remote_code,
        quant_method=quantization.get("quant_method") if quantization else None,
    )


@dataclass(frozen=True)
class _UnpackedShards(Shards):
    """A checkpoint of ours, as the dense tensors that it stands for."""

    reader: CheckpointReader = field(kw_only=True)

    def read(self, names: Iterable[str], backend: str = "pread") -> Tensors:
        return {name: self.reader.tensor(name) for name in names}


def _with_weights(source: Source, location: hub.Location) -> Source:
    holder = location.base or location
    hub.fetch_weights(holder)
    paths = hub.shard_paths(holder.folder)
    if len(paths) == 1 and not paths[0].exists():
        raise CompressError(
            f"{holder} has no weights ({hub.SINGLE_SHARD} or {hub.SINGLE_PICKLE}): "
            "add them, or use --dry-run, which needs only the config"
        )
    check_folder(holder.folder)
    extra = [holder.folder / name for name in getattr(type(source.config), "extra_files", ())]
    hub.fetch(holder, [path.name for path in extra])
    shards = Shards.open([*paths, *filter(Path.exists, extra)])
    if quantization := quantization_of(read_config(holder, source.trust_remote_code)):
        if quantization["quant_method"] == QUANT_METHOD:
            reader = CheckpointReader(holder, source.trust_remote_code)
            specs = {name: reader.spec(name) for name in (*reader.names, *reader.unused)}
            shards = _UnpackedShards(specs, shards.paths, reader=reader)
        else:
            shards = DecodedShards.over(shards, quantization, source.config.dtype or torch.bfloat16)
    return reconciled(_with_adapter(with_files(source, shards), location, shards))


def _with_adapter(base: Source, location: hub.Location, shards: Shards | None) -> Source:
    """Merges in the adapter at `location`, if that is one. `shards` are the base's, if present."""
    if location.base is None:
        return base
    adapter = Adapter(location)
    fit = fit_adapter(adapter, base.config, base.model_class, base.trust_remote_code)
    check_class(fit.skeleton)
    source = replace(
        base, config=fit.config, model=fit.skeleton, model_class=fit.model_class, adapter=location
    )
    if shards is None:
        absent = AbsentWeights(stored_names(fit.skeleton), fit.config.dtype or torch.float32)
        return replace(source, weights=absent)
    weights = FileWeights(shards, fit.base)
    # A head or tower that the adapter's class does without is dropped. A draft head is kept.
    kept = () if adapter.layer_order else base.weights.unused
    weights.unused = {name: spec for name, spec in weights.unused.items() if name in kept}
    return replace(source, weights=MergedWeights(adapter, fit, weights))


def _open_live(
    wrapped: nn.Module, tokenizer: PreTrainedTokenizerBase | None, trust_remote_code: bool
) -> Source:
    if tokenizer is None:
        unwrap_model(wrapped)  # Something that is no model is the first mistake to name.
        raise CompressError("a model in memory needs its tokenizer: pass tokenizer=")
    return replace(live_source(wrapped, trust_remote_code), tokenizer=tokenizer)


def live_source(
    wrapped: nn.Module, trust_remote_code: bool = False, packed: bool = False
) -> Source:
    """A model in memory. Ours is taken only with `packed`, or if it has an adapter to merge."""
    live = unwrap_model(wrapped)
    config = copy.deepcopy(live.config)
    if quantization := quantization_of(config):
        method = quantization.get("quant_method", "an unknown method")
        if not (method == QUANT_METHOD and (packed or getattr(live, "peft_config", None))):
            raise _already_quantized(method)
    remove_entry(config, QUANTIZATION)
    config.dtype, config.architectures = live.dtype, [type(live).__name__]
    model_class = type(live) if packed else class_of(config)
    skeleton = build_skeleton(config, trust_remote_code, model_class)
    check_class(skeleton)
    source = Source(
        config=config,
        model=skeleton,
        model_class=model_class,
        weights=LiveWeights(live, skeleton),
        tokenizer=None,
        location=None,
        trust_remote_code=trust_remote_code,
        generation_config=getattr(live, "generation_config", None),
    )
    return reconciled(source)


def _already_quantized(method: object) -> CompressError:
    return CompressError(f"the model is already quantized, by {method}: start from the original")
