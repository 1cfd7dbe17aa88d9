"""The command that is run on a GPU. Its stages are rehearsed on the pretend one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
# It stands in for the measuring process, and needs no torch.
STAGE = """
import os, time, gpu_results
cases = {"crash": lambda: os._exit(9), "fine": int, "hang": lambda: time.sleep(99)}
for case, act in cases.items():
    if gpu_results.is_wanted("matmul", case):
        gpu_results.record("matmul", case, "started")
        act()
        gpu_results.record("matmul", case, "passed")
"""


def check(root, tmp_path, *arguments):
    folders = ["--out", tmp_path, "--work", tmp_path / "work"]
    command = [
        sys.executable,
        root / "scripts" / "gpu_check.py",
        *arguments,
        "--rehearse",
        *folders,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = (tmp_path / "rehearsal.jsonl").read_text().splitlines()
    results = [(r["case"], r["status"]) for r in map(json.loads, lines) if r["stage"] != "machine"]
    return done, [result for result in results if result[1] != "started"]


@pytest.mark.exhaustive
def test_it_survives_a_crash_stops_in_time_and_goes_on_where_it_stopped(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "scripts" / "gpu_stages.py").write_text(STAGE)
    done, results = check(tmp_path, tmp_path, "matmul", "--minutes", "0.05")
    assert results == [("crash", "failed"), ("fine", "passed"), ("hang", "stopped")]
    assert done.returncode == 1
    assert "not finished" in done.stdout
    _, later = check(tmp_path, tmp_path, "matmul", "--minutes", "0.03")
    assert later == [*results, ("hang", "stopped")]


def test_a_matmul_is_timed(tmp_path):
    done, results = check(ROOT, tmp_path, "matmul", "--only", "^W4A16")
    assert results == [("W4A16 at 1", "passed")], done.stdout + done.stderr


@pytest.mark.exhaustive
def test_every_stage_passes_its_rehearsal(tmp_path):
    done, _ = check(ROOT, tmp_path, "--minutes", "20")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
