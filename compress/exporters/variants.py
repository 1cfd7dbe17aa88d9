"""What a quantizing step becomes for one matrix: in a mix, or for another engine."""

from collections.abc import Mapping

from compress.formats import Integer, KQuant
from compress.formats.k_quants import BLOCK
from compress.recipe import Quantize, find_scheme
from compress.recipe.mixes import places
from compress.recipe.recipe import GGUF
from compress.recipe.schemes import PER_CHANNEL

GGUF_ENDS = {4: "IQ4_NL", 6: "Q6_K", 8: "Q8_0"}  # For the embedding and the head, by their bits.
IN_SMALL_BLOCKS = {4: "IQ4_NL", 5: "Q5_0", 6: "Q8_0"}  # What stands in for a K type, by its bits.


def varied(
    steps: Mapping[str, Quantize],
    shapes: Mapping[str, tuple[int, int]],
    blocks: list[str],
    export_to: str | None,
    runs: Mapping[str, int],
) -> dict[str, Quantize]:
    """Returns each matrix's variant of its step. Matrices with the same variant share one step.

    `runs` has the matrices whose columns the export reorders, with the width of what stays whole.
    """
    mixes = {name: mix for name, step in steps.items() if (mix := find_scheme(step.scheme).mix)}
    placed = places(shapes, blocks) if mixes else {}
    found, copies = {}, dict[object, Quantize]()
    for name, step in steps.items():
        rows, columns = shapes[name]
        changes: dict[str, object] = {}
        if export_to == GGUF and runs.get(name, columns) % 32:  # No type has smaller blocks.
            continue
        if name in mixes and name in placed and (scheme := mixes[name](placed[name])):
            changes = {"scheme": scheme, "group_size": None}
        elif export_to and step.group_size is None and find_scheme(step.scheme).grouped:
            leaf = step.layout(rows, columns).leaf
            if isinstance(leaf, Integer) and (export_to == GGUF or columns % leaf.group_size):
                changes = {"group_size": 32 if export_to == GGUF else PER_CHANNEL}
        if runs.get(name, 0) % BLOCK:
            leaf = step.model_copy(update=changes).layout(rows, columns).leaf
            if isinstance(leaf, KQuant):
                changes = {"scheme": IN_SMALL_BLOCKS[max(4, leaf.bits)], "group_size": None}
        key = id(step), *changes.items()
        found[name] = copies.setdefault(key, step.model_copy(update=changes) if changes else step)
    return found
