import json
import platform
import subprocess
import sys

import pytest
import tiny


def test_from_a_dry_run_to_an_export(cli, source, tmp_path, out):
    (text := tmp_path / "text.txt").write_text("\n".join(tiny.texts()))
    run = ("run", source, "-o", out, "--calib", text, "--samples", 4, "--seq-len", 64)

    _, table, _ = cli(*run, "--dry-run")
    for fact in ("layers.{0-1}.mlp.up_proj", "int4, per-channel", "Memory needed", "Disk needed"):
        assert fact in table
    planned = json.loads(cli(*run, "--dry-run", "--json")[1])
    assert not out.exists()

    status, printed, progress = cli(*run, "--json")
    assert status == 0
    assert json.loads(printed)["weight_bytes"] == planned["weight_bytes"]
    assert "left" in progress

    assert json.loads(cli("inspect", out, "--verify", "--json")[1])["verified"]
    assert 0 < json.loads(cli("eval", out, "--text", text, "--json")[1])["models"][0]["kl"] < 0.1
    generated = json.loads(cli("generate", out, "Hi", "--max-new-tokens", 4, "--json")[1])
    assert 1 <= generated["tokens"] <= 4
    assert cli("export", out, "--format", "dense", "-o", tmp_path / "dense")[0] == 0
    assert "quantization_config" not in (tmp_path / "dense" / "config.json").read_text()

    again = ("run", source, "-o", tmp_path / "again", "--calib", text)
    cli(*again, "--recipe", out / "recipe.yaml")
    assert tiny.contents(tmp_path / "again") == tiny.contents(out)


def test_bench_times_both_models(cli, checkpoint):
    sizes = ("--prompt-tokens", 8, "--new-tokens", 4, "--batch-size", 2, "--threads", 1)
    result = json.loads(cli("bench", checkpoint, *sizes, "--repeats", 1, "--json")[1])
    for [speed] in (result["model"]["speed"], result["baseline"]["speed"]):
        assert min(speed["prefill"], speed["decode"], speed["peak_memory"]) > 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run SOURCE", "--output"),
        ("run SOURCE -o OUT --schema W4A16", "--scheme"),
        ("run SOURCE -o OUT --scheme W4A61", "did you mean"),
        ("run SOURCE -o OUT --method gtpq", "did you mean gptq"),
        ("run SOURCE -o OUT --effort fast --method gptq", "needs data"),
        ("run SOURCE -o OUT --samples 0", "samples"),
        ("run SOURCE -o OUT --embedding-bits 5", "4, 6, 8 or 16"),
        ("run SOURCE -o OUT --device cuda:99", "no GPU"),
        ("run SOURCE -o OUT --calib ./none.txt", "does not exist"),
        ("run ./none -o OUT", "does not exist"),
        ("run CHECKPOINT -o OUT", "already quantized"),
        ("inspect SOURCE", "not written by compress"),
        ("export CHECKPOINT --format tflite -o OUT", "Choose from dense"),
        ("export CHECKPOINT --format dense -o SOURCE", "other files"),
        ("bench CHECKPOINT --prompt-tokens 600", "context"),
        ("generate CHECKPOINT " + "a" * 600, "context"),
        ("shrink", "No such command"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_one_line_and_status_2(command, message, cli, source, checkpoint, out):
    paths = {"SOURCE": source, "CHECKPOINT": checkpoint, "OUT": out}
    status, printed, error = cli(*(paths.get(word, word) for word in command.split()))
    assert (status, printed) == (2, "")
    assert error.startswith("error: ")
    assert error.count("\n") == 1
    assert message in error
    assert not out.exists()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's allocator")
def test_freed_memory_is_used_again_without_page_faults():
    program = """
import resource
from compress.util.memory import reuse_freed_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(4):
        [b"x" * (4 << 20) for _ in range(24)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

usual = faults()
reuse_freed_memory()
faults()
assert faults() < usual / 4
"""
    subprocess.run([sys.executable, "-c", program], check=True)
