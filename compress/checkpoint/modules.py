"""Giving a model the empty packed modules that a manifest describes."""

from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel

from compress.checkpoint.manifest import Manifest
from compress.errors import CompressError
from compress.models.modules.experts import can_split, split_experts
from compress.models.modules.matrices import packed_like
from compress.models.modules.packed import (
    PackedEmbedding,
    PackedModule,
    PackedProjection,
)
from compress.models.trace.structure import is_projection, matrix_of

TEXT_HALF = "language_model"


def place_packed_modules(
    model: PreTrainedModel, manifest: Manifest, stored_name: "Naming"
) -> dict[str, PackedModule]:
    """Swaps in empty packed modules, and returns them by their names in the checkpoint."""
    formats = manifest.formats
    owners = {name.rsplit(".", 2)[0] for name in formats}
    mixtures = {stored_name(name): name for name, m in model.named_modules() if can_split(m)}
    for stored in owners & mixtures.keys():
        split_experts(model, mixtures[stored])

    found = {stored_name(name): (name, module) for name, module in model.named_modules()}
    placed: dict[str, PackedModule] = {}
    for stored in [*formats, *manifest.tied]:
        format = formats.get(manifest.tied.get(stored, stored))
        name, module = found.get(stored, ("", None))
        if module is None and stored_name.is_another_class:
            continue
        if (
            format is None
            or module is None
            or _matrix_shape(module) != (format.rows, format.columns)
        ):
            raise CompressError(
                f"the checkpoint's format for {stored} does not fit the model: "
                "restore its config.json"
            )
        dtype, tied_to = module.weight.dtype, placed.get(manifest.tied.get(stored, ""))
        if isinstance(module, nn.Embedding):
            placed[stored] = PackedEmbedding(format, dtype, manifest.embedding_gain, tied_to)
        elif stored.rsplit(".", 2)[0] in mixtures:
            placed[stored] = PackedProjection(format, dtype)
        else:
            placed[stored] = packed_like(module, format, dtype, tied_to)
        model.set_submodule(name, placed[stored])
    return placed


class Naming:
    """Gives a tensor's or a module's name in the checkpoint, from its name in the model.

    The two differ if the user asks for the model with another head, with none, or without the
    towers of a vision-language model.

    Attributes:
        is_another_class: Whether the model is not of the class that was saved.
        is_text_half: Whether it is the language model alone of one that was saved with towers.
    """

    def __init__(self, model: PreTrainedModel, manifest: Manifest, stored: Iterable[str]) -> None:
        """`stored` are the names of the checkpoint's tensors."""
        names = set(stored).difference(manifest.unused_tensors)
        saved = manifest.model_class
        self._prefix = f"{model.base_model_prefix}."
        self.is_another_class = type(model).__name__ != saved if saved else not model.can_generate()
        self._is_base = model.base_model is model
        self._was_base = not any(name.startswith(self._prefix) for name in names)
        self.is_text_half = not hasattr(model.base_model, TEXT_HALF) and any(
            name.startswith(f"{self._prefix}{TEXT_HALF}.") for name in names
        )

    def __call__(self, name: str) -> str:
        if self.is_another_class and self._is_base != self._was_base:
            name = self._prefix + name if self._is_base else name.removeprefix(self._prefix)
        if self.is_text_half and name.startswith(self._prefix):
            return f"{self._prefix}{TEXT_HALF}.{name.removeprefix(self._prefix)}"
        return name

    def is_stored(self, name: str) -> bool:
        """Another class has a new head, and may have a pooler that was not saved."""
        in_body = self._is_base or name.startswith(self._prefix)
        return not self.is_another_class or (in_body and "pooler." not in name)


def _matrix_shape(module: nn.Module) -> tuple[int, ...] | None:
    if isinstance(module, nn.Embedding) or is_projection(module):
        return tuple(matrix_of(module).shape)
    return None
