"""The size of a checkpoint, by arithmetic on its parts."""

from dataclasses import dataclass

from compress.checkpoint.shards import shard_size
from compress.exporters import Exporter
from compress.pipeline.plan.assign import Assignment
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.parts import Part, lay_out

CODED_HEADERS = 330  # In bytes: the entries of the three more tensors that a coded grid can have.


@dataclass(frozen=True)
class Sizes:
    """Entropy coding can only lower those on disk.

    Attributes:
        weight_bytes: Of the shards on disk, with their headers.
        resident_bytes: Of the weights in memory.
        bits_per_weight: On disk, over the blocks' projections.
        stored: The bytes of each compressed matrix on disk.
    """

    weight_bytes: int
    resident_bytes: int
    bits_per_weight: float
    stored: dict[str, int]


def size_of(index: ModelIndex, assignment: Assignment) -> Sizes:
    """The sizes that an assignment would give."""
    return size_of_parts(index, lay_out(index, assignment))


def exported_size_of(index: ModelIndex, assignment: Assignment, exporter: Exporter) -> Sizes:
    """The same, with the matrices as large as the export makes them."""
    parts = lay_out(index, assignment)
    sizes = size_of_parts(index, parts)
    added = {
        name: exporter.added_bytes(format, index.matrix(name).dtype)
        for part in parts
        for name, format in part.formats.items()
    }
    in_blocks = sum(added.get(name, 0) for name in index.projections)
    return Sizes(
        sizes.weight_bytes + sum(added.values()),
        sizes.resident_bytes + sum(added.values()),
        sizes.bits_per_weight + index.bits_per_weight(in_blocks),
        {name: nbytes + added[name] for name, nbytes in sizes.stored.items()},
    )


def size_of_parts(index: ModelIndex, parts: list[Part]) -> Sizes:
    on_disk = resident = 0
    stored = {}
    for part in parts:
        on_disk += shard_size(part.specs)
        resident += sum(spec.nbytes for spec in part.plain.values())
        for name, format in part.formats.items():
            resident += format.resident_bytes
            stored[name] = format.nbytes
            layout = part.layouts[name]
            if layout.is_bound and layout.coded_bits:
                stored[name] = int(layout.coded_bits * format.size / 8)
                on_disk -= format.nbytes - stored[name] - 3 * len(name) - CODED_HEADERS
    in_blocks = sum(stored.get(name, spec.nbytes) for name, spec in index.projections.items())
    return Sizes(on_disk, resident, index.bits_per_weight(in_blocks), stored)
