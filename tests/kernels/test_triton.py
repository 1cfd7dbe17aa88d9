"""Triton decides at import whether it interprets, so each check has a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
GPU_CHECK = Path(__file__).parents[2] / "scripts" / "gpu_check.py"


def succeeds(*command, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_products_match_the_reference_in_the_interpreter():
    assert "All products match" in succeeds(GPU_CHECK, "--check-only", interpret=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_products_match_the_reference_on_a_gpu():
    assert "All products match" in succeeds(GPU_CHECK, "--check-only", interpret=False)
