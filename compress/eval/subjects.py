"""The models that can be evaluated: folders, Hub names, GGUF files and models in memory."""

import os
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors, hf_hub_download
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from compress.checkpoint.caches import is_ordinary
from compress.checkpoint.loading import load_any, use_layercast
from compress.checkpoint.manifest import QUANT_METHOD, Manifest, find_manifest
from compress.checkpoint.report import REPORT, Report
from compress.checkpoint.source import open_weights
from compress.errors import CompressError, first_line
from compress.eval import live
from compress.models.source import hub
from compress.models.source.config import QUANTIZATION, read_config
from compress.models.source.kinds import class_of, continues_text
from compress.models.source.live import unwrap_model
from compress.models.source.sentence import is_sentence_model, saved_apart
from compress.models.source.shards import Shards
from compress.models.source.skeleton import build_skeleton
from compress.models.source.tokenizer import find_tokenizer
from compress.util.extras import require

Name = str | os.PathLike[str]
Model = Name | nn.Module
PLAIN, GGUF, COMPRESSED_TENSORS = "plain", "gguf", "compressed-tensors"


class Subject(ABC):
    """A model to score, which is loaded only when it is needed."""

    name: str
    kind: str  # PLAIN, GGUF, or the model's quant_method.
    location: hub.Location | None  # For a model in memory, where it was loaded from.
    trust_remote_code: bool

    @property
    @abstractmethod
    def weight_bytes(self) -> int: ...

    @abstractmethod
    def config(self) -> PreTrainedConfig: ...

    @abstractmethod
    def continues_text(self) -> bool:
        """Whether it is a causal language model."""

    @abstractmethod
    def load(self, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
        """A model that the caller may change. With no `dtype`, it has the stored one."""

    @abstractmethod
    def is_same(self, other: "Subject") -> bool:
        """Whether both stand for the very same files or object."""

    @property
    def manifest(self) -> Manifest | None:
        """The manifest of the checkpoint, or of an adapter's base."""
        if self.location is None or self.kind not in (QUANT_METHOD, PLAIN):
            return None
        return find_manifest((self.location.base or self.location).folder)

    @property
    def stored_kv(self) -> str | None:
        return self.manifest.recipe.get("kv") if self.manifest else None

    def cache_spec(self, asked: str | None) -> str | None:
        """The quantized KV cache that it is to run with, if any."""
        return None if is_ordinary(asked) else asked or self.stored_kv

    @property
    def is_expanded(self) -> bool:
        """Whether transformers unpacks its weights, so that it loses its own engine's speed."""
        return self.kind in (GGUF, COMPRESSED_TENSORS)

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return find_tokenizer(self.location, self.trust_remote_code) if self.location else None

    def layer_errors(self) -> dict[str, float]:
        """The relative error of each layer, as the run that made the checkpoint recorded it."""
        if self.kind != QUANT_METHOD or self.location is None:
            return {}
        with suppress(OSError, ValueError, errors.HfHubHTTPError):
            if self.location.name:
                hf_hub_download(self.location.name, REPORT, revision=self.location.commit)
            report = Report.model_validate(hub.read_json(self.location.folder / REPORT))
            return {layer.name: layer.error for layer in report.layers}
        return {}


@dataclass
class LiveSubject(Subject):
    """A model in memory, as it stands."""

    name: str
    kind: str
    location: hub.Location | None
    trust_remote_code: bool
    model: PreTrainedModel

    @property
    def weight_bytes(self) -> int:
        return live.weight_bytes(self.model)

    def config(self) -> PreTrainedConfig:
        return self.model.config

    def continues_text(self) -> bool:
        return continues_text(self.model)

    def load(self, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
        return live.working_copy(self.model, dtype, device)

    def is_same(self, other: Subject) -> bool:
        return isinstance(other, LiveSubject) and other.model is self.model


@dataclass
class StoredSubject(Subject):
    """A folder, an adapter on its base, or a GGUF file."""

    name: str
    kind: str
    location: hub.Location
    trust_remote_code: bool
    files: list[Path]  # Of the weights.
    layercast: bool = False

    @property
    def path(self) -> Path:
        return (self.files[0] if self.kind == GGUF else self.location.folder).absolute()

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def is_same(self, other: Subject) -> bool:
        if not isinstance(other, StoredSubject) or not other.path.samefile(self.path):
            return False
        return (other.location.base, other.layercast) == (self.location.base, self.layercast)

    @cached_property
    def _adapted(self) -> PreTrainedModel:
        """An adapter's model without weights. Its class and vocabulary may not be the base's."""
        return open_weights(self.location, self.trust_remote_code).model

    def config(self) -> PreTrainedConfig:
        if self.kind == GGUF:
            return self._from_gguf(transformers.AutoConfig)
        if self.location.base is not None:
            return self._adapted.config
        return read_config(self.location, self.trust_remote_code)

    def continues_text(self) -> bool:
        with suppress(CompressError):  # Scoring will name a model that can't be read.
            if self.location.base is not None:
                return continues_text(self._adapted)
            if self.kind != GGUF and (cls := class_of(config := self.config())):
                return continues_text(build_skeleton(config, cls=cls))
        return True

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        if self.kind == GGUF:
            return self._from_gguf(transformers.AutoTokenizer)
        return super().tokenizer()

    def load(self, dtype: torch.dtype | None, device: torch.device) -> PreTrainedModel:
        if self.layercast:
            use_layercast(model := load_any(self.location, None, device, self.trust_remote_code))
            return model
        if self.kind != GGUF:
            return load_any(self.location, dtype, device, self.trust_remote_code)
        options: dict[str, Any] = {"dtype": dtype or torch.float32, "device_map": device}
        # Otherwise transformers may fetch kernels from the Hub.
        options["quantization_config"] = transformers.GgufConfig(dequantize=True)
        return self._from_gguf(transformers.AutoModelForCausalLM, **options)

    def _from_gguf(self, loader: Any, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.path.parent, gguf_file=self.path.name, **options)
        except Exception as error:  # A damaged file can fail anywhere in the parser.
            raise CompressError(
                f"transformers cannot read {self.name} ({first_line(error)}): "
                "fetch it again, or upgrade transformers"
            ) from error


def open_subject(
    model: Model | hub.Location, trust_remote_code: bool, base: Name | None = None
) -> Subject:
    """Finds a model and checks its files, without loading its weights."""
    if is_sentence_model(model):
        folder = saved_apart(model)
        subject = replace(open_stored(folder.name, trust_remote_code), name=name_of(model))
        weakref.finalize(subject, folder.cleanup)
        return subject
    if isinstance(model, nn.Module):
        return _open_live(unwrap_model(model), name_of(model), trust_remote_code)
    return open_stored(model, trust_remote_code, base)


def cast_by_layer(subject: Subject) -> Subject:
    """The subject as `layercast` loads it."""
    if not isinstance(subject, StoredSubject) or subject.is_expanded:
        raise CompressError(f"--layercast takes a folder or a Hub name, and not {subject.name}")
    return replace(subject, layercast=True)


def name_of(model: object) -> str:
    """What a report calls the model."""
    if isinstance(model, nn.Module):
        return f"{getattr(model, 'name_or_path', None) or type(model).__name__} (in memory)"
    return str(model)[:1000]


def _open_live(model: PreTrainedModel, name: str, trust_remote_code: bool) -> LiveSubject:
    stored = getattr(model.config, "quantization_config", None)
    method = dict(stored).get("quant_method") if stored else PLAIN
    location = None
    if model.name_or_path:
        # The folder may be gone. It only leads to the tokenizer and the original.
        with suppress(CompressError):
            location = hub.locate(
                model.name_or_path, getattr(model.config, "_commit_hash", None), weights=False
            )
    return LiveSubject(
        name, getattr(method, "value", str(method)), location, trust_remote_code, model
    )


def open_stored(
    model: Name | hub.Location, trust_remote_code: bool, base: Name | None = None
) -> StoredSubject:
    """`base` takes the place of the one that an adapter names."""
    if not isinstance(model, hub.Location):
        if not isinstance(model, str | os.PathLike):
            raise CompressError(
                f"a {type(model).__name__} is no model: give a folder or a Hub name"
            )
        path = Path(model).expanduser()
        if path.suffix.lower() == ".gguf" and not path.is_dir():
            if not path.is_file():
                raise CompressError(f"the file {path} does not exist: check the path")
            return StoredSubject(
                str(path), GGUF, hub.Location(path.parent), trust_remote_code, [path]
            )
        model = hub.locate(model, base=base, code=trust_remote_code)
    config = hub.read_json((model.base or model).folder / hub.CONFIG)
    stored = config.get(QUANTIZATION) or (config.get("text_config") or {}).get(QUANTIZATION)
    kind = str(stored.get("quant_method")) if isinstance(stored, dict) else PLAIN
    if kind == COMPRESSED_TENSORS:
        require("compressed_tensors", COMPRESSED_TENSORS, str(model))
    files = model.weight_files()
    Shards.open(files)  # Names a missing or truncated file.
    return StoredSubject(str(model), kind, model, trust_remote_code, files)
