"""Solvers that store a matrix as factors."""

from compress.decompose import bitstack  # noqa: F401  (registers its method)
