"""`compress.run`."""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.checkpoint.manifest import read_manifest
from compress.checkpoint.originals import remember_original
from compress.checkpoint.output import Output
from compress.checkpoint.report import Report
from compress.display import Table, Tabular, duration, log
from compress.errors import CompressError
from compress.eval.overlap import remember_calibration
from compress.models.device import choose_device
from compress.models.source import Source, open_source
from compress.models.streaming import StreamedModel
from compress.pipeline.assemble import VERSION, assemble
from compress.pipeline.cache import calibrate_cache
from compress.pipeline.compressor import Compressor
from compress.pipeline.own_text import own_windows
from compress.pipeline.plan import Plan, make_plan
from compress.pipeline.streams import in_batches
from compress.pipeline.workspace import Workspace
from compress.recipe import make_recipe
from compress.text.documents import TextSource, documents
from compress.text.windows import calibration_windows


@dataclass(frozen=True, repr=False)
class Result(Tabular):
    """What a run made. After a dry run there is only the plan."""

    plan: Plan
    path: Path | None = None
    report: Report | None = None
    seconds: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        if self.report is None:
            return self.plan.to_dict()
        run = {
            "path": str(self.path),
            "seconds": self.seconds,
            "recipe": self.plan.recipe.to_dict(),
        }
        return run | self.report.model_dump()

    def tables(self) -> list[Table]:
        if self.report is None:
            return self.plan.tables()
        tokens = self.report.calibration_tokens
        text = f"{tokens:,} tokens" + ", written by the model" * self.plan.writes_own_text
        facts = [
            ("Written to", str(self.path)),
            *self.plan.size_facts(),
            ("Calibration", text if tokens else "none"),
            ("Time", duration(self.seconds)),
        ]
        counts = Counter(note for layer in self.report.layers for note in layer.notes)
        notes = [f"In {count} layer{'s' * (count > 1)}, {note}." for note, count in counts.items()]
        return [Table(None, facts, self.plan.notes + notes)]


def run(
    model: str | os.PathLike[str] | PreTrainedModel,
    output: str | os.PathLike[str],
    *,
    scheme: str | None = None,
    method: str | None = None,
    group_size: int | None = None,
    rotate: bool = False,
    kv: str | None = None,
    embedding_bits: int | None = None,
    effort: str | None = None,
    calib: TextSource | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    ignore: str | Sequence[str] = (),
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dry_run: bool = False,
    seed: int | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Result:
    """Compresses a model into the folder `output`. The keywords mirror `compress run`'s flags.

    `model` is a Hub name, a folder, or a model in memory with its `tokenizer`; it is never changed.
    `calib` is a file, a Hub dataset, a list of strings or rows, or a Dataset.
    """
    started = time.monotonic()
    steps = make_recipe(
        recipe,
        scheme=scheme,
        method=method,
        group_size=group_size,
        rotate=rotate,
        kv=kv,
        effort=effort,
        ignore=ignore,
        embedding_bits=embedding_bits,
        samples=samples,
        seq_len=seq_len,
        seed=seed,
    )
    chosen_device = choose_device(device)
    target = Output(output, work_dir)
    local = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    target.check(local, overwrite)

    def planned(download: bool) -> tuple[Source, Plan]:
        source = open_source(
            model,
            tokenizer=tokenizer,
            revision=revision,
            trust_remote_code=trust_remote_code,
            download=download,
        )
        return source, make_plan(source, steps, chosen_device, has_text=calib is not None)

    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(steps.seed)
        # Mistakes show before the weights are downloaded.
        source, plan = planned(download=False)
        windows = _given_windows(source, plan, calib)
        if dry_run:
            return Result(plan)
        plan.needs.check_memory_to_write_text()
        with target.claimed():
            if not source.weights.present:
                source, plan = planned(download=True)
            target.check(local, overwrite)
            plan, report = _execute(source, plan, windows, target)
        remember_calibration(read_manifest(target.path), calib, windows)
    return Result(plan, target.path, report, time.monotonic() - started)


def _given_windows(source: Source, plan: Plan, calib: TextSource | None) -> list[torch.Tensor]:
    samples, seq_len = plan.recipe.calibration.samples, plan.recipe.calibration.seq_len
    if calib is None or not (plan.recipe.needs_data and samples and seq_len):
        return []
    texts = documents(calib, source.tokenizer)
    windows = calibration_windows(texts, source.tokenizer, samples, seq_len, plan.recipe.seed)
    ids, known = torch.cat(windows), source.config.get_text_config().vocab_size
    if ids.min() < 0 or ids.max() >= known:
        raise CompressError(
            f"the text has token ids outside the model's {known}: use the model's own tokenizer"
        )
    if len(ids) < samples * seq_len:
        log.warning("The text has %d tokens, of the %d asked for.", len(ids), samples * seq_len)
    return windows


def _execute(
    source: Source, plan: Plan, windows: list[torch.Tensor], target: Output
) -> tuple[Plan, Report]:
    if not target.work.exists():
        target.check_space(plan.weight_bytes, plan.needs.scratch)
    StreamedModel(source, torch.device("cpu")).check_finite()
    workspace = Workspace(target.work, target.staged, _identity(source, plan, windows))
    try:
        if plan.writes_own_text:
            windows = own_windows(source, plan, workspace)
        batches = in_batches(windows) if plan.recipe.calibrates_weights else []
        Compressor(source, plan, batches, workspace).run()
    except CompressError:  # The same command would only fail again.
        workspace.discard()
        raise
    plan = plan.resolved(workspace.state.formats)
    tokens = sum(map(len, windows))
    manifest, report = assemble(source, plan, workspace, tokens)
    if plan.recipe.calibrates_cache:
        checksum = calibrate_cache(source, plan, workspace, windows)
        manifest, report = assemble(source, plan, workspace, tokens, checksum)
    target.publish()
    if source.location is not None and source.location.name is None:
        remember_original(manifest, source.location.folder)
    return plan, report


def _identity(source: Source, plan: Plan, windows: list[torch.Tensor]) -> str:
    facts = (
        *(VERSION, torch.__version__, plan.device.type, plan.recipe.to_yaml()),
        *(source.weights.fingerprint(), source.config.to_json_string()),
        [window.tolist() for window in windows],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()
