"""Lossless coding of stored tensors, and the quantizer that leaves the bits to it."""

from compress.entropy import ecq  # noqa: F401  (registers its methods)
