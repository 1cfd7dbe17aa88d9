"""Teaches `from_pretrained` to open our checkpoints. Importing this registers it."""

import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from compress.checkpoint.caches import stored_default
from compress.checkpoint.manifest import QUANT_METHOD, Manifest, group_formats
from compress.checkpoint.methods import keep_manifest, override_methods, skip_hub_kernels
from compress.checkpoint.modules import Naming, place_packed_modules
from compress.checkpoint.verify import check_files, check_hashes, check_tensors
from compress.entropy.codec import SUFFIX
from compress.errors import CompressError
from compress.formats import Dense, TensorSpec, Weight
from compress.kernels.cpu.extension import on_huge_pages
from compress.models.modules.experts import SplitExperts
from compress.models.modules.loading import (
    expect_differences,
    keep_bias_in_tying,
    renaming,
    skip_initialisation,
    untie_placeholders_for_offloading,
)
from compress.models.modules.offload import read_ahead
from compress.models.modules.packed import PackedModule
from compress.models.modules.resize import resize_projections
from compress.models.modules.ties import UNTIED, untie
from compress.models.source.config import remove_entry
from compress.models.source.hub import WEIGHTS_FILE
from compress.models.source.shards import Shards
from compress.runtime.encoder_forward import accelerate_encoder
from compress.runtime.hf import accelerate_generate


@register_quantization_config(QUANT_METHOD)
class CompressConfig(QuantizationConfigMixin):
    """A manifest's fields, in the form that transformers keeps and saves."""

    def __init__(self, **stored: Any) -> None:
        self.__dict__.update(stored)


@register_quantizer(QUANT_METHOD)
class CompressQuantizer(HfQuantizer):
    """Checks a checkpoint, gives the model packed modules, and hands their weights to kernels."""

    requires_calibration = True
    is_trainable = True  # Gradients pass through packed layers, so adapters can be trained.

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Lets the load go on. This hook sees the config before the files are looked for."""
        remove_entry(config, WEIGHTS_FILE)
        return config

    update_tp_plan = update_attn_implementation  # The same hook, in earlier releases.

    def update_weight_conversions(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Our tensors have the names and shapes that the model has in memory."""
        return self._conversions

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        if not checkpoint_files:
            raise CompressError("a compressed model loads from its folder, not from a state dict")
        self._manifest = manifest = Manifest.parse(vars(self.quantization_config))
        paths = [Path(file) for file in checkpoint_files]
        _check_inside(paths, model.config.name_or_path)
        self._shards = Shards.open(paths)
        self._stored_name = Naming(model, manifest, self._shards.specs)
        resize_projections(model)
        untie(model, getattr(model.config, UNTIED, ()))
        self._packed = place_packed_modules(model, manifest, self._stored_name)
        self._check_tensors(model)
        check_hashes(paths, manifest)
        # From the Hub, transformers fetches each file only when it comes to need it.
        check_files(paths[0].parent, manifest, is_complete=Path(model.name_or_path).is_dir())
        self._default_cache = stored_default(model, manifest, paths[0].parent)

        self._conversions = []
        if self._stored_name.is_text_half:
            prefix = f"{model.base_model_prefix}."
            self._conversions = [renaming(self._stored_name(prefix), prefix)]
        keep_bias_in_tying(model, bool(manifest.tied))
        skip_initialisation(model)
        skip_hub_kernels(model)
        # Entropy-coded tensors are read once transformers has loaded the rest.
        coded = self._coded_names(model)
        unread = [
            *manifest.unused_tensors,
            *(name + SUFFIX for name in (*coded, *self._shards.coded)),
        ]
        expect_differences(model, [*coded, *model.all_tied_weights_keys] if coded else [], unread)

    def _check_tensors(self, model: PreTrainedModel) -> None:
        # Of tensors that are tied, one is stored.
        tied = model.all_tied_weights_keys
        found = {
            first for name, first in tied.items() if self._stored_name(name) in self._shards.specs
        }
        firsts = model.state_dict().keys() - tied.keys() - found
        expected = {
            self._stored_name(name): TensorSpec(tuple(tensor.shape), tensor.dtype)
            for name, tensor in model.state_dict().items()
            if name in firsts and self._stored_name.is_stored(name)
        }
        packed = {f"{name}.{key}" for name, m in self._packed.items() for key in m.format.specs()}
        check_tensors(self._shards, expected, exact=packed)

    def _coded_names(self, model: PreTrainedModel) -> list[str]:
        return [
            name for name in model.state_dict() if self._stored_name(name) in self._shards.coded
        ]

    def _fill_coded(self, model: PreTrainedModel) -> None:
        """Decodes the entropy-coded tensors, except those of packed weights."""
        tensors = model.state_dict(keep_vars=True)
        for name in self._coded_names(model):
            stored, tensor = self._stored_name(name), tensors[name]
            if tensor.is_meta:
                raise CompressError(
                    "an entropy-coded checkpoint can't be offloaded: give it more memory"
                )
            if stored.rpartition(".")[0] not in self._packed or name.endswith(".bias"):
                tensor.data = self._shards.map(stored).to(tensor)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        self._fill_coded(model)
        for vector in (p for p in model.parameters() if p.is_cpu and p.ndim <= 1):
            vector.data = vector.data.clone()  # Or the norms would keep every file mapped.
        # The largest first, since each is held twice for a moment.
        for name, module in sorted(self._packed.items(), key=lambda item: -item[1].format.nbytes):
            if module.is_tied:
                continue
            weight = module.stored()
            device = next(iter(weight.tensors.values())).device
            if device.type in ("cpu", "meta") or self._shards.coded:
                # transformers maps whole files, whose pages stay while any of their tensors does.
                tensors = {key: self._shards.map(f"{name}.{key}") for key in weight.tensors}
                weight = Weight(weight.format, tensors)
            weight.check(name)
            if device.type == "cpu":
                plain = [p + "values" for p, leaf in weight.format.leaves() if type(leaf) is Dense]
                weight.tensors.update({key: on_huge_pages(weight.tensors[key]) for key in plain})
            if device.type != "meta":  # Otherwise it is offloaded.
                module.hold(weight, device)
        untie_placeholders_for_offloading(model)
        read_ahead(model)
        _guard_placeholders(model)
        keep_manifest(model, self._manifest_in_memory(model))
        override_methods(model)
        del self._shards, self._packed, self._manifest
        accelerate_generate(model, self._default_cache)
        accelerate_encoder(model)

    def _manifest_in_memory(self, model: PreTrainedModel) -> Manifest:
        """The manifest of the model as it was loaded, without what describes only the folder."""
        names = {self._stored_name(name): name for name, _ in model.named_modules()}
        manifest = self._manifest
        formats = {names[name]: f for name, f in manifest.formats.items() if name in self._packed}
        model_class = manifest.model_class
        if self._stored_name.is_another_class:
            model_class = type(model).__name__
        return Manifest(
            written_by=manifest.written_by,
            model_class=model_class,
            weights=group_formats(formats),
            tied={names[h]: names[e] for h, e in manifest.tied.items() if h in self._packed},
            embedding_gain=manifest.embedding_gain,
            source=manifest.source,
            recipe=manifest.recipe,
        )


def _guard_placeholders(model: PreTrainedModel) -> None:
    """Offloaded ones are left plain, as accelerate makes them anew at every call."""
    for module in model.modules():
        is_packed = isinstance(module, PackedModule | SplitExperts)
        if is_packed and not any(tensor.is_meta for tensor in module.parameters(recurse=False)):
            module.guard()


def _check_inside(paths: list[Path], name_or_path: str) -> None:
    folder = Path(name_or_path) if Path(name_or_path).is_dir() else paths[0].parent
    for path in paths:
        # Links are not followed: the Hub's cache is made of them.
        absolute = Path(os.path.abspath(path))  # noqa: PTH100
        if not absolute.is_relative_to(os.path.abspath(folder)):  # noqa: PTH100
            raise CompressError(f"the checkpoint names {path}, outside its folder: don't use it")
