"""The C++ kernels, where they were built."""

from functools import cache

from compress.display import log
from compress.formats import Format, Masked, Node, Weight
from compress.kernels.base import Kernel, has_kernels
from compress.kernels.cpu.extension import native
from compress.kernels.cpu.integer import IntegerKernel, TernaryKernel
from compress.kernels.cpu.nodes import native_kernel

__all__ = ["instruction_set", "native", "path_of", "prepare"]


def instruction_set() -> str | None:
    return None if native is None else str(native.current_isa())


def path_of(format: Format) -> str:
    """The arithmetic that most of a format's product is done in."""
    if native is None or not has_kernels(format):
        return "reference"
    if isinstance(format, Node) and not isinstance(format, Masked):
        return path_of(next(iter(format.parts.values())))
    is_integer = type(format) in (*IntegerKernel.formats, *TernaryKernel.formats)
    return "integers" if is_integer else "floats"


def prepare(weight: Weight) -> Kernel | None:
    if native is None:
        _say_that_kernels_are_missing()
        return None
    return native_kernel(weight) if has_kernels(weight.format) else None


@cache
def _say_that_kernels_are_missing() -> None:
    log.warning(
        "The CPU kernels were not built, so compressed models run on the slow reference path. "
        "Install GCC or Clang, then reinstall compress-toolkit."
    )
