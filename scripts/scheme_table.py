#!/usr/bin/env python
"""Makes the table in docs/schemes.md: size and KL of every scheme and method.

Figures are kept in --results, so a run resumes, and several processes can share the rows.
"""

import argparse
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import compress
from compress.recipe.mixes import MIXES
from compress.recipe.schemes import SCHEMES
from compress.solve import METHODS

Step = dict[str, Any]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calib", required=True)
    parser.add_argument("--text", help="to score; default: WikiText-2")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--only", nargs="+", metavar="ROW", help="measure these rows alone")
    parser.add_argument("--results", type=Path, default=Path("build/schemes"))
    given = parser.parse_args()
    given.results.mkdir(parents=True, exist_ok=True)
    steps = steps_by_label()
    chosen = {label: steps[label] for label in given.only or steps}

    def path(label: str, suffix: str) -> Path:
        return given.results / f"{label.replace(':', '')}.{suffix}"

    for label, step in chosen.items():
        with suppress(Timeout), FileLock(path(label, "lock"), blocking=False):
            if not path(label, "json").exists():
                path(label, "json").write_text(json.dumps(accuracy(step, given)))

    print("| Scheme | Bits | MB | KL |\n|---|--:|--:|--:|")
    for label in (label for label in steps if path(label, "json").exists()):
        row = json.loads(path(label, "json").read_text())
        print(f"| `{label}` | {row['bits']:.2f} | {row['bytes'] / 1e6:.1f} | {row['kl']:#.3g} |")


if __name__ == "__main__":
    main()
