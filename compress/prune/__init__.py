"""Solvers that remove weights, units or experts."""
