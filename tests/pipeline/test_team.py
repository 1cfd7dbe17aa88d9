"""Two gloo processes. Each pair makes several runs, as starting one takes long."""

import json
import os
import socket
import subprocess
import sys

import pytest
import tiny

import compress
from compress.pipeline.distributed import Team

WORKER = """
import json, os, signal, sys
import compress
from huggingface_hub import constants
from compress.pipeline.workspace import Workspace

finish_part = Workspace.finish_part
constants.HF_ASSETS_CACHE += "/rank-" + os.environ["RANK"]  # As on two machines.
for job in json.loads(sys.argv[1]):
    os.environ["MASTER_PORT"], fault = job.pop("port"), job.pop("fault", None)

    def finishing(self, *arguments):
        if fault and os.environ["RANK"] == "1" and self.parts_done == 1:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(28, "No space left on device")
        finish_part(self, *arguments)

    Workspace.finish_part = finishing
    try:
        print(compress.run(**job).path, flush=True)
    except compress.CompressError as error:
        print(error, flush=True)
"""
OPTIONS = tiny.calibration(calib=tiny.texts(40), samples=32)
TARGET = {"calib": None, "target_bits": 4}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def together(*jobs):
    """What each process printed, a line for each job."""
    listed = json.dumps([OPTIONS | job | {"port": free_port()} for job in jobs], default=str)
    shared = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, listed],
            env=shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    return [process.communicate(timeout=240) for process in processes]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, source):
    folder = tmp_path_factory.mktemp("team")
    mixture = tiny.save(folder / "mixtral", tiny.model("mixtral"))

    def job(name, **more):
        return {"model": source, "output": folder / name} | more

    first = together(
        job("whole"),
        job("mixture", model=mixture, scheme="NVFP4A16"),
        job("full", fault="disk"),
        job("target", **TARGET),
        job("killed", fault="kill"),
    )
    is_left_complete = (folder / "killed").exists()
    return folder, first, is_left_complete, together(job("killed"))


@pytest.mark.parametrize("name", ["whole", "mixture"])
def test_two_processes_are_as_accurate_as_one(name, runs, source, out):
    model = source if name == "whole" else runs[0] / "mixtral"
    alone = compress.run(model, out, scheme=None if name == "whole" else "NVFP4A16", **OPTIONS)
    report = json.loads((runs[0] / name / "compression_report.json").read_text())
    assert report["calibration_tokens"] == alone.report.calibration_tokens
    errors = {layer["name"]: layer["error"] for layer in report["layers"]}
    assert errors == pytest.approx({x.name: x.error for x in alone.report.layers}, rel=0.15)
    original = tiny.model("llama" if name == "whole" else "mixtral")
    two, one = (tiny.typical_error(compress.load(f), original) for f in (runs[0] / name, out))
    assert two == pytest.approx(one, rel=0.1)


def test_the_own_text_and_the_analysis_are_shared_out(runs, source, out):
    alone = compress.run(source, out, **OPTIONS | TARGET).report
    report = json.loads((runs[0] / "target" / "compression_report.json").read_text())
    assert report["calibration_tokens"] == alone.calibration_tokens
    assert report["predicted_kl"] == pytest.approx(alone.predicted_kl, rel=0.03)


def test_a_failure_stops_the_other_with_its_message(runs):
    (leader, _), (other, _) = runs[1]
    assert "No space left" in other.splitlines()[2]
    assert leader.splitlines()[2] == f"process 1 failed: {other.splitlines()[2]}"


def test_a_killed_run_resumes_to_the_same_bytes(runs):
    folder, ((leader, _), _), is_left_complete, ((_, log), _) = runs
    assert "was lost" in leader.splitlines()[4]
    assert not is_left_complete
    assert "Compressing: 1/3" not in log
    assert tiny.contents(folder / "killed") == tiny.contents(folder / "whole")
    assert not list(folder.glob(".killed*"))


def test_too_few_samples_for_the_processes_are_refused():
    Team(size=2).check_can_share(2)
    with pytest.raises(compress.CompressError, match="Raise --samples"):
        Team(size=2).check_can_share(1)
