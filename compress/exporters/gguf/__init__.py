"""GGUF, which llama.cpp and Ollama load."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.checkpoint.output import Output
from compress.checkpoint.reader import ModelReader
from compress.checkpoint.report import CARD
from compress.errors import CompressError
from compress.exporters.card import Usage, export_card
from compress.exporters.exporter import Exporter, Formats
from compress.exporters.gguf.architecture import Architecture
from compress.exporters.gguf.blocks import type_of
from compress.exporters.gguf.encoder import Bert, GgufEncoder, is_bert
from compress.exporters.gguf.layouts import pieces_of, reordered_columns, unquantized
from compress.exporters.gguf.model import DRAFT, FLAGS, GgufModel
from compress.exporters.gguf.ollama import is_quotable
from compress.exporters.gguf.vocabulary import vocabulary
from compress.formats import Activations, Dense, Format, KQuant
from compress.formats.k_quants import BLOCK
from compress.models.source.model import Source
from compress.recipe import Recipe
from compress.recipe.recipe import GGUF
from compress.util.files import write_json

MODELFILE = "Modelfile"
# The schemes that are one type each, and no mix.
TYPES = (
    "Q2_K",
    "Q3_K",
    "IQ3_S",
    "IQ4_XS",
    "Q4_K",
    "Q4_0",
    "IQ4_NL",
    "Q5_K",
    "Q5_0",
    "Q6_K",
    "Q8_0",
)
SETTINGS_BYTES = 4096  # More than all settings take, apart from the tokenizer's.


class Gguf(Exporter):
    name = GGUF
    released = ("Q2_K", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
    schemes = tuple(dict.fromkeys(("Q4_K_M", *released, *TYPES)))
    menu: ClassVar = [{"scheme": scheme} for scheme in TYPES]

    def holds(self, format: Format) -> bool:
        return type_of(format) is not None

    def engine_rounding(self, format: Format) -> Activations | None:
        """On a CPU, llama.cpp takes INT8, with one scale for each of the weight's blocks."""
        if isinstance(format, Dense):
            return None
        return Activations(type="int", group_size=BLOCK if isinstance(format, KQuant) else 32)

    def check_model(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
    ) -> None:
        _vocabulary(model, tokenizer)

    def plain_modules(self, model: PreTrainedModel, formats: Formats, is_planned: bool) -> set[str]:
        return Bert(model).exact if is_bert(model) else unquantized(Architecture(model).spec)

    def check_together(
        self, model: PreTrainedModel, packed: Formats, recipe: Recipe | None
    ) -> None:
        super().check_together(model, packed, recipe)
        for name, width in reordered_columns(model).items():
            if name in packed and width % (BLOCK if isinstance(packed[name], KQuant) else 32):
                raise CompressError(
                    f"llama.cpp reorders the columns of {name} in runs of {width}, which would "
                    f"cut through the blocks of {packed[name].label}: run with --export-to gguf"
                )

    def extra_bytes(self, source: Source) -> int:
        """The tokenizer is in the file, and vectors and routers are FP32."""
        model = source.model
        values: list[object] = []
        for value in _vocabulary(model, source.tokenizer).values():
            values += value if isinstance(value, list | bytes) else [value, ""]
        text = sum(8 + len(each.encode()) if isinstance(each, str) else 4 for each in values)
        if is_bert(model):
            exact = {f"{module}.weight" for module in Bert(model).exact}
        else:
            exact = {
                n for n, pieces in pieces_of(Architecture(model)).items() if pieces[0].is_exact
            }
        widened = sum(p.numel() for n, p in model.named_parameters() if p.ndim == 1 or n in exact)
        return SETTINGS_BYTES + text + 2 * widened

    def usage(self, location: str) -> Usage:
        commands = {
            "llama.cpp": f"llama-server -m {shlex.quote(location)}",
            "Ollama": f"ollama create my-model -f {MODELFILE}\nollama run my-model",
        }
        return Usage("gguf", commands)

    def write(self, reader: ModelReader, packed: Formats, path: Path) -> Path:
        """Writes the file, a Modelfile and a card. `path` is the file, or else a folder for it."""
        is_file = path.suffix.lower() == ".gguf" and not path.is_dir()
        file = path if is_file else path / "model.gguf"
        modelfile, card = (_beside(file, name) for name in (MODELFILE, CARD))
        if not is_quotable(file.name):
            raise CompressError(f"a Modelfile can't name {file.name!r}: choose a plainer name")
        output = Output(file)
        with output.claimed():
            _check_free((file, modelfile, card))
            for folder in reader.folders:
                output.check(folder, overwrite=None)
            reader.verify()
            model = (GgufEncoder if is_bert(reader.skeleton) else GgufModel)(reader, packed)
            others = {file.with_name(each.prefix + file.name): each for each in model.companions()}
            _check_free(others)
            tensors = [tensor for each in others.values() for tensor in each.tensors]
            output.check_space(model.nbytes + sum(tensor.nbytes for tensor in tensors), scratch=0)
            usage = self.usage(file.name)
            usage.commands["llama.cpp"] += model.flags
            for place, companion in others.items():
                companion.write(place)
                usage.commands["llama.cpp"] += _loading(place.name)
            model.write(file)
            modelfile.write_text(model.ollama.modelfile([file.name]), encoding="utf-8")
            ollama = usage.commands["Ollama"].replace(MODELFILE, shlex.quote(modelfile.name))
            usage.commands["Ollama"] = ollama
            text = export_card(model.origin, self.name, usage, file.stat().st_size)
            card.write_text(text, encoding="utf-8")
        return file.resolve()

    def released_name(self, name: str) -> str:
        return f"{name}.gguf"

    def write_released(
        self, reader: ModelReader, packed: Formats, folder: Path, name: str, split_bytes: int
    ) -> str:
        """The parts of a file that is split get a folder of their own, as is usual on the Hub."""
        reader.verify()
        model = GgufModel(reader, packed)
        place = folder / name if model.nbytes > split_bytes else folder
        first, *_ = model.write(place / self.released_name(name), split_bytes)
        return first.relative_to(folder).as_posix()

    def write_common(
        self, reader: ModelReader, packed: Formats, folder: Path, name: str, usual: str
    ) -> None:
        model = GgufModel(reader, packed)
        for each in model.companions():
            each.write(folder / f"{each.prefix}{name}-{each.type}.gguf")
        # Ollama reads a Modelfile on this machine, and `template` and `params` on the Hub.
        ollama = model.ollama
        if not _is_split(usual):
            (folder / MODELFILE).write_text(ollama.modelfile([usual]), encoding="utf-8")
        if ollama.template:
            (folder / "template").write_text(ollama.template, encoding="utf-8")
        write_json(folder / "params", ollama.parameters)

    def release_usage(self, path: str, label: str, repo: str | None, files: list[str]) -> Usage:
        usage = self.usage(path)
        if repo is not None and not label[0].isdigit():  # Both engines know files by their types.
            usage.commands["llama.cpp"] = f"llama-server -hf {repo}:{label}"
            usage.commands["Ollama"] = f"ollama run hf.co/{repo}:{label}"
        elif repo is not None:
            usage.commands["llama.cpp"] = f"llama-server -hf {repo} -hff {path}"
            usage.commands["Ollama"] = f"ollama run hf.co/{repo}:{path}"
        else:
            usage.commands["llama.cpp"] += "".join(map(_loading, files))
        if repo is not None and any(file.startswith(DRAFT) for file in files):
            usage.commands["llama.cpp"] += " --spec-type draft-mtp"
        if _is_split(path):  # Ollama takes no parts.
            del usage.commands["Ollama"]
        return usage


def _vocabulary(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
) -> dict[str, Any]:
    if is_bert(model):
        return Bert(model).vocabulary(tokenizer)
    architecture = Architecture(model)
    return vocabulary(tokenizer, architecture.config.vocab_size, architecture.name)


def _check_free(paths: Iterable[Path]) -> None:
    if taken := [path for path in paths if path.exists()]:
        raise CompressError(f"{taken[0]} exists: remove it, or choose another output")


def _loading(file: str) -> str:
    """The flags with which llama.cpp loads a file beside the model, if it is of such a kind."""
    kinds = (flags for prefix, flags in FLAGS.items() if file.startswith(prefix))
    return "".join(f" {flags} {shlex.quote(file)}" for flags in kinds)


def _is_split(path: str) -> bool:
    return "/" in path


def _beside(file: Path, name: str) -> Path:
    """A file of this name beside the other. If that is taken, it starts with the other's stem."""
    usual = file.with_name(name)
    return file.with_suffix(f".{name}") if usual.exists() else usual
