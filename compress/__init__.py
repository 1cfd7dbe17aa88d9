"""Make a Hugging Face model smaller and faster.

The names here are the public interface. Importing the package also lets `from_pretrained` and
`pipeline` open its checkpoints.
"""

from compress.util.collector import without_collections

# Collections would take a quarter of the time that torch and transformers need to import.
with without_collections():
    from compress.checkpoint.caches import make_cache
    from compress.checkpoint.inspect import inspect
    from compress.checkpoint.loading import load
    from compress.errors import CompressError
    from compress.eval.compare import compare
    from compress.eval.evaluate import evaluate
    from compress.eval.speed import bench
    from compress.exporters import export
    from compress.formats import Format, Grid, TensorSpec, Weight, register_format
    from compress.kernels import Kernel, register_kernel
    from compress.kv import CachePolicy, CacheQuantizer, register_cache
    from compress.pipeline.api import run
    from compress.pipeline.publish import VERSION
    from compress.publishing.api import release
    from compress.solve import Options, Problem, register_method
    from compress.solve.search import nearest
    from compress.solve.sweep import sweep

__version__ = VERSION
__all__ = [
    "CachePolicy",
    "CacheQuantizer",
    "CompressError",
    "Format",
    "Grid",
    "Kernel",
    "Options",
    "Problem",
    "TensorSpec",
    "Weight",
    "bench",
    "compare",
    "evaluate",
    "export",
    "inspect",
    "load",
    "make_cache",
    "nearest",
    "register_cache",
    "register_format",
    "register_kernel",
    "register_method",
    "release",
    "run",
    "sweep",
]
