"""Stored forms of weights, and the plain torch that defines what they compute."""

from compress.formats.activations import Activations, Rounded
from compress.formats.base import (
    FORMATS,
    AnyFormat,
    Format,
    Tensors,
    TensorSpec,
    Weight,
    register_format,
)
from compress.formats.codebook import Codebook
from compress.formats.dense import Dense
from compress.formats.factored import Factored, Network, Pivoted
from compress.formats.float4 import Float4, Mxfp4, Nvfp4
from compress.formats.float8 import Float8
from compress.formats.grid import Grid, InGroups
from compress.formats.integer import Integer
from compress.formats.k_quants import IQ4XS, Q2K, Q3K, Q4K, Q5K, Q6K, KQuant
from compress.formats.lossless import Lossless, Windowed
from compress.formats.masked import Masked
from compress.formats.nested_integer import NestedInteger
from compress.formats.node import Node, Product, Sum
from compress.formats.normal_float import NonLinear, NormalFloat
from compress.formats.quads import IQ3S
from compress.formats.rf8 import Rf8
from compress.formats.scattered import Scattered
from compress.formats.sign_planes import SignPlanes
from compress.formats.sparse import Sparse
from compress.formats.stack import Stack
from compress.formats.ternary import Ternary
from compress.formats.transform import Transform, Transformed
from compress.formats.trellis import Trellis

K_QUANTS: tuple[type[KQuant], ...] = (Q2K, Q3K, IQ3S, Q4K, Q5K, Q6K, IQ4XS)

__all__ = [
    "FORMATS",
    "K_QUANTS",
    "Activations",
    "AnyFormat",
    "Codebook",
    "Dense",
    "Factored",
    "Float4",
    "Float8",
    "Format",
    "Grid",
    "InGroups",
    "Integer",
    "KQuant",
    "Lossless",
    "Masked",
    "Mxfp4",
    "NestedInteger",
    "Network",
    "Node",
    "NonLinear",
    "NormalFloat",
    "Nvfp4",
    "Pivoted",
    "Product",
    "Rf8",
    "Rounded",
    "Scattered",
    "SignPlanes",
    "Sparse",
    "Stack",
    "Sum",
    "TensorSpec",
    "Tensors",
    "Ternary",
    "Transform",
    "Transformed",
    "Trellis",
    "Weight",
    "Windowed",
    "register_format",
]
