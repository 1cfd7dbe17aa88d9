"""The code that Triton makes for real GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
SUPPORT = Path(__file__).parents[1] / "support"
SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}


@pytest.fixture(scope="module")
def compiled():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, SUPPORT / "compile_triton.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def using(compiled, *operands):
    return {(k["case"], k["capability"]) for k in compiled if set(operands) & set(k["operands"])}


def test_every_kernel_compiles_for_some_gpu(compiled):
    source = "".join(f.read_text() for f in (SUPPORT.parents[1] / "compress").rglob("triton/*.py"))
    launched = {
        words.split(",")[0].strip().split(".")[-1] for words in source.split(" launch(")[1:]
    }
    assert launched - {"kernel: Any"} == {kernel["kernel"] for kernel in compiled}
    assert {kernel["capability"] for kernel in compiled} == set(SHARED_MEMORY)


def test_no_kernel_spills_or_outgrows_shared_memory(compiled):
    assert not [kernel for kernel in compiled if kernel["stack"]]
    assert not [k for k in compiled if k["shared"] > SHARED_MEMORY[k["capability"]]]


def test_products_are_on_the_tensor_cores(compiled):
    names = ("product", "masked_product", "float4_product", "attend")
    assert not [k for k in compiled if k["kernel"] in names and not k["operands"]]


def test_bytes_and_fp4_are_native_where_the_gpu_has_them(compiled):
    integers = {(name, sm) for name in ("W8A8", "W4A8", "dgq") for sm in SHARED_MEMORY}
    assert integers <= using(compiled, "s8", "i8")
    names = ("FP8", "FP8_BLOCK at 128", "FP8_DYNAMIC at 2048")
    assert using(compiled, "e4m3", "f8f6f4") == {(n, sm) for n in names for sm in (89, 90, 100)}
    assert using(compiled, "mxf4", "mxf4nvf4") == {("NVFP4", 100), ("MXFP4", 100)}
