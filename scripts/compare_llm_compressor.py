#!/usr/bin/env python
"""Times `compress run` and llm-compressor's GPTQ on the same windows, with their peak memory.

llm-compressor pins its own transformers, so it runs from another environment: --peer-python.
Without that, only compress is measured.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import speeds
from speeds import Speed
from transformers import AutoTokenizer

from compress.text.documents import documents
from compress.text.samples import draw_samples

PEER = """
import sys
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier

model, rows, output, group_size = sys.argv[1:]
scheme = preset_name_to_scheme("W4A16", ["Linear"])
scheme.weights.group_size = int(group_size)
data = Dataset.from_json(rows, cache_dir=output + "-cache")
oneshot(
    model=model,
    dataset=data,
    recipe=GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"]),
    num_calibration_samples=len(data),
    max_seq_length=len(data[0]["input_ids"]),
    output_dir=output,
)
"""
VERSION = "from importlib.metadata import version; print(version('llmcompressor'))"


def measure(name: str, command: list[object]) -> float:
    """Prints a command's time and peak memory, and returns its seconds."""
    started = time.monotonic()
    process = subprocess.Popen([str(word) for word in command], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    seconds = time.monotonic() - started
    print(f"{name}: {seconds:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--calib", required=True)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--peer-python", help="a Python that has llmcompressor")
    parser.add_argument("--turns", type=int, default=3)
    speeds.add_record_flag(parser)
    given = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(given.model)
    texts = documents(given.calib, tokenizer)
    windows = draw_samples(texts, tokenizer, given.samples, given.seq_len, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / "windows.jsonl"
        records = ({"input_ids": w.tolist(), "attention_mask": [1] * len(w)} for w in windows)
        rows.write_text("\n".join(map(json.dumps, records)))
        flags = ["--calib", rows, "--samples", given.samples, "--seq-len", given.seq_len]
        flags += ["--group-size", given.group_size, "-o", f"{folder}/ours", "--overwrite"]
        ours = [sys.executable, "-m", "compress", "run", given.model, *flags]
        if not given.peer_python:
            measure("compress", ours)
            return
        peer = [
            given.peer_python,
            "-c",
            PEER,
            given.model,
            rows,
            f"{folder}/peer",
            given.group_size,
        ]
        turns = [
            (measure("compress", ours), measure("llm-compressor", peer)) for _ in range(given.turns)
        ]
    version = subprocess.check_output([given.peer_python, "-c", VERSION], text=True).strip()
    what = f"{Path(given.model).name}, on {given.samples} samples"
    names = "compressing", what, "llm-compressor's GPTQ", "s"
    speeds.report([Speed.measured(*names, turns, version)], given.record)


if __name__ == "__main__":
    main()
