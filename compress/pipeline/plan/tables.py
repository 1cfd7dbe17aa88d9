"""A plan, and what came of it, as tables and as JSON."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from compress.checkpoint.inspect import layer_records, layer_table
from compress.checkpoint.report import Report
from compress.display import Table, duration, size, size_ratio

if TYPE_CHECKING:
    from compress.pipeline.plan.plan import Plan

Facts = list[tuple[str, str]]


def plan_record(plan: "Plan") -> dict[str, Any]:
    return {
        "weight_bytes": plan.weight_bytes,
        "is_bound": plan.is_bound,
        "resident_bytes": plan.resident_bytes,
        "original_bytes": plan.original_bytes,
        "bits_per_weight": plan.bits_per_weight,
        "coverage": plan.coverage,
        "memory_bytes": plan.needs.memory,
        "disk_bytes": plan.weight_bytes + plan.needs.scratch,
        "estimated_seconds": plan.seconds,
        "recipe": plan.recipe.to_dict(),
        "layers": layer_records(plan.formats),
        "predicted_kl": plan.predicted_kl,
        "curve": [{"weight_bytes": nbytes, "kl": kl} for nbytes, kl in plan.curve],
        "notes": plan.notes,
    }


def plan_tables(plan: "Plan") -> list[Table]:
    facts = [
        *_size_facts(plan),
        ("Calibration", _planned_calibration(plan)),
        ("Memory needed", f"about {size(plan.needs.memory)} on {plan.job.device}"),
        ("Disk needed", f"about {size(plan.weight_bytes + plan.needs.scratch)}"),
        ("Time needed", f"roughly {_rough(plan.seconds)}"),
    ]
    tables = [
        layer_table(plan.formats, plan.tied, plan.sizes.stored),
        Table(("Size", "Predicted KL"), [(size(nbytes), f"{kl:.2g}") for nbytes, kl in plan.curve]),
        Table(None, facts, plan.notes),
    ]
    return [table for table in tables if table.rows]


def result_table(plan: "Plan", report: Report, path: str, seconds: float) -> Table:
    facts = [
        ("Written to", path),
        *_size_facts(plan, report),
        ("Calibration", _used_calibration(plan, report)),
        ("Time", duration(seconds)),
    ]
    notes = list(plan.notes)
    if recovery := report.recovery:
        facts.append(("Held-out KL", f"{recovery.kl:.3g}, from {recovery.kl_before:.3g} untrained"))
        notes += recovery.notes
    elif report.held_out_kl is not None:
        facts.append(("Held-out KL", f"{report.held_out_kl:.3g}"))
    counts = Counter(note for layer in report.layers for note in layer.notes)
    notes += [f"In {_counted(count, 'layer')}, {note}." for note, count in counts.items()]
    return Table(None, facts, notes)


def _size_facts(plan: "Plan", report: Report | None = None) -> Facts:
    known = report or plan
    bound = "at most " if plan.is_bound and not report else ""
    is_fp32 = plan.index.source.dtype.itemsize == 4
    ratio = size_ratio(plan.original_bytes, known.weight_bytes, is_fp32)
    original = f"{size(plan.original_bytes)} ({ratio})"
    facts = [("Size", f"{bound}{size(known.weight_bytes)}, from {original}")]
    if plan.recipe.entropy:
        facts.append(("In memory", f"{bound or 'about '}{size(plan.resident_bytes)}"))
    bits = f"{bound}{known.bits_per_weight:.2f} in the blocks, scales included"
    if known.bits_per_weight:
        facts.append(("Bits per weight", bits))
    if plan.coverage:
        facts.append(("Compressed", f"{plan.coverage:.1%} of the parameters"))
    if plan.predicted_kl is not None:
        facts.append(("Predicted KL", f"{plan.predicted_kl:.2g}"))
    if plan.recipe.kv:
        facts.append(("KV cache", plan.recipe.kv))
    return facts


def _planned_calibration(plan: "Plan") -> str:
    calibration = plan.recipe.calibration
    if not plan.recipe.needs_data:
        return "none"
    if plan.media:
        return f"up to {calibration.samples} samples of {plan.media}"
    text = f"up to {calibration.samples} samples of {calibration.seq_len} tokens"
    return f"{text}, which the model writes" if plan.job.writes_text else text


def _used_calibration(plan: "Plan", report: Report) -> str:
    if report.calibration_media:
        return f"{report.calibration_media:,} samples of {plan.media}"
    if not report.calibration_tokens:
        return "none"
    text = f"{report.calibration_tokens:,} tokens"
    return f"{text}, written by the model" if plan.job.writes_text else text


def _rough(seconds: float) -> str:
    if seconds < 90:
        return _counted(max(1, round(seconds)), "second")
    if seconds < 90 * 60:
        return _counted(round(seconds / 60), "minute")
    return f"{seconds / 3600:.1f} hours"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
