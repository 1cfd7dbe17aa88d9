"""A checkpoint as the contents of its GGUF files."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from compress.checkpoint.loading import load_tokenizer
from compress.checkpoint.reader import ModelReader
from compress.display import log
from compress.exporters.gguf.architecture import Architecture
from compress.exporters.gguf.decoder import DecoderTensors
from compress.exporters.gguf.draft import SHARED, draft_tensors
from compress.exporters.gguf.metadata import end_settings, general_settings
from compress.exporters.gguf.ollama import OllamaSettings
from compress.exporters.gguf.projector import Projector
from compress.exporters.gguf.tensors import Tensor
from compress.exporters.gguf.vocabulary import tokenizer_caveats, vocabulary
from compress.exporters.gguf.writing import write_file
from compress.exporters.origin import Origin
from compress.formats import Format
from compress.models.source.chat import ChatSettings

# What the names of a vision tower's and a draft head's files start with. llama.cpp finds them by
# that on the Hub. Each has the flags that load it.
PROJECTOR, DRAFT = "mmproj-", "mtp-"
FLAGS = {PROJECTOR: "--mmproj", DRAFT: "--spec-type draft-mtp -md"}


@dataclass(frozen=True)
class Companion:
    """A further file that llama.cpp loads beside the language model.

    Attributes:
        prefix: What its name starts with.
        tensors: Its tensors.
        write: Writes it to a path.
    """

    prefix: str
    tensors: list[Tensor]
    write: Callable[[Path], object]

    @property
    def type(self) -> str:
        """The type of its blocks' matrices, such as "BF16"."""
        return next(
            tensor.type.name
            for tensor in self.tensors
            if ".ffn_up" in tensor.name and tensor.name.endswith(".weight")
        )


class GgufModel:
    """All that goes into the files. No weight is read before its turn to be written.

    Attributes:
        origin: What the files say of the original.
        ollama: What Ollama needs beside them.
        flags: What llama-server needs for such a model.
    """

    flags = ""

    def __init__(self, reader: ModelReader, packed: Mapping[str, Format]) -> None:
        tokenizer = load_tokenizer(reader.location, reader.trust_remote_code)
        self._architecture = architecture = Architecture(reader.skeleton)
        self._tensors = list(DecoderTensors(architecture, reader, packed))
        self._projector = Projector.of(reader)
        self._draft = list(draft_tensors(architecture, reader))
        config = reader.skeleton.config
        if getattr(config, "vision_config", None) and not self._projector:
            log.warning("The vision tower is not exported, so the model will take no images.")
        if getattr(config, "audio_config", None):
            log.warning("The audio tower is not exported, so the model will take no sound.")
        for caveat in architecture.caveats + tokenizer_caveats(tokenizer):
            log.warning(caveat)

        size = architecture.config.vocab_size
        stated = [
            i for f in reader.folders for i in ChatSettings.of_folder(f, tokenizer).end_tokens
        ]
        ends = [index for index in dict.fromkeys(stated) if index < min(size, len(tokenizer))]
        stops = tokenizer.convert_ids_to_tokens(ends)
        self.origin = Origin.of(reader)
        self.ollama = OllamaSettings.of(tokenizer, architecture.name, stops, self.origin.sampling)
        self._settings = {f"{architecture.name}.{k}": v for k, v in architecture.settings.items()}
        self._settings |= vocabulary(tokenizer, size, architecture.name) | end_settings(ends, stops)

    @property
    def nbytes(self) -> int:
        """The size of the tensors."""
        return sum(tensor.nbytes for tensor in self._tensors)

    def write(self, path: Path, split_bytes: int = 0) -> list[Path]:
        """Writes the language model, in parts of at most `split_bytes` if that is not 0."""
        settings = general_settings(self.origin, path.stem, self._tensors) | self._settings
        return write_file(path, self._architecture.name, settings, self._tensors, split_bytes)

    def companions(self) -> Iterator[Companion]:
        """The vision tower and the draft head, if the model has them."""
        if self._projector:
            yield Companion(PROJECTOR, self._projector.tensors, self._projector.write)
        if self._draft:
            tensors = [tensor for tensor in self._tensors if tensor.name in SHARED] + self._draft
            yield Companion(DRAFT, tensors, partial(self._write_draft, tensors))

    def _write_draft(self, tensors: list[Tensor], path: Path) -> None:
        name, blocks = self._architecture.name, len(self._architecture.spec.blocks)
        settings = general_settings(self.origin, path.stem, tensors) | self._settings
        settings |= {f"{name}.block_count": blocks + 1, f"{name}.nextn_predict_layers": 1}
        write_file(path, name, settings, tensors)
