"""Checkpoints for other engines. An export only repacks: it never rounds a weight again."""

import os
from pathlib import Path

from compress.checkpoint.reader import CheckpointReader
from compress.errors import unknown
from compress.exporters.adapter import AdapterReader
from compress.exporters.compressed_tensors import CompressedTensors
from compress.exporters.exporter import Exporter
from compress.exporters.folder import write_dense
from compress.exporters.gguf import Gguf
from compress.exporters.mlx import Mlx
from compress.exporters.onnx import Onnx
from compress.models.source import hub
from compress.recipe.recipe import EXPORTS, engine_name

__all__ = ["EXPORTERS", "Exporter", "export"]

EXPORTERS: dict[str, Exporter] = {
    each.name: each for each in (CompressedTensors(), Gguf(), Mlx(), Onnx())
}


def export(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str,
    base: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Writes a checkpoint in a form that loads without compress, one tensor at a time.

    Args:
        model: The folder or Hub name of a checkpoint that `run` made, or of a PEFT adapter.
        output: A new or empty folder, or for GGUF also a new `.gguf` file.
        format: "dense" for an ordinary model, "compressed-tensors", "gguf", "mlx" or "onnx".
        base: For an adapter, a base to take the place of the one that it names.
        trust_remote_code: Whether to run Python code that comes with the model.

    Returns:
        The path of the folder or the GGUF file.

    Raises:
        CompressError: The format can't hold the checkpoint. The message has a command that works.
    """
    if (name := engine_name(format)) not in EXPORTS:
        raise unknown("format", format, EXPORTS)
    location = hub.locate(model, base=base, code=trust_remote_code)
    reader = (AdapterReader if location.base else CheckpointReader)(location, trust_remote_code)
    path = Path(output).expanduser()
    if exporter := EXPORTERS.get(name):
        return exporter.write(reader, exporter.checked(reader), path)
    return write_dense(reader, path)
