"""The kernels under AddressSanitizer and UBSan, and on ARM under qemu."""

import os
import platform
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from compress.kernels.cpu import native

ROOT = Path(__file__).parents[2]
TOOLS = os.environ | {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
}
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
ARM_COMPILER = "aarch64-linux-gnu-g++"

pytestmark = [
    pytest.mark.native_builds,
    pytest.mark.skipif(platform.system() != "Linux", reason="it builds for Linux"),
]


def output_of(*command, **environment):
    done = subprocess.run(
        command, env=TOOLS | environment, capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def build(name, targets, **settings):
    """In a folder that stays, so that a second run compiles only what has changed."""
    folder = ROOT / "build" / name
    output_of("cmake", "-GNinja", "-B", folder, *(f"-D{key}={v}" for key, v in settings.items()))
    output_of("cmake", "--build", folder, "-j", str(os.cpu_count()), "--target", *targets)
    return folder


def digests(text):
    by_isa = defaultdict(dict)
    for isa, case, *numbers in map(str.split, text.splitlines()):
        by_isa[isa][case] = np.array(numbers, float)
    return by_isa


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for case, digest in expected.items():
        # Through several layers, an activation here and there rounds the other way.
        tolerance = 3e-2 if case.startswith(("decoder", "sum")) else 2e-3
        assert np.abs(found[case] - digest).max() <= tolerance * digest[0], case


@pytest.fixture(scope="module")
def sanitized():
    idle = {"avx2", "avxvnni", "avx512", "avx512vnni"} - set(native.supported_isas())
    return build(
        "sanitized",
        ["outputs", "_native"],
        CMAKE_CXX_FLAGS=f"-O1 -DUNROLL= {SANITIZERS}",
        Python_EXECUTABLE=sys.executable,
        nanobind_DIR=output_of(sys.executable, "-m", "nanobind", "--cmake_dir").strip(),
        **{f"CAN_BUILD_{isa}": "OFF" for isa in idle},
    )


@pytest.fixture(scope="module")
def here(sanitized):
    return digests(output_of(sanitized / "outputs", ASAN_OPTIONS="detect_leaks=0"))


def test_all_instruction_sets_agree_and_stay_inside_their_buffers(here):
    assert len(here["portable"]) > 400
    for found in here.values():
        assert_alike(found, here["portable"])


def test_the_kernels_tests_pass_under_the_sanitizers(sanitized):
    names = ("libasan.so", "libstdc++.so")  # The first wraps exceptions from the second.
    libraries = [output_of("c++", f"-print-file-name={name}").strip() for name in names]
    script = (
        "import sys, pytest, _native;"
        "sys.modules['compress.kernels.cpu._native'] = _native;"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    # Every instruction set has run in the test above. This one is for the bindings as well.
    others = [isa for isa in native.supported_isas()[1:] if isa not in native.supported_isas()[0]]
    chosen = " and ".join(["not fork", *(f"not {isa}" for isa in others)])
    tests = [f"tests/kernels/test_{name}.py" for name in ("cpu", "dense", "levels")]
    printed = output_of(
        *(sys.executable, "-P", "-c", script, "-q", "-p", "no:cacheprovider", *tests, "-k", chosen),
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",
        PYTHONPATH=os.pathsep.join([str(sanitized), *filter(None, sys.path)]),
    )
    assert " passed" in printed


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which("qemu-aarch64")),
    reason="it needs g++-aarch64-linux-gnu and qemu-user",
)
def test_arm_gives_the_same_outputs(here):
    folder = build(
        "arm",
        ["outputs"],
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER=ARM_COMPILER,
        CMAKE_CXX_FLAGS="-O2 -static",
        CMAKE_DISABLE_FIND_PACKAGE_Python="ON",
    )
    arm = digests(output_of("qemu-aarch64", "-cpu", "neoverse-n1", folder / "outputs"))
    assert list(arm) == ["neon", "portable"]
    for found in arm.values():
        assert_alike(found, here["portable"])
    without_dot_products = output_of("qemu-aarch64", "-cpu", "cortex-a53", folder / "outputs")
    assert list(digests(without_dot_products)) == ["portable"]
