"""Reading a checkpoint one tensor at a time, without loading its model."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.checkpoint.companions import copy_companions
from compress.checkpoint.config import without_manifest
from compress.checkpoint.manifest import Manifest, read_manifest
from compress.checkpoint.modules import Naming, place_packed_modules
from compress.checkpoint.verify import check_folder, check_tensors
from compress.formats import Dense, Format, TensorSpec, Weight
from compress.models.modules.experts import SplitExperts
from compress.models.modules.matrices import from_matrix, to_matrix
from compress.models.source import hub
from compress.models.source.chat import expose_template
from compress.models.source.config import read_config
from compress.models.source.kinds import class_named
from compress.models.source.shards import Shards
from compress.models.source.skeleton import build_skeleton, stored_names


class ModelReader(ABC):
    """A model that is read one tensor at a time. Nothing that it returns is kept.

    Attributes:
        location: The model's folder.
        trust_remote_code: Whether the model's own code may run.
        manifest: That of the checkpoint which holds the packed weights, if any.
        skeleton: The dense model, without weights. Tensors go by their names in it.
        formats: The format of each packed module, including a head that is tied to one.
        names: The dense model's tensors, without tied copies.
        unused: The tensors that the model's class ignores, such as a draft head.
    """

    location: hub.Location
    trust_remote_code: bool
    manifest: Manifest | None
    skeleton: PreTrainedModel
    formats: dict[str, Format]
    names: list[str]
    unused: list[str]

    @property
    def folders(self) -> list[Path]:
        """The folders that it is read from: with an adapter, its own and then its base's."""
        return [place.folder for place in (self.location, self.location.base) if place]

    @property
    def recipe(self) -> dict[str, Any]:
        """The recipe that made the packed weights. It is empty for an adapter on a plain base."""
        return self.manifest.recipe if self.manifest else {}

    @abstractmethod
    def verify(self) -> None:
        """Reads every file once, and raises if one is damaged."""

    @abstractmethod
    def weight(self, module: str) -> Weight:
        """The stored weight of one of the modules in `formats`."""

    @abstractmethod
    def spec(self, name: str) -> TensorSpec:
        """The shape and dtype that `tensor` would give."""

    @abstractmethod
    def tensor(self, name: str) -> torch.Tensor:
        """One of `names` or `unused`, decoded to the dtype that it had in the source."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The content of the dense model's config.json."""

    @abstractmethod
    def write_companions(self, folder: Path) -> None:
        """Puts the tokenizer, the licence and the like into another folder."""


class CheckpointReader(ModelReader):
    """Reads a checkpoint from its manifest and shards."""

    manifest: Manifest

    def __init__(self, location: hub.Location, trust_remote_code: bool = False) -> None:
        self.location = location
        self.trust_remote_code = trust_remote_code
        self.manifest = manifest = read_manifest(location.folder)
        self._shards = Shards.open(hub.shard_paths(location.folder))
        self._config = read_config(location, trust_remote_code)
        vars(self._config).pop("quantization_config", None)
        self.skeleton = self._build_skeleton()
        self.formats = manifest.formats
        self.names = stored_names(self.skeleton)
        self.unused = list(manifest.unused_tensors)

        # Placing the modules checks that the formats fit, and tells which experts are split.
        self._packed = self._build_skeleton()
        naming = Naming(self._packed, manifest, self._shards.specs)
        place_packed_modules(self._packed, manifest, naming)
        self.formats |= {head: self.formats[first] for head, first in manifest.tied.items()}
        ties = self.skeleton.all_tied_weights_keys
        self._saved_as = {first: copy for copy, first in ties.items() if copy in self._shards.specs}
        self._dense = self.skeleton.state_dict()
        self._check_tensors()

    def verify(self) -> None:
        check_folder(self.location.folder)

    def weight(self, module: str) -> Weight:
        module = self.manifest.tied.get(module, module)
        format = self.formats[module]
        tensors = self._shards.read(f"{module}.{key}" for key in format.specs())
        weight = Weight(format, {key: tensors[f"{module}.{key}"] for key in format.specs()})
        weight.check(module)
        return weight

    def spec(self, name: str) -> TensorSpec:
        stored = self._shards.specs[self._stored_name(name)]
        shape = self._dense[name].shape if name in self._dense else stored.shape
        return TensorSpec(tuple(shape), stored.dtype)

    def tensor(self, name: str) -> torch.Tensor:
        if not self._is_placeholder(name):
            return self._read(name)
        owner, _, leaf = name.rpartition(".")
        spec = self.spec(name)
        dense = torch.empty(spec.shape, dtype=spec.dtype)
        experts = self._packed.get_submodule(owner)
        if isinstance(experts, SplitExperts):
            for index, matrix in enumerate(dense.mT if experts.is_transposed else dense):
                self._decode(f"{owner}.{experts.side_of(leaf)}.{index}", matrix)
            return dense
        module = self.skeleton.get_submodule(owner)
        self._decode(owner, matrix := to_matrix(module, dense))
        return from_matrix(module, matrix)

    def config(self) -> dict[str, Any]:
        return without_manifest(hub.read_json(self.location.folder / hub.CONFIG))

    def write_companions(self, folder: Path) -> None:
        copy_companions(self.location.folder, folder, self.trust_remote_code)
        expose_template(folder)

    def _decode(self, module: str, matrix: torch.Tensor) -> None:
        """Fills `matrix` by slabs, so that the FP32 temporaries stay small."""
        if module not in self.formats:  # An expert that was left as it is.
            matrix.copy_(self._read(f"{module}.weight"))
            return
        weight = self.weight(module)
        if isinstance(weight.format, Dense):  # Bit for bit, where the dtype is the same.
            matrix.copy_(weight.tensors["values"])
            return
        for rows in weight.format.slabs():
            matrix[rows] = weight.take(rows).decode()

    def _is_placeholder(self, name: str) -> bool:
        """Whether the file has an empty tensor here, and the values are in packed modules."""
        if name not in self._dense:
            return False
        owner, _, leaf = name.rpartition(".")
        module = self._packed.get_submodule(owner)
        if isinstance(module, SplitExperts):
            return module.side_of(leaf) is not None
        return leaf == "weight" and owner in self.formats

    def _read(self, name: str) -> torch.Tensor:
        (tensor,) = self._shards.read([self._stored_name(name)]).values()
        return tensor

    def _stored_name(self, name: str) -> str:
        """Of tensors that are tied, any one may have been saved."""
        return name if name in self._shards.specs else self._saved_as.get(name, name)

    def _build_skeleton(self) -> PreTrainedModel:
        model_class = class_named(self.manifest.model_class)
        return build_skeleton(self._config, self.trust_remote_code, model_class)

    def _check_tensors(self) -> None:
        packed = {
            f"{module}.{key}": spec
            for module, format in self.manifest.formats.items()
            for key, spec in format.specs().items()
        }
        tensors = self._packed.state_dict()
        tied = self._dense.keys() - set(self.names)
        expected = {
            self._stored_name(name): TensorSpec(tuple(tensor.shape), tensor.dtype)
            for name, tensor in tensors.items()
            if name not in tied
        }
        check_tensors(self._shards, expected | packed, exact=set(packed))
        self.unused = [name for name in self.unused if name in self._shards.specs]
