"""Writing GGUF files one tensor at a time."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np

from compress.display import progress
from compress.exporters.gguf.tensors import Tensor

# The package would make the first signed, and the second a string.
VALUE_TYPES = {int: gguf.GGUFValueType.UINT32, bytes: gguf.GGUFValueType.ARRAY}


def write_file(
    path: Path,
    architecture: str,
    settings: dict[str, Any],
    tensors: Sequence[Tensor],
    split_bytes: int = 0,
) -> list[Path]:
    """Writes the file, which appears only once it is whole.

    Args:
        path: The file. Its parts, if it has several, are numbered as llama.cpp numbers them.
        architecture: llama.cpp's name for the kind of model.
        settings: The file's other entries, by their full keys.
        tensors: They are read in this order, and none is kept.
        split_bytes: The most that one part may take. With 0, there is one.

    Returns:
        The parts. llama.cpp is given the first.
    """
    if sum(tensor.nbytes for tensor in tensors) <= split_bytes:
        split_bytes = 0  # Or the package warns that it did not split.
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".compress-") as scratch:
        writer = gguf.GGUFWriter(Path(scratch, path.name), architecture, split_max_size=split_bytes)
        for key, value in settings.items():
            kind = VALUE_TYPES.get(type(value)) or gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        for tensor in tensors:
            dtype = np.dtype(np.uint8)
            writer.add_tensor_info(
                tensor.name, tensor.byte_shape, dtype, tensor.nbytes, tensor.type
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            with progress("Exporting", len(tensors)) as advance:
                for tensor in tensors:
                    writer.write_tensor_data(tensor.read().numpy())
                    advance(1)
        finally:
            writer.close()
        return [part.replace(path.with_name(part.name)) for part in sorted(Path(scratch).iterdir())]
