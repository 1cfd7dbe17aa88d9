"""The code that Triton makes for real GPUs. Compiling it needs none."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
TENSOR_CORE_GPUS = (80, 89, 90, 100, 120)
# These take different paths on different GPUs.
ON_EVERY_GPU = [
    "(trellis 4|W8A8|W4A8|dgq|NVFP4|MXFP4|FP8|experts) at 1",
    "trellis 4 at 128|FP8_BLOCK at 128|FP8_DYNAMIC at 2048|step|wide activations",
]
# One case for each other decoder, kernel and shape of launch.
ON_ONE_GPU = [
    "(W4A16|W8A16|NF4|TERNARY|Q4_K|Q3_K|IQ4_XS|outliers|2:4|stack|lossless|bitmap W5|stacked) at 1",
    "IQ3_S at 1",
    "rotated inputs at 1|W3A16_ASYM at 16|CODEBOOK3 at 32|W4A16 at (64|2048)|ragged trellis 3",
    "sweep of W4A16|search of 4 bits|.* cache",
]


def compiled(*arguments):
    command = [sys.executable, ROOT / "tests" / "support" / "compile_triton.py", *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    launches = [json.loads(line) for line in done.stdout.splitlines()]
    assert not [launch for launch in launches if "error" in launch]
    assert done.returncode == 0, done.stderr[-3000:]
    return launches


def test_the_default_scheme_compiles_and_fits_on_small_gpus():
    launches = compiled(
        "trellis 4 at 1", "experts at 128", "--gpus", 75, 89, "--dtypes", "fp32", "bf16"
    )
    assert len({(k["case"], k["capability"], k["dtype"]) for k in launches}) == 8
    assert not [launch for launch in launches if launch["refused"]]


@pytest.mark.exhaustive
@pytest.mark.parametrize("gpu", [75, *TENSOR_CORE_GPUS])
def test_every_format_dtype_and_shape_compiles_and_its_first_choice_of_tiles_fits(gpu):
    launches = compiled("--gpus", gpu, "--shared-only")
    assert len(launches) > 1000
    assert not [launch for launch in launches if launch["refused"]]


@pytest.fixture(scope="module")
def launches():
    on_every_gpu = compiled(*ON_EVERY_GPU, "--dtypes", "bf16")
    return on_every_gpu + compiled(*ON_ONE_GPU, "--dtypes", "bf16", "--gpus", 90)


@pytest.mark.gpu_builds
class TestMachineCode:
    def using(self, launches, *operands):
        found = [launch for launch in launches if set(operands) & set(launch["operands"])]
        return {(launch["case"], launch["capability"]) for launch in found}

    def test_every_kernel_is_compiled(self, launches):
        source = "".join(file.read_text() for file in (ROOT / "compress").rglob("triton/*.py"))
        launched = set(re.findall(r"(?<!def) launch\(\s*(?:\w+\.)?(\w+),", source))
        assert launched == {launch["kernel"] for launch in launches}

    def test_no_kernel_spills_or_is_refused(self, launches):
        assert not [k for k in launches if k["stack"] and k["capability"] in TENSOR_CORE_GPUS]
        assert not [k for k in launches if k["refused"]]

    def test_matmuls_are_on_the_tensor_cores(self, launches):
        matmuls = [k for k in launches if k["kernel"].endswith("matmul") or k["kernel"] == "attend"]
        dense = [k for k in matmuls if k["kernel"] != "sparse_matmul"]
        assert not [k for k in dense if k["capability"] in TENSOR_CORE_GPUS and not k["operands"]]

    def test_int8_fp8_and_fp4_are_native_where_the_gpu_has_them(self, launches):
        def on(gpus, *cases):
            return {(case, gpu) for case in cases for gpu in gpus}

        int8 = on(TENSOR_CORE_GPUS, "W8A8 at 1", "W4A8 at 1", "dgq at 1")
        assert int8 <= self.using(launches, "s8", "i8")
        fp8 = on((89, 90, 100, 120), "FP8 at 1", "FP8_BLOCK at 128", "FP8_DYNAMIC at 2048")
        assert fp8 == self.using(launches, "e4m3", "f8f6f4")
        fp4 = on((100, 120), "NVFP4 at 1", "MXFP4 at 1")
        assert fp4 == self.using(launches, "mxf4", "mxf4nvf4", "e2m1")
