"""The real launchers, as two nodes on the loopback that share no folder."""

import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import tiny

import compress

pytestmark = pytest.mark.exhaustive


def torchrun(rank, port):
    flags = f"--nnodes 2 --nproc-per-node 1 --node-rank {rank} --master-port {port}"
    return f"torch.distributed.run {flags} --master-addr 127.0.0.1".split()


def accelerate(rank, port):
    flags = f"--num_machines 2 --num_processes 2 --machine_rank {rank} --main_process_port {port}"
    return f"accelerate.commands.launch --multi_gpu {flags} --main_process_ip 127.0.0.1".split()


def start(launcher, source, folder):
    """Each node has a folder of its own, for its output, its cache and its log."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    nodes = []
    for rank in range(2):
        (home := folder / f"node-{rank}").mkdir(parents=True, exist_ok=True)
        run = f"-m compress run {source} -o out --target-bits 4 --samples 32 --seq-len 128"
        with (home / "log").open("w") as log:
            command = [sys.executable, "-m", *launcher(rank, port), *run.split()]
            env = os.environ | {"HF_ASSETS_CACHE": str(home / "cache"), "OMP_NUM_THREADS": "1"}
            nodes.append(subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log))
    return nodes


@pytest.mark.parametrize("launcher", [torchrun, accelerate])
def test_a_killed_node_stops_the_other_and_the_run_resumes(launcher, tmp_path):
    original = tiny.model(num_hidden_layers=8)
    source = tiny.save(tmp_path / "source", original)
    leader, other = start(launcher, source, tmp_path)
    while len(list(tmp_path.glob("node-1/.*work/output/*.safetensors"))) < 3:
        assert other.poll() is None, (tmp_path / "node-1/log").read_text()
        time.sleep(0.02)
    for process in (*psutil.Process(other.pid).children(recursive=True), other):
        process.kill()
    assert leader.wait(timeout=30) != 0
    assert "was lost" in (tmp_path / "node-0/log").read_text()

    assert [node.wait(timeout=240) for node in start(launcher, source, tmp_path)] == [0, 0]
    log = (tmp_path / "node-0/log").read_text()
    assert "Resuming after" in log
    assert "Writing text" not in log
    assert not (tmp_path / "node-1/out").exists()
    alone = compress.run(source, tmp_path / "alone", target_bits=4, samples=32, seq_len=128).path
    two, one = (
        tiny.typical_error(compress.load(f), original) for f in (tmp_path / "node-0/out", alone)
    )
    assert two == pytest.approx(one, rel=0.15)
