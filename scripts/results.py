"""docs/figures/results.csv and retrieval.csv, which hold every figure of accuracy in the docs."""

import csv
import io
import subprocess
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from filelock import FileLock

from compress.eval.records import hardware
from compress.util.files import write_whole

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "docs/figures/results.csv"
RETRIEVALS = RESULTS.with_name("retrieval.csv")
OURS = "compress"
OWN_TEXT = "default"  # As a row's flags, it stands for the command without any.

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    """One model, made and scored in one way. The figures are empty until it is measured."""

    tables: str  # The names of the tables and plots that show it, separated by spaces.
    model: str
    tool: str = OURS
    flags: str = ""  # Those of `compress run`, or what another tool made.
    steps: str = ""  # A recipe's steps in YAML, for what no flag says.
    scoring: str = ""  # A mapping in YAML: `kv`, `text`, `engine`, or options of `compress.load`.
    megabytes: str = ""
    bits: str = ""  # For each weight of the blocks, or for each value in the KV cache.
    kl: str = ""
    kl_stderr: str = ""
    version: str = ""  # Our commit, or the other tool's release.
    cpu: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        return self.model, self.tool, self.flags, self.steps, self.scoring

    def measured(
        self,
        nbytes: int | None,
        kl: float,
        stderr: float | None = None,
        bits: float | None = None,
        version: str | None = None,
    ) -> Self:
        return replace(
            self,
            megabytes="" if nbytes is None else f"{nbytes / 1e6:.1f}",
            bits="" if bits is None else f"{bits:.2f}",
            kl=f"{kl:#.3g}",
            kl_stderr="" if stderr is None else f"{stderr:.2g}",
            version=version or commit(),
            cpu=cpu(),
        )


@dataclass(frozen=True)
class Retrieval:
    """How many of the trials found their first hidden number, and how many their second."""

    model: str
    cache: str
    tokens: str
    trials: str
    first: str
    second: str
    version: str
    cpu: str

    @property
    def key(self) -> tuple[str, ...]:
        return self.model, self.cache, self.tokens

    def with_more(self, trials: list[list[float]]) -> Self:
        first, second = (int(sum(found)) for found in zip(*trials, strict=True))
        return replace(
            self,
            trials=str(int(self.trials) + len(trials)),
            first=str(int(self.first) + first),
            second=str(int(self.second) + second),
        )


def read(path: Path = RESULTS) -> list[Row]:
    return read_table(Row, path)


def read_table(kind: type[T], path: Path) -> list[T]:
    return [kind(**row) for row in csv.DictReader(path.read_text("utf-8").splitlines())]


def record(row: Any, path: Path = RESULTS) -> None:
    """Puts a row in the place of the one with its key, or at the end."""
    with FileLock(path.with_suffix(".lock")):
        earlier = read_table(type(row), path) if path.exists() else []
        rows = {each.key: each for each in earlier} | {row.key: row}
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerows([[field.name for field in fields(row)], *map(astuple, rows.values())])
        write_whole(path, text.getvalue().encode())


def cpu() -> str:
    machine = hardware(torch.device("cpu"))
    return f"{machine.cpu} ({machine.cpu_kernels})"


def commit() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
