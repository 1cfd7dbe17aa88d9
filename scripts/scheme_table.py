#!/usr/bin/env python
"""Makes the table in docs/schemes.md: size, KL and speed of every scheme and method.

With --calib it measures accuracy, and with --time speed, which needs an idle machine. Figures are
kept in --results, so a run resumes, and several processes can share the accuracy rows. Speed
depends on a format and not on its values, so it is taken on random weights in a large model.
"""

import argparse
import json
import tempfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from format_speed import random_weight
from transformers import PreTrainedModel

import compress
from compress.eval.baseline import find_baseline
from compress.eval.subjects import open_subject
from compress.eval.timing import Workload, rates
from compress.models.modules.packed import PackedModule
from compress.recipe.mixes import MIXES
from compress.recipe.schemes import SCHEMES
from compress.runtime.hf import why_not_native
from compress.solve import METHODS

Step = dict[str, Any]
CPU = torch.device("cpu")
OWN_PAGES = (*MIXES, "bitstack", "ecq", "ecq-rtn")  # Their widths are not one scheme's.


def steps_by_label() -> dict[str, Step]:
    steps: list[Step] = [{"scheme": name} for name in SCHEMES if name not in OWN_PAGES]
    steps += [{"scheme": name, "rotate": True} for name in ("W3A16", "W4A16", "W4A4")]
    steps += [{"scheme": "W4A16", "low_rank": 16}, {"scheme": "W4A16", "outliers": 0.01}]
    methods = [method for method in METHODS.usable()[0] if method.name not in ("gptq", *OWN_PAGES)]
    steps += [{"scheme": method.scheme, "method": method.name} for method in methods]

    def words(key: str, value: object) -> str:
        flags = {"scheme": str(value), "rotate": "--rotate", "method": f"--method {value}"}
        return flags.get(key, f"{key}: {value}")

    return {" ".join(words(*item) for item in step.items()): step for step in steps}


def accuracy(step: Step, given: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        data = {"calib": given.calib, "samples": given.samples, "seq_len": 512}
        plan = compress.run(given.model, folder, recipe={"steps": [step]}, **data).plan
        (score,) = compress.evaluate(folder, text=given.text, windows=given.windows).models
    assert score.kl is not None, score.error
    return {"bits": plan.bits_per_weight, "bytes": plan.weight_bytes, "kl": score.kl}


def fill_blocks(model: PreTrainedModel, step: Step) -> None:
    """Gives every projection its own copy of random weights in the step's format."""

    weight = cache(partial(random_weight, step))
    for module in model.model.layers.modules():
        if isinstance(module, PackedModule):
            module.hold(weight(module.format.rows, module.format.columns), CPU)
    assert (reason := why_not_native(model)) is None, reason


def speed(model: PreTrainedModel) -> dict[str, float]:
    rates(model, Workload(8, 2))
    return dict(zip(("prefill", "decode"), rates(model, Workload(96, 16)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calib")
    parser.add_argument("--text", help="to score; default: WikiText-2")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--time", metavar="CHECKPOINT", help="any checkpoint of a large Llama")
    parser.add_argument("--only", nargs="+", metavar="ROW", help="measure these rows alone")
    parser.add_argument("--results", type=Path, default=Path("build/schemes"))
    given = parser.parse_args()
    given.results.mkdir(parents=True, exist_ok=True)
    steps = steps_by_label()
    chosen = {label: steps[label] for label in given.only or steps}

    def path(label: str, kind: str) -> Path:
        return given.results / f"{label.replace(':', '')}.{kind}.json"

    for label, step in chosen.items() if given.calib else ():
        with suppress(Timeout), FileLock(path(label, "lock"), blocking=False):
            if not path(label, "accuracy").exists():
                path(label, "accuracy").write_text(json.dumps(accuracy(step, given)))
    if given.time:
        original = find_baseline(open_subject(given.time, False))
        assert original, "the checkpoint's source is not known"
        stock, model = speed(original.load(torch.bfloat16, CPU)), compress.load(given.time)
        print(f"Stock BF16: {stock['prefill']:.0f} and {stock['decode']:.1f} tokens/s\n")
        for label, step in chosen.items():
            fill_blocks(model, step)
            ratios = {phase: rate / stock[phase] for phase, rate in speed(model).items()}
            path(label, "speed").write_text(json.dumps(ratios))

    print("| Scheme | Bits | MB | KL | Prefill | Decode |\n|---" + "|--:" * 5 + "|")
    for label in steps:
        files = [path(label, kind) for kind in ("accuracy", "speed")]
        a, s = (json.loads(file.read_text()) if file.exists() else {} for file in files)
        sizes = (
            [f"{a['bits']:.2f}", f"{a['bytes'] / 1e6:.1f}", f"{a['kl']:#.3g}"] if a else [""] * 3
        )
        speeds = [f"{s[phase]:.1f}×" if s else "" for phase in ("prefill", "decode")]
        print("|", " | ".join([f"`{label}`", *sizes, *speeds]), "|")


if __name__ == "__main__":
    main()
