import struct
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from weights import random_matrix

from compress import CompressError
from compress.entropy import codec
from compress.entropy.codec import coded_size, decode, encode
from compress.entropy.container import Coded, checksums_of
from compress.formats.bits import pack_bits
from compress.recipe import Quantize
from compress.solve import Problem


def spread(rows, columns):
    return (
        random_matrix(rows, columns)
        * random_matrix(rows, 1, 1).exp()
        * random_matrix(1, columns, 2).exp()
    )


def same_bits(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.view(torch.uint8).equal(
        b.view(torch.uint8)
    )


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int32]
)
@pytest.mark.parametrize("shape", [(700, 513), (3, 50, 70), (5000,)])
def test_tensors_come_back_bit_for_bit(isa, dtype, shape):
    tensor = spread(torch.Size(shape).numel() // shape[-1], shape[-1]).view(shape).to(dtype)
    coded = encode(tensor)
    assert coded.nbytes < tensor.nbytes
    assert same_bits(decode(coded, "x"), tensor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_pattern_of_sixteen_bits_survives(dtype):
    patterns = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    tensor = torch.cat([patterns, random_matrix(1, 1 << 19)[0].to(dtype)]).view(-1, 256)
    assert same_bits(decode(encode(tensor), "x"), tensor)
    assert encode(patterns) is None


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(bits=st.integers(1, 8), rows=st.sampled_from([30, 300]), columns=st.integers(100, 300))
def test_packed_codes_and_the_reference_decoder(monkeypatch, bits, rows, columns):
    codes = (spread(rows, columns) / 8 + 2 ** (bits - 1)).round().clamp(0, 2**bits - 1)
    tensor = pack_bits(codes.to(torch.uint8), bits)
    coded = encode(tensor, bits)
    assert same_bits(decode(coded, "x"), tensor)
    with monkeypatch.context() as patch:
        patch.setattr(codec, "native", None)
        assert same_bits(decode(coded, "x"), tensor)


def test_what_does_not_shrink_is_left_raw():
    assert (
        encode(torch.randint(256, (64, 512), dtype=torch.uint8, generator=torch.manual_seed(0)))
        is None
    )
    assert encode(torch.zeros(0)) is None


def test_rows_and_columns_of_different_sizes_get_their_own_tables():
    tensor = spread(512, 512).bfloat16()
    shuffled = tensor.flatten()[torch.randperm(512 * 512)].view(512, 512)
    assert encode(tensor).nbytes < 0.97 * encode(shuffled).nbytes


CODED = encode(spread(300, 100).bfloat16())


@settings(max_examples=150)
@given(place=st.integers(0, 600) | st.integers(0, len(CODED) - 1), bit=st.integers(0, 8))
def test_a_flipped_bit_or_a_cut_names_the_tensor(place, bit):
    damaged = CODED[:place].clone() if bit == 8 else CODED.clone()
    if bit < 8:
        damaged[place] ^= 1 << bit
    with pytest.raises(CompressError, match="layer is damaged"):
        decode(damaged, "layer")


@settings(max_examples=60)
@given(seed=st.integers(0, 1 << 20), part=st.sampled_from(["table", "sizes", "streams"]))
def test_lies_under_true_checksums_are_errors_too(seed, part):
    coded = Coded.parse(CODED.numpy().copy())
    if part == "table":
        coded.models[1].frequencies.flat[seed % 256] += 1
    elif part == "sizes":
        coded = replace(coded, sizes=coded.sizes.copy())
        coded.sizes[0] = coded.sizes[0, 0] - 1 - seed % 99, coded.sizes[0, 1] + 1 + seed % 99
    else:
        coded.streams[30_000 + seed % 256] ^= 64
    coded = replace(coded, checksums=checksums_of(coded.streams, coded.sizes))
    with pytest.raises(CompressError, match="layer is damaged"):
        decode(torch.frombuffer(bytearray(coded.to_bytes()), dtype=torch.uint8), "layer")


def test_a_false_shape_allocates_nothing():
    huge = bytearray(CODED.numpy().tobytes())
    huge[15:23] = struct.pack("<Q", 1 << 50)
    with pytest.raises(CompressError, match="impossible size"):
        decode(torch.frombuffer(huge, dtype=torch.uint8), "layer")


@pytest.mark.parametrize("bits", [2, 3.3, 7])
def test_a_coded_grid_meets_its_rate_near_the_bound(bits):
    problem, step = Problem(random_matrix(256, 512)), Quantize(method="ecq", options={"bits": bits})
    weight = step.solver.solve(problem, step.layout(256, 512).leaf, step.method_options())
    assert bits - 0.02 < 8 * coded_size(weight) / (256 * 512) <= bits
    # A uniform grid is a factor of 1.42 from a Gaussian's bound.
    assert problem.error(weight.decode()) < 1.7 * 4.0**-bits
