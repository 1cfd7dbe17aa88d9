"""Quantized KV caches, which stay packed. Importing a method's file registers it."""

from compress.kv.cache import QuantizedKVCache
from compress.kv.factory import CacheFactory
from compress.kv.methods import (  # noqa: F401
    bfp,
    eight_bit,
    gemfilter,
    kivi,
    kvmerger,
    lowrank,
    mustafar,
    rotated,
    snapkv,
    tangram,
    triattention,
    turboesm,
    turboquant,
    window,
    xquant,
    zipvl,
)
from compress.kv.registry import CACHE_METHODS, CachePolicy, CacheQuantizer, register_cache
from compress.kv.spec import Spec

__all__ = [
    "CACHE_METHODS",
    "CacheFactory",
    "CachePolicy",
    "CacheQuantizer",
    "QuantizedKVCache",
    "Spec",
    "register_cache",
]
