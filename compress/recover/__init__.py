"""Distilling a compressed model from its original."""
