"""Every format, and weights in it, for the contract tests."""

from dataclasses import replace

import torch

from compress.decompose.factors import ladder
from compress.formats import K_QUANTS, Grid, Lossless, Weight
from compress.formats.cache import Store
from compress.kv import Spec
from compress.kv.pages import new_pages
from compress.pipeline.plan.treatment import Treatment
from compress.recipe import Decompose, Prune, Quantize
from compress.recipe.schemes import SCHEMES
from compress.solve import METHODS, Channels, InputProcessing, Problem
from compress.solve.compose import solve_layout

K_SCHEMES = [format.kind.upper() for format in K_QUANTS]
# To one matrix alone, a mix is the type that names it.
ALL_SCHEMES = sorted(name for name in SCHEMES if name in K_SCHEMES or not SCHEMES[name].mix)
WEIGHT_ONLY = [name for name in ALL_SCHEMES if SCHEMES[name].inputs is None]

# Steps whose formats no scheme has alone.
COMPOSED = {
    "rotated": {"scheme": "W4A16", "rotate": True},
    "rotated inputs": {"scheme": "W4A4", "rotate": True},
    "outliers": {"scheme": "CODEBOOK3", "outliers": 0.05},
    "low rank": {"scheme": "W3A16", "low_rank": 4},
    "everything": {"scheme": "MXFP4", "rotate": True, "outliers": 0.02, "low_rank": 2},
    "arcquant": {"method": "arcquant"},
    "integer residuals": {"scheme": "W4A4", "method": "arcquant"},
    "comet": {"method": "comet"},
    "dgq": {"method": "dgq"},
}
ALL_FORMATS = [*ALL_SCHEMES, *COMPOSED]

# Formats that are more than a rounding of each weight, by the steps that make them.
SHAPED = {
    "2:4": {"prune": "2:4"},
    "2:4 W4": {"prune": "2:4", "scheme": "W4A16", "group_size": 16},
    "4:8 W8A8": {"prune": "4:8", "scheme": "W8A8"},
    "2:4 FP4": {"prune": "2:4", "scheme": "NVFP4A16"},
    "bitmap W5": {"prune": "unstructured:0.6", "scheme": "W5A16_ASYM"},
    "bitmap FP8": {"prune": "unstructured:0.3", "scheme": "FP8A16"},
    "svd": {"family": "svd"},
    "svd W4 2:4": {"family": "svd", "scheme": "W4A16", "prune": "2:4"},
    "tucker": {"family": "tucker"},
    "tt W8": {"family": "tt", "scheme": "W8A16"},
    "ring": {"family": "ring"},
    "stack": {"method": "bitstack", "scheme": "W3A16"},
    **{f"trellis {bits}": {"method": "trellis", "scheme": f"W{bits}A16"} for bits in (2, 3, 4, 5)},
    "trellis W4A8": {"method": "trellis", "scheme": "W4A8", "group_size": 128},
    "coded": {"method": "ecq"},
    "lossless": {},
}


def shaped(name, matrix):
    """A weight in one of SHAPED. A few of its values are far from the rest."""
    settings, matrix = dict(SHAPED[name]), matrix.clone()
    matrix.view(-1)[5::1201] *= 3e5 if name == "lossless" else 30
    if name == "lossless":
        format = Lossless(rows=len(matrix), columns=matrix.shape[1])
        return Weight(format, {"values": matrix.bfloat16()})
    spec, family = settings.pop("prune", None), settings.pop("family", None)
    options = ladder(family, *matrix.shape) if family else [None]
    return Treatment(
        torch.bfloat16,
        Quantize(**settings) if settings else None,
        spec and Prune(spec=spec, method="wanda"),
        family and Decompose(spec=f"{family}:0.5"),
        options[2 * len(options) // 3],
    ).solve_alone(Problem(matrix))


def random_matrix(rows, columns, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def rounded(name, matrix, group_size=None):
    """The nearest weight in one of ALL_FORMATS, or in a step's. Fixed groups stay as they are."""
    step = Quantize(**(name if isinstance(name, dict) else COMPOSED.get(name, {"scheme": name})))
    if not SCHEMES[step.scheme].fixed:
        step = step.model_copy(update={"group_size": group_size})
    layout, method, order = step.layout(*matrix.shape), step.solver, None
    assert isinstance(layout.leaf, Grid)
    peaks = 4 * random_matrix(1, matrix.shape[1], seed=7)[0].div(2).exp().to(matrix)
    channels, scales = Channels(matrix, peaks**2, peaks), torch.ones_like(peaks)
    if method.arrange:
        order, layout = method.arrange(channels, layout, step.method_options())
    if layout.has_transform:
        layout, scales = replace(layout, scaled=True), peaks**-0.25
    rtn = METHODS["rtn"]

    def nearest(problem):
        return rtn.solve(problem, layout.leaf, rtn.options())

    return solve_layout(
        Problem(matrix), layout, InputProcessing.of(layout, channels, scales, order), nearest
    )


def cached(spec, device, evicts):
    """A layer's store with 70 packed tokens, in two heads of 48."""
    quantizer = Spec.parse(spec).quantizer.model_copy(update={"page": 40})
    x = random_matrix(4 * 70, 48).view(2, 2, 70, 48).to(device, torch.bfloat16)
    pages = new_pages(x, 0, quantizer, {})
    if evicts:
        pages = tuple(page.keeping(page.tokens() % 3 != page.heads()) for page in pages)
    return Store(x[:, :, :8].clone(), pages, 70)


def same_tensors(a, b):
    return a.tensors.keys() == b.tensors.keys() and all(
        torch.equal(tensor.cpu(), b.tensors[name].cpu()) for name, tensor in a.tensors.items()
    )
