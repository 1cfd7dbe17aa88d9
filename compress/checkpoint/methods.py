"""Replacements for the methods of a transformers model that would go wrong on packed weights."""

import traceback
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from compress.checkpoint.config import without_manifest, write_config
from compress.checkpoint.manifest import Manifest, group_formats
from compress.checkpoint.shards import file_hash
from compress.models.modules.loading import keep_bias_in_tying, saves_adapter
from compress.models.modules.packed import PackedModule
from compress.models.source import hub


def override_methods(model: PreTrainedModel) -> None:
    """Sets them on this instance. Its class, which other models share, stays as it is."""
    model.num_parameters = partial(num_parameters, model)
    model.resize_token_embeddings = partial(resize_token_embeddings, model)
    model.save_pretrained = partial(save_pretrained, model)


def skip_hub_kernels(model: PreTrainedModel) -> None:
    """Keeps the `from_pretrained` that is building this model from fetching kernels from the Hub.

    They are remote code, and it fetches them by default. It hides from quantizers whether the user
    asked, but an Auto class still has the keyword in its own frame.
    """
    is_asked = any(
        frame.f_code.co_name == "from_pretrained"
        and frame.f_locals.get("kwargs", {}).get("use_kernels")
        for frame, _ in traceback.walk_stack(None)
    )

    def once(use_kernels: bool, kernel_config: Any = None, *args: Any, **kwargs: Any) -> None:
        del model.set_use_kernels
        if is_asked or kernel_config is not None:
            model.set_use_kernels(use_kernels, kernel_config, *args, **kwargs)

    model.set_use_kernels = once


def num_parameters(
    model: PreTrainedModel, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """Counts a packed weight as the dense matrix that it stands for."""
    count: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
    if only_trainable:
        return count
    packed = [m for m in model.modules() if isinstance(m, PackedModule) and not m.is_tied]
    if exclude_embeddings:
        packed = [module for module in packed if not isinstance(module, nn.Embedding)]
    return count + sum(module.format.size for module in packed)


def resize_token_embeddings(model: PreTrainedModel, *args: Any, **kwargs: Any) -> nn.Embedding:
    """Makes the embedding and the head dense first, as new rows have no packed form."""
    if any(value is not None for value in (*args, *kwargs.values())):
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        unpack_modules(model, [name for name, module in model.named_modules() if module in ends])
    embedding: nn.Embedding = type(model).resize_token_embeddings(model, *args, **kwargs)
    return embedding


def unpack_modules(model: PreTrainedModel, names: Iterable[str]) -> None:
    """Makes those of these modules dense that are packed, and whatever is tied to them."""
    modules = dict(model.named_modules())
    chosen = {name for name in names if isinstance(modules.get(name), PackedModule)}
    if not chosen:
        return
    manifest = Manifest.parse(vars(model.config.quantization_config))
    tables = {manifest.tied.get(name, name) for name in chosen}
    ties = {head: first for head, first in manifest.tied.items() if first in tables}
    chosen |= {*ties, *ties.values()}
    for name in sorted(chosen, key=lambda name: name not in ties):  # A head reads its embedding.
        modules[name].unpack()
    for head, embedding in ties.items():
        modules[head].weight = modules[embedding].weight
    formats = {name: format for name, format in manifest.formats.items() if name not in chosen}
    tied = {head: first for head, first in manifest.tied.items() if head not in ties}
    keep_bias_in_tying(model, bool(tied))
    keep_manifest(
        model, manifest.model_copy(update={"weights": group_formats(formats), "tied": tied})
    )


def keep_manifest(model: PreTrainedModel, manifest: Manifest) -> None:
    """Makes this the manifest in the model's config, which is what gets saved."""
    vars(model.config.quantization_config).update(manifest.model_dump(mode="json"))


def save_pretrained(model: PreTrainedModel, save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """Saves as transformers does, then adds the checksums that every load checks."""
    kwargs["save_original_format"] = False  # Our tensors keep the names that they have in memory.
    type(model).save_pretrained(model, save_directory, *args, **kwargs)
    is_main_process = args[0] if args else kwargs.get("is_main_process", True)
    is_adapter = saves_adapter(model)
    folder = Path(save_directory)
    if is_main_process and not is_adapter and not kwargs.get("variant") and folder.is_dir():
        manifest = Manifest.parse(vars(model.config.quantization_config))
        written = [hub.GENERATION_CONFIG] if model.can_generate() else []
        checksums = {
            "shards": {path.name: file_hash(path) for path in hub.shard_paths(folder)},
            "checksums": {name: file_hash(folder / name) for name in written},
        }
        config = without_manifest(hub.read_json(folder / hub.CONFIG))
        write_config(folder, config, manifest.model_copy(update=checksums), is_plain=False)
