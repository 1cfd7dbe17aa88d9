"""What a quantizing step becomes for one matrix: in a mix, or for another engine."""

from collections.abc import Mapping

import torch

from compress.formats import Integer
from compress.recipe import Quantize, find_scheme
from compress.recipe.recipe import GGUF
from compress.recipe.schemes import BY_ROW

SENSITIVE = (".v_proj", ".down_proj")


def varied(
    steps: Mapping[str, Quantize],
    shapes: Mapping[str, torch.Size],
    blocks: list[str],
    engine: str | None,
) -> dict[str, Quantize]:
    """Matrices that had one step and take one variant still share it."""
    wide = tuple(f"{name}." for i, name in enumerate(blocks) if _takes_more_bits(i, len(blocks)))
    found, copies = {}, dict[object, Quantize]()
    for name, step in steps.items():
        rows, columns = shapes[name]
        changes: dict[str, object] = {}
        if engine == GGUF and columns % 32:  # No type has smaller blocks.
            continue
        if (wider := find_scheme(step.scheme).wider) and name.startswith(wide):
            changes = {"scheme": wider, "group_size": None} if name.endswith(SENSITIVE) else {}
        elif engine and step.group_size is None and find_scheme(step.scheme).grouped:
            leaf = step.layout(rows, columns).leaf
            if isinstance(leaf, Integer) and (engine == GGUF or columns % leaf.group_size):
                changes = {"group_size": 32 if engine == GGUF else BY_ROW}
        key = id(step), *changes.items()
        found[name] = copies.setdefault(key, step.model_copy(update=changes) if changes else step)
    return found


def _takes_more_bits(block: int, count: int) -> bool:
    """llama.cpp's choice: the first and last eighths of the blocks, and every third between."""
    return block < count // 8 or block >= 7 * count // 8 or (block - count // 8) % 3 == 2
