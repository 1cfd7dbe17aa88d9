#!/usr/bin/env python
"""Checks the Triton kernels against their references, then times them beside torch's BF16.

It needs no network and no installation: weights are random, in the shapes of real models.
With TRITON_INTERPRET=1 and --check-only, it needs no GPU either.
"""

import argparse
import itertools
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT), str(ROOT / "tests" / "support")]

from weights import ALL_FORMATS, SHAPED, cached, rounded, shaped  # noqa: E402

import compress  # noqa: E402
from compress.formats import Weight  # noqa: E402
from compress.kernels import triton as kernels  # noqa: E402
from compress.kernels.attention import Attention, Place, Scoring  # noqa: E402
from compress.kernels.triton.attention import TritonAttention  # noqa: E402

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETING else "cuda")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# Tokens, rows, columns and group size: ragged tiles, a split inner dimension, whole rows.
EDGES = [(1, 70, 172, None), (3, 8, 512, 32), (70, 9, 96, -1), (0, 8, 64, None)]
ROUNDED_AFTER_A_TRANSFORM = [
    "rotated inputs",
    "everything",
    "arcquant",
    "integer residuals",
    "comet",
]
SHAPED_EDGES = [(1, 20, 512), (20, 70, 172)]
CACHES = ["int4", "int3", "int8", "fp8", "kivi:group=16", "bfp", "mustafar"]
LLAMA_8B = [(4096, 4096), (14336, 4096), (4096, 14336)]
TIMED = ["W4A16", "rotated", "W8A16", "W8A8", "FP8_DYNAMIC", "NVFP4A16", "NVFP4", "NF4"]


def random_weight(name: str, rows: int, columns: int, group_size: int | None = None) -> Weight:
    return rounded(name, torch.randn(rows, columns, device=DEVICE) / columns**0.5, group_size)


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected).norm() / expected.norm().clamp(min=1e-20))


def check_products() -> None:
    # The interpreter's BF16 arithmetic is silently wrong.
    dtypes = [dtype for dtype in TOLERANCES if not (INTERPRETING and dtype == torch.bfloat16)]
    for name, (tokens, *shape), dtype in itertools.product(ALL_FORMATS, EDGES, dtypes):
        # In 16 bits, a transform's outputs would cross the edges of the rounding that follows.
        if dtype != torch.float32 and name in ROUNDED_AFTER_A_TRANSFORM:
            continue
        weight = random_weight(name, *shape)
        x = torch.randn(tokens, 2 * shape[1], device=DEVICE, dtype=dtype)[:, ::2]
        error = distance(kernels.prepare(weight).multiply(x), weight.reference(x.float()))
        if not error < TOLERANCES[dtype]:
            sys.exit(f"{name} {shape} at {tokens} tokens of {dtype} is off by {error:.2g}")
    for name in ALL_FORMATS:
        x = torch.zeros(3, 64, device=DEVICE)
        x[1], x[2, 5] = 1e-42, torch.nan
        y = kernels.prepare(random_weight(name, 8, 64)).multiply(x)
        if y[0].any() or not y[1].isfinite().all() or not y[2].isnan().all():
            sys.exit(f"{name} is wrong for zero, subnormal or NaN inputs")
    for name, (tokens, *shape), dtype in itertools.product(SHAPED, SHAPED_EDGES, dtypes):
        weight = shaped(name, torch.randn(shape) / (1e4 if name == "lossless" else 16)).to(DEVICE)
        x = torch.randn(tokens, shape[1], device=DEVICE, dtype=dtype)
        error = distance(kernels.prepare(weight).multiply(x), weight.reference(x.float()))
        if not error < 2 * TOLERANCES[dtype]:
            sys.exit(f"{name} {shape} at {tokens} tokens of {dtype} is off by {error:.2g}")
    print("All products match their references.")


def check_attention() -> None:
    for spec, scoring in itertools.product(CACHES, [Scoring(0.2), Scoring(0.2, 50, softcap=3.0)]):
        store = cached(spec, DEVICE, evicts=not scoring.softcap)
        q, k, v = (torch.randn(2, 1, heads, 48, device=DEVICE) for heads in (4, 2, 2))
        found, expected = (
            kind(store)(q, k, v, Place(3, 99, None), scoring)
            for kind in (TritonAttention, Attention)
        )
        if not distance(found, expected) < 1e-5:
            sys.exit(f"Attention over {spec} is off by {distance(found, expected):.2g}")
    print("Attention over packed caches matches its reference.")


@torch.no_grad()
def check_a_model() -> None:
    """Compresses on the GPU, reloads there, and compares with the same weights expanded."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=1000, **sizes))
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    ids = torch.randint(1000, (8, 256))
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"input_ids": row} for row in ids.tolist()]
        compress.run(model, folder, tokenizer=words, calib=rows, samples=8, seq_len=256)
        packed, dense = (compress.load(folder, device_map="cuda", expand=e) for e in (False, True))
    error = distance(packed(ids.cuda()).logits, dense(ids.cuda()).logits)
    if not error < 1e-3:
        sys.exit(f"A packed model's logits are off by {error:.2g}")
    print("A model compressed and reloaded on the GPU matches its expansion.")


def time_products() -> None:
    from triton.testing import do_bench

    print(f"\n{torch.cuda.get_device_name()}\n")
    print("| Scheme | Shape | Tokens | µs | BF16 µs | Speed-up | GB/s |\n" + "|---" * 7 + "|")
    for scheme, shape in itertools.product(TIMED, LLAMA_8B):
        weight = random_weight(scheme, *shape)
        kernel, dense = kernels.prepare(weight), weight.decode().bfloat16()
        for tokens in (1, 16, 256, 2048):
            x = torch.randn(tokens, shape[1], device=DEVICE, dtype=torch.bfloat16)
            ours = 1e3 * do_bench(partial(kernel.multiply, x))
            stock = 1e3 * do_bench(partial(torch.nn.functional.linear, x, dense))
            figures = f"{ours:.1f} | {stock:.1f} | {stock / ours:.2f}"
            bandwidth = weight.format.nbytes / ours / 1e3
            print(f"| {scheme} | {shape[0]}×{shape[1]} | {tokens} | {figures} | {bandwidth:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check-only", action="store_true", help="skip the timings")
    arguments = parser.parse_args()
    if not (arguments.check_only if INTERPRETING else torch.cuda.is_available()):
        sys.exit("There is no GPU to run on: set TRITON_INTERPRET=1 and pass --check-only.")
    torch.manual_seed(0)
    check_products()
    check_attention()
    if not INTERPRETING:
        check_a_model()
    if not arguments.check_only:
        time_products()


if __name__ == "__main__":
    main()
