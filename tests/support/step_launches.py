"""Launches of the decoder's step and of attention, for compile_triton.py.

Each case takes the dtype of the activations. Kernels are compiled, and never run.
"""

from functools import partial

import torch
from weights import cached

from compress.formats import Dense
from compress.kernels.attention import Scoring
from compress.kernels.triton import decoder, prepare
from compress.kernels.triton.attention import TritonAttention


def attention(spec, dtype):
    q, k = torch.zeros(1, 4, 48, dtype=dtype), torch.zeros(1, 2, 48, dtype=dtype)
    TritonAttention(cached(spec, "cpu", evicts=False))(q, k, k, 73, Scoring(0.2))


def step(dtype):
    def dense(rows, columns):
        return prepare(Dense.holding(torch.zeros(rows, columns, dtype=dtype)))

    def projection(rows, columns):
        return decoder.Projection([dense(rows, columns)], None)

    def norm(width):
        return decoder.Norm(torch.ones(width), 1e-5)

    def block(mixer, before=None, activation="silu"):
        mlp = decoder.DenseMlp(projection(1024, 512), projection(512, 512), activation)
        return decoder.Block(mixer, mlp, before, norm(512), before, norm(512), 1.0)

    def attention(head_dim, **options):
        sizes = {"heads": 512 // head_dim, "kv_heads": 1, "head_dim": head_dim, "scale": 0.1}
        qkv, out = projection(512 + 2 * head_dim, 512), projection(512, 512)
        return decoder.SelfAttention(qkv=qkv, out=out, **sizes, **options)

    convolution = decoder.Convolution(torch.zeros(4 * 1024), None, 4)
    recurrence = decoder.Recurrence(2, 128, 128, torch.zeros(4), torch.zeros(4))
    inner = projection(1544, 512), convolution, recurrence
    norms = {"query_norm": norm(128), "key_norm": norm(128)}
    moves = [dense(512, 128)] * 4, [dense(128, 512)] * 4
    rest = projection(512, 512), decoder.Rope(0, 32), True, 0.1
    blocks = [
        block(decoder.LatentAttention(projection(1344, 512), None, None, norm(512), *moves, *rest)),
        block(attention(512)),
        block(attention(128, rope=decoder.Rope(0, 64), window=64, **norms), norm(512)),
        block(attention(256, query_norm=norm(512), key_norm=norm(256), sinks=torch.zeros(2))),
        block(decoder.GatedDeltaNet(*inner, norm(128), projection(512, 512), False)),
        block(None, activation=(1.7, 7.0)),
    ]
    table, rows = torch.zeros(1, len(blocks), 3, dtype=torch.long), torch.zeros(1, 512)
    inputs = decoder.Step(rows, torch.zeros(1, 128), rows[:, :0], table, dtype)
    decoder.Decoder(dense(64, 512), 1.0, blocks, norm(512), projection(64, 512)).step(inputs)


CASES = {
    "int4 cache": partial(attention, "int4"),
    "sparse cache": partial(attention, "mustafar"),
    "step": step,
}
