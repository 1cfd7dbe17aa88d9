"""`compress.release`."""

import logging
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from compress.checkpoint.output import Output
from compress.checkpoint.source import open_source
from compress.display import log
from compress.errors import CompressError, unknown
from compress.eval.subjects import open_subject
from compress.exporters import EXPORTERS, Exporter
from compress.models.blockwise.activations import tensors_of
from compress.models.device import choose_device, naming_lack_of_memory
from compress.models.source import hub
from compress.models.source.kinds import continues_text
from compress.models.source.model import Source
from compress.pipeline.data import read_samples
from compress.pipeline.plan.needs import check_memory_to_write
from compress.pipeline.plan.plan import Plan
from compress.pipeline.run import MORE_MEMORY
from compress.publishing.checkpoints import first_plans, job_with_data, make_checkpoints
from compress.publishing.folder import ReleaseFolder, read_record
from compress.publishing.packaging import Packaging
from compress.publishing.record import Entry, Record, Release
from compress.publishing.scoring import Scoring
from compress.publishing.upload import Repository
from compress.publishing.variants import read_variants
from compress.recipe import RunOptions
from compress.recipe.recipe import GGUF, engine_name
from compress.recipe.target import read_size
from compress.text.documents import TextSource
from compress.util.store import digest

Name = str | os.PathLike[str]

SPLIT_BYTES = 48_000_000_000  # GGUF files on the Hub are split at 50 GB.
LONGEST_NAME = 100


def release(
    model: Name,
    output: Name,
    *,
    format: str = GGUF,
    schemes: str | Sequence[str] | None = None,
    name: str | None = None,
    split_size: int | str | None = None,
    calib: TextSource | None = None,
    calib_column: str | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    effort: str | None = None,
    ignore: str | Sequence[str] = (),
    text: TextSource | None = None,
    text_column: str | None = None,
    windows: int | None = None,
    push: str | None = None,
    public: bool = False,
    base: Name | None = None,
    dry_run: bool = False,
    seed: int | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    work_dir: Name | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Release:
    """Writes a language model in several sizes, with a card, into a folder for the Hub.

    The same call resumes after an interruption, and one with other schemes adds them.

    Args:
        model: A Hub name, a folder or a PEFT adapter.
        output: The folder to write.
        format: "gguf", "compressed-tensors" or "mlx".
        schemes: Schemes, and targets such as "4GB" or "3.5bpw". Each format has a default.
        name: What the files' names start with. By default, the model's own name.
        split_size: The most that one part of a GGUF file takes. By default, 48 GB.
        calib: Files, a Hub dataset, strings, rows or a Dataset. By default the model writes text.
        calib_column: The column of `calib` that holds the data.
        samples: The number of calibration samples.
        seq_len: The tokens in each.
        effort: "balanced" calibrates, and "fast" uses no data.
        ignore: Patterns of modules to leave alone.
        text: What to measure the KL on. The default is WikiText-2.
        text_column: The column of `text` that holds it.
        windows: The most windows of 512 tokens to score. By default, 32.
        push: A repository on the Hub to upload to.
        public: Whether everyone may see that repository.
        base: For an adapter, a base to take the place of the one that it names.
        dry_run: Whether to stop at the names and the sizes.
        seed: Chooses the calibration samples.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        revision: A branch, tag or commit of `model` on the Hub.
        work_dir: Where working files go. By default, beside the output.
        overwrite: Whether to replace a release of another model, text or options in `output`.
        trust_remote_code: Whether the model's own code may run.

    Raises:
        CompressError: For a mistake in the input. The message names the cause and the remedy.
    """
    exporter = _exporter(format)
    _check_options(model, effort, push, public)
    common = RunOptions(
        export_to=exporter.name,
        calib=calib,
        samples=samples,
        seq_len=seq_len,
        effort=effort,
        ignore=ignore,
        seed=seed,
    )
    variants = read_variants(schemes, exporter, common)
    split_bytes, chosen = _split_bytes(split_size, exporter), choose_device(device)
    destination = Output(output, work_dir)
    if read_record(destination) is None:
        destination.check(Path(model).expanduser(), overwrite=None)
    repository = Repository(push, public) if push is not None and not dry_run else None

    with _working():
        # All that can be checked without the weights is, before they are downloaded.
        source = open_source(
            model, base=base, revision=revision, trust_remote_code=trust_remote_code, download=False
        )
        _check_source(source)
        stem, plans = _stem(name, source), first_plans(source, variants, chosen)
        if dry_run:
            return Release(_planned(plans, exporter, stem))
        job = job_with_data(plans)
        given = read_samples(calib, calib_column, source, job.recipe)
        scoring = Scoring(source, text, text_column, windows)
        if not source.weights.present:
            source = source.with_weights()
            plans = first_plans(source, variants, chosen)
        record = Record(
            identity=digest(_identity(plans, given), scoring.identity, stem, split_bytes),
            format=exporter.name,
            name=stem,
            original_bytes=source.nbytes(),
        )
        with destination.claimed():
            folder = ReleaseFolder(destination, record, overwrite)
            work = _work_folder(destination, record.identity)
            packaging = Packaging(exporter, folder, list(plans), work, split_bytes)
            if missing := {label: p for label, p in plans.items() if not folder.has(label)}:
                _check_room(missing, destination, work)
                make_checkpoints(missing, calib, given, work)
                location = hub.locate(model, revision, base=base, code=trust_remote_code)
                with scoring.against(open_subject(location, trust_remote_code), chosen) as scorer:
                    for label in missing:
                        packaging.add(label, work / label, scorer)
            packaging.add_card(repository.name if repository else None)
            shutil.rmtree(destination.work, ignore_errors=True)
            url = repository.upload(folder.path, folder.files) if repository else None
    return Release(folder.record, folder.path, url)


def _exporter(format: str) -> Exporter:
    able = {name: exporter for name, exporter in EXPORTERS.items() if exporter.released}
    if engine_name(format) not in able:
        raise unknown("format for a release", format, able)
    return able[engine_name(format)]


def _check_options(model: object, effort: str | None, push: str | None, public: bool) -> None:
    if not isinstance(model, str | os.PathLike):
        raise CompressError("a release is made from a folder or a Hub name: save the model first")
    if effort is not None and effort.lower() not in ("fast", "balanced"):
        raise unknown("effort for a release", effort, ("fast", "balanced"))
    if public and push is None:
        raise CompressError("--public is about the upload: add --push")


def _split_bytes(given: int | str | None, exporter: Exporter) -> int:
    if given is None:
        return SPLIT_BYTES
    if exporter.name != GGUF:
        raise CompressError(f"{exporter.name} is always in shards: leave out --split-size")
    try:
        return max(1, read_size(given))
    except ValueError as error:
        raise CompressError(f"--split-size: {error}") from None


def _check_source(source: Source) -> None:
    if not continues_text(source.model):
        raise CompressError(
            f"a release is of a language model, and {type(source.model).__name__} writes no "
            "text: use `compress run` and `compress export`"
        )
    if source.tokenizer is None:
        raise CompressError("a release needs a tokenizer, and the model has none: add one")


def _stem(given: str | None, source: Source) -> str:
    if given is None:
        location = source.adapter or source.location
        assert location is not None
        own = Path(location.name or location.folder.resolve()).name
        return re.sub(r"[^\w.-]+", "-", own, flags=re.ASCII).strip("-.")[:LONGEST_NAME] or "model"
    if len(given) > LONGEST_NAME or not re.fullmatch(r"\w[\w.-]*", given, re.ASCII):
        raise CompressError(
            f"--name {given[:LONGEST_NAME]!r} won't do in a file's name: "
            f"take up to {LONGEST_NAME} letters, digits, points and dashes"
        )
    return given


def _planned(plans: Mapping[str, Plan], exporter: Exporter, stem: str) -> Record:
    source = job_with_data(plans).original.source
    extra, entries = exporter.extra_bytes(source), []
    for label, plan in plans.items():
        path = exporter.released_name(f"{stem}-{label}")
        files = {path: plan.weight_bytes + extra}
        entries.append(
            Entry(label=label, path=path, files=files, bits_per_weight=plan.bits_per_weight)
        )
    entries.sort(key=lambda entry: entry.nbytes)
    return Record(
        identity="",
        format=exporter.name,
        name=stem,
        original_bytes=source.nbytes(),
        entries=entries,
    )


def _identity(plans: Mapping[str, Plan], samples: list[Any]) -> str:
    """A digest of what all variants of a release have in common."""
    job = job_with_data(plans)
    source, recipe = job.original.source, job.recipe
    commit = source.location and not source.adapter and source.location.commit
    weights = commit or source.weights.fingerprint()
    options = recipe.export_to, recipe.calibration, recipe.seed, recipe.ignore, recipe.needs_data
    return digest(
        weights, options, [t.tolist() for each in samples for t in tensors_of(each).values()]
    )


def _work_folder(destination: Output, identity: str) -> Path:
    """The folder for this release's unfinished work. That of any other is removed."""
    folder = destination.work / identity[:16]
    if not folder.exists():
        shutil.rmtree(destination.work, ignore_errors=True)
    return folder


def _check_room(plans: Mapping[str, Plan], destination: Output, work: Path) -> None:
    job = job_with_data(plans)
    if job.writes_text:
        check_memory_to_write(job.original, job.recipe, job.device)
    if not work.exists():  # A checkpoint is removed as soon as it has been exported.
        sizes = [plan.weight_bytes for plan in plans.values()]
        scratch = sum(plan.needs.scratch for plan in plans.values())
        destination.check_space(sum(sizes), max(scratch, *sizes))


@contextmanager
def _working() -> Iterator[None]:
    """Seeds torch, and gives each warning once, though every variant repeats it."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        is_repeated = record.getMessage() in seen
        seen.add(record.getMessage())
        return not is_repeated

    log.addFilter(is_new)
    try:
        with naming_lack_of_memory(MORE_MEMORY), torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            yield
    finally:
        log.removeFilter(is_new)
