"""What a decoder is made of, as plain data that the runtime, the caches and the exporters read."""

from compress.arch.families import FAMILIES, describe, is_listed
from compress.arch.spec import DecoderSpec, Unsupported

__all__ = ["FAMILIES", "DecoderSpec", "Unsupported", "describe", "is_listed"]
