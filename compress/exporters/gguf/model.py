"""A checkpoint as the contents of its GGUF files."""

from collections.abc import Mapping
from pathlib import Path

from compress.checkpoint.loading import load_tokenizer
from compress.checkpoint.reader import ModelReader
from compress.display import log
from compress.exporters.gguf.architecture import Architecture
from compress.exporters.gguf.decoder import DecoderTensors
from compress.exporters.gguf.metadata import end_settings, general_settings
from compress.exporters.gguf.ollama import OllamaSettings
from compress.exporters.gguf.projector import Projector
from compress.exporters.gguf.vocabulary import tokenizer_caveats, vocabulary
from compress.exporters.gguf.writing import write_file
from compress.exporters.origin import Origin
from compress.formats import Format
from compress.models.source.chat import ChatSettings


class GgufModel:
    """All that goes into the files. No weight is read before its turn to be written.

    Attributes:
        origin: What the files say of the original.
        projector: The vision tower, if there is one that can be exported.
        ollama: What Ollama needs beside them.
    """

    def __init__(self, reader: ModelReader, packed: Mapping[str, Format]) -> None:
        tokenizer = load_tokenizer(reader.location, reader.trust_remote_code)
        self._architecture = architecture = Architecture(reader.skeleton)
        self._tensors = list(DecoderTensors(architecture, reader, packed))
        self.projector = Projector.of(reader)
        config = reader.skeleton.config
        if getattr(config, "vision_config", None) and not self.projector:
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
