#!/usr/bin/env python
"""Checks the Triton kernels against their references, then times them beside torch's products.

It needs no network: weights are random, in the shapes of real models. With TRITON_INTERPRET=1 and
--check-only, it needs no GPU either. It fails if a check does, or if a speed is below its bar.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT), str(ROOT / "tests" / "support")]

import gpu_timing  # noqa: E402
from triton_checks import CHECKS, INTERPRETING, fault_of  # noqa: E402


def faults(only: str | None) -> list[str]:
    jobs = [
        (check, case)
        for check, cases in CHECKS.items()
        for case in cases
        if only in (None, check.__name__, case)
    ]
    if not jobs and only not in gpu_timing.TIMED:
        sys.exit(f"There is no kernel {only}: see --help.")
    if INTERPRETING or len(jobs) < 2:
        return [fault for job in jobs if (fault := fault_of(*job))]
    # Compiling takes most of the time.
    with ProcessPoolExecutor(min(12, os.cpu_count()), get_context("spawn")) as pool:
        return list(filter(None, pool.map(fault_of, *zip(*jobs, strict=True))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check-only", action="store_true", help="skip the timings")
    kinds = ", ".join([check.__name__ for check in CHECKS] + ["decode", "compress"])
    parser.add_argument("--kernel", help=f"only this one: a scheme, or one of {kinds}")
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), metavar="FILE")
    arguments = parser.parse_args()
    if not (arguments.check_only if INTERPRETING else torch.cuda.is_available()):
        sys.exit("There is no GPU to run on: set TRITON_INTERPRET=1 and pass --check-only.")
    failed = faults(arguments.kernel)
    print("\n".join(failed) or "All products match their references.")
    if not arguments.check_only:
        timings = gpu_timing.measure(arguments.kernel)
        failed += [f"{row['what']} misses its bar" for row in timings if row.get("misses")]
        record = {"gpu": torch.cuda.get_device_name(), "failed": failed, "timings": timings}
        arguments.json.write_text(json.dumps(record, indent=2))
    sys.exit(f"Failed: {len(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
