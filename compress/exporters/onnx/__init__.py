"""ONNX, for ONNX Runtime, in the folder that optimum and sentence-transformers load."""

import shutil
from pathlib import Path
from typing import ClassVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.checkpoint.output import Output
from compress.checkpoint.reader import ModelReader
from compress.checkpoint.report import CARD, sentence_class
from compress.errors import CompressError
from compress.exporters.card import Usage, export_card
from compress.exporters.exporter import Exporter, Formats
from compress.exporters.onnx.graph import write_graph
from compress.exporters.onnx.layers import Form
from compress.exporters.origin import Origin
from compress.formats import Format
from compress.models.source import hub, sentence
from compress.models.source.kinds import has_two_stacks, known_input_kind
from compress.models.source.model import Source
from compress.models.trace.structure import find_structure, projections
from compress.recipe.recipe import ONNX
from compress.util.extras import require
from compress.util.files import write_json

FILE = "model.onnx"
GRAPH_BYTES = 2000  # For each module, more than its nodes and their names take.


class Onnx(Exporter):
    name = ONNX
    schemes = ("W8A8", "W4A16", "W8A16", "W4A16_ASYM", "W8A16_ASYM", "W4A8")
    menu: ClassVar = [
        {"scheme": f"W{bits}A16", "group_size": size} for bits in (4, 8) for size in (32, 64, 128)
    ]

    def holds(self, format: Format) -> bool:
        return Form.of(format) is not None

    def check_model(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
    ) -> None:
        known_input_kind(model)
        if model.can_generate() or has_two_stacks(model):
            raise CompressError(
                f"the ONNX export has no decoders, and {type(model).__name__} has one: "
                "use --format dense"
            )

    def extra_bytes(self, source: Source) -> int:
        """The graph is in the file, and whatever is not a packed matrix is FP32."""
        model = source.model
        structure = find_structure(model)
        blocks = (model.get_submodule(name) for name in structure.blocks)
        matrices = {module for block in blocks for _, module in projections(block)}
        matrices |= {model.get_submodule(n) for n in (structure.embedding, structure.head) if n}
        plain = sum(
            parameter.numel()
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if not (module in matrices and name == "weight")
        )
        return GRAPH_BYTES * len(list(model.modules())) + (4 - source.dtype.itemsize) * plain

    def usage(self, location: str, loading_class: str | None = None) -> Usage:
        session = f"onnxruntime.InferenceSession({f'{location}/{FILE}'!r})"
        programs = {"ONNX Runtime": f"import onnxruntime\n\nsession = {session}"}
        if loading_class is None:
            return Usage("onnx", programs, language="python")
        programs[sentence.LIBRARY] = (
            f"from sentence_transformers import {loading_class}\n\n"
            f"model = {loading_class}({location!r}, backend='onnx')"
        )
        return Usage(sentence.LIBRARY, programs, language="python")

    def write(self, reader: ModelReader, packed: Formats, path: Path) -> Path:
        for module in ("onnx", "onnxscript"):
            require(module, ONNX, "--format onnx")
        output = Output(path)
        with output.claimed():
            for folder in reader.folders:
                output.check(folder, overwrite=None)
            reader.verify()
            output.check_space(reader.location.weight_bytes(), scratch=0)
            shutil.rmtree(output.work, ignore_errors=True)
            output.staged.mkdir(parents=True)
            try:
                self._fill(reader, packed, output.staged)
            except BaseException:  # An export doesn't resume, so its parts are of no use.
                shutil.rmtree(output.work, ignore_errors=True)
                raise
            output.publish()
        return output.path

    def _fill(self, reader: ModelReader, packed: Formats, folder: Path) -> None:
        write_graph(reader, packed, folder / FILE)
        nbytes = sum(file.stat().st_size for file in folder.iterdir())
        reader.write_companions(folder)
        usage = self.usage(".", sentence_class(reader.folders))
        card = export_card(Origin.of(reader), self.name, usage, nbytes)
        (folder / CARD).write_text(card, encoding="utf-8")
        config = {key: value for key, value in reader.config().items() if key != "torch_dtype"}
        write_json(folder / hub.CONFIG, config | {"dtype": "float32"})
