"""One function for each family of models, which says what it is made of.

A family that is listed here runs on the native CPU step and in a CUDA graph, and one that gives a
`Gguf` can be exported to llama.cpp. Families are listed, not guessed, because the short comparison
at load can't see what one does at long range. Any other family still compresses, and runs eagerly.
"""

from compress.arch.families import dense, gemma, hybrids, mixtures
from compress.arch.families.registry import FAMILIES, describe, is_listed

__all__ = ["FAMILIES", "dense", "describe", "gemma", "hybrids", "is_listed", "mixtures"]
