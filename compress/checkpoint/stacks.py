"""Loading only as many of a BitStack checkpoint's levels as fit in a size."""

from compress.checkpoint.manifest import Manifest, group_formats
from compress.decompose.bitstack import levels_within
from compress.display import size
from compress.errors import CompressError
from compress.formats import Format, Stack, Transformed
from compress.models.source.shards import Shards


def cut_to_size(manifest: Manifest, shards: Shards, max_size: int) -> Manifest:
    """The manifest of the levels that fit in `max_size` bytes. The others are listed as unused."""
    formats = dict(manifest.formats)
    stacks = {
        name: leaf
        for name, format in formats.items()
        if isinstance(leaf := format.inner if isinstance(format, Transformed) else format, Stack)
    }
    whole = sum(spec.nbytes for spec in shards.specs.values())
    if max_size >= whole:
        return manifest
    least = whole - sum(stack.nbytes - stack.first(1).nbytes for stack in stacks.values())
    if not stacks:
        raise CompressError(
            f"the checkpoint has the one size of {size(whole)}: "
            "for others, use --method bitstack or --method nested"
        )
    if max_size < least:
        raise CompressError(
            f"the smallest stack takes {size(least)} ({least:,} bytes): raise max_size"
        )
    kept = levels_within(stacks, max_size - least)
    left_out = [
        f"{name}.{key}"
        for name, stack in stacks.items()
        for key in stack.specs().keys() - kept[name].specs().keys()
    ]
    unused = manifest.unused_tensors + left_out
    formats |= {name: _around(formats[name], stack) for name, stack in kept.items()}
    return manifest.model_copy(update={"weights": group_formats(formats), "unused_tensors": unused})


def _around(format: Format, stack: Stack) -> Format:
    """The format with another stack in it."""
    return format.model_copy(update={"inner": stack}) if isinstance(format, Transformed) else stack
