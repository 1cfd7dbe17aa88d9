"""Time and peak memory of a calibrated run, at ten times the depth and ten times the samples.

The models are random. Each run has a cap on its memory, which the deepest source is larger than.
It needs Linux.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import tiny

SEQ_LEN = 64


def write_source(folder: Path, blocks: int, width: int) -> int:
    """Every block has the same weights, in a shard of its own. Gives the bytes."""
    model = tiny.model(hidden_size=width, intermediate_size=3 * width, num_hidden_layers=1)
    tensors, index = model.state_dict(), {}
    model.config.num_hidden_layers = blocks
    model.config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    for block in range(blocks):
        own = {
            name.replace("layers.0", f"layers.{block}"): tensor / (8 if tensor.ndim > 1 else 1)
            for name, tensor in tensors.items()
            if "layers" in name or not block
        }
        save_file(own, folder / f"{block}.safetensors")
        index |= dict.fromkeys(own, f"{block}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def measured(source: Path, samples: int, cap: int) -> tuple[float, int]:
    (text := source.parent / "text.txt").write_text(" ".join(tiny.texts(samples)))
    command = [sys.executable, "-m", "compress", "run", source, "-o", source.parent / "out"]
    command += ["--calib", text, "--samples", str(samples), "--seq-len", str(SEQ_LEN)]
    started = time.monotonic()
    process = subprocess.Popen(
        command,
        stdout=sys.stderr,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return time.monotonic() - started, 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"blocks": 5, "samples": 16, "width": 768, "cap-mb": 1300}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    given = parser.parse_args()
    print("| Blocks | Samples | Source, MB | Seconds | Peak, MB |\n|--:|--:|--:|--:|--:|")
    for deeper, more in ((1, 1), (10, 1), (1, 10)):
        blocks, samples = deeper * given.blocks, more * given.samples
        with TemporaryDirectory() as folder, torch.no_grad():
            size = write_source(source := Path(folder) / "source", blocks, given.width)
            seconds, peak = measured(source, samples, given.cap_mb * 10**6)
        print(
            f"| {blocks} | {samples} | {size / 1e6:,.0f} | {seconds:.0f} | {peak / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
