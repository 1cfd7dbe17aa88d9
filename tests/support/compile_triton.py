"""Compiles what each format would launch for real GPUs, which needs none. Prints a line each."""

import re
from collections import defaultdict

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type
from weights import cached, random_matrix, rounded, shaped

from compress.kernels.attention import Place, Scoring
from compress.kernels.triton import prepare
from compress.kernels.triton.attention import TritonAttention

# One of each decoder, rounding and node, at the token counts and dtypes that change the code.
DECODE = ["W4A16", "W8A16", "W8A8", "NF4", "TERNARY", "FP8", "arcquant", "everything", "dgq"]
CASES = [(name, 1, torch.bfloat16) for name in DECODE]
CASES += [(name, 256, torch.float16) for name in ("W3A16_ASYM", "FP8_BLOCK", "CODEBOOK3")]
SHAPED = ["2:4", "bitmap W5", "stack", "lossless"]
CASES += [(name, 1, torch.bfloat16) for name in SHAPED]


def compile_instead(kernel, *arguments, grid, warmup, **named):
    constants = {name: named.pop(name) for name in kernel.arg_names if name in named}
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    for sm in (80, 90):
        ptx = triton.compile(source, target=GPUTarget("cuda", sm, 32), options=named).asm["ptx"]
        operands[sm] |= set(re.findall(r"mma\S*\.(s8|b?f16)\b", ptx))


triton.JITFunction.run = compile_instead
for name, tokens, dtype in CASES:
    operands = defaultdict(set)
    weight = (shaped if name in SHAPED else rounded)(name, random_matrix(64, 384))
    prepare(weight).multiply(torch.zeros(tokens, 384, dtype=dtype))
    for sm, types in operands.items():
        print(f"sm_{sm}", name, "+".join(sorted(types)) or "scalar")

# Decode attention has no matrix product, so it only has to compile.
for spec in ("int4", "mustafar"):
    q, k = torch.zeros(2, 1, 4, 48), torch.zeros(2, 1, 2, 48)
    TritonAttention(cached(spec, "cpu", evicts=False))(q, k, k, Place(3, 99, None), Scoring(0.2))
