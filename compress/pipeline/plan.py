"""Everything about a run that can be settled before it starts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from compress.checkpoint.inspect import layer_records, layer_table
from compress.checkpoint.shards import shard_size
from compress.display import Table, Tabular, size
from compress.errors import CompressError
from compress.formats import Format, TensorSpec
from compress.kv import Spec
from compress.kv.design import check_servable
from compress.models.source import Source, context_length
from compress.models.stages import Stage
from compress.models.streaming import StreamedModel
from compress.models.structure import Structure
from compress.pipeline.budget import Needs, estimate_needs
from compress.pipeline.choices import (
    Choice,
    Group,
    Tracing,
    assign_steps,
    block_choices,
    end_choices,
    ignored_modules,
)
from compress.recipe import Recipe

DEFAULT_CALIBRATION = {"cpu": (64, 512), "cuda": (128, 2048)}


@dataclass(frozen=True)
class Part:
    """One shard of the output: a block, or what lies outside the blocks."""

    block: str | None
    packed: dict[str, Choice]  # By module.
    plain: dict[str, TensorSpec]  # The shard's tensors that belong to no format.
    stages: list[Stage] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """Of every tensor in the shard."""
        return self.plain | {
            f"{name}.{key}": spec
            for name, choice in self.packed.items()
            for key, spec in choice.format.specs().items()
        }

    def resolved(self, formats: Mapping[str, Format]) -> "Part":
        packed = {
            name: Choice(choice.step, replace(choice.layout, is_bound=False), formats[name])
            for name, choice in self.packed.items()
        }
        return replace(self, packed=packed)


@dataclass(frozen=True, repr=False)
class Plan(Tabular):
    recipe: Recipe
    structure: Structure
    parts: list[Part]  # What is outside the blocks, then each block.
    tied: dict[str, str]
    device: torch.device
    writes_own_text: bool
    original_bytes: int
    projections: dict[str, TensorSpec]  # Those of the blocks, as the source has them.
    coverage: float
    needs: Needs = field(default_factory=Needs)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def formats(self) -> dict[str, Format]:
        return {name: choice.format for part in self.parts for name, choice in part.packed.items()}

    @cached_property
    def weight_bytes(self) -> int:
        return sum(shard_size(part.specs) for part in self.parts)

    @property
    def is_bound(self) -> bool:
        """Whether the sizes are upper bounds, because a method has yet to choose."""
        return any(c.layout.is_bound for part in self.parts for c in part.packed.values())

    @property
    def bits_per_weight(self) -> float:
        held = sum(self.formats.get(name, spec).nbytes for name, spec in self.projections.items())
        return 8 * held / sum(math.prod(spec.shape) for spec in self.projections.values())

    def resolved(self, formats: Mapping[str, Format]) -> "Plan":
        """With the formats that the solvers returned."""
        return replace(self, parts=[part.resolved(formats) for part in self.parts])

    def to_dict(self) -> dict[str, Any]:
        return {
            "weight_bytes": self.weight_bytes,
            "is_bound": self.is_bound,
            "original_bytes": self.original_bytes,
            "bits_per_weight": self.bits_per_weight,
            "coverage": self.coverage,
            "memory_bytes": self.needs.memory,
            "disk_bytes": self.weight_bytes + self.needs.scratch,
            "recipe": self.recipe.to_dict(),
            "layers": layer_records(self.formats),
            "notes": self.notes,
        }

    def size_facts(self) -> list[tuple[str, str]]:
        ratio = self.original_bytes / self.weight_bytes
        most = "at most " * self.is_bound
        original = f"from {size(self.original_bytes)} ({ratio:.2f}×)"
        return [
            ("Size", f"{most}{size(self.weight_bytes)}, {original}"),
            ("Bits per weight", f"{most}{self.bits_per_weight:.2f} in the blocks, scales included"),
            ("Compressed", f"{self.coverage:.1%} of the parameters"),
            *([("KV cache", self.recipe.kv)] if self.recipe.kv else []),
        ]

    def tables(self) -> list[Table]:
        text, calibration = "none", self.recipe.calibration
        if self.recipe.needs_data:
            text = f"up to {calibration.samples} windows of {calibration.seq_len} tokens"
            text += ", which the model writes" * self.writes_own_text
        facts = [
            *self.size_facts(),
            ("Calibration", text),
            ("Memory needed", f"about {size(self.needs.memory)} on {self.device}"),
            ("Disk needed", f"about {size(self.weight_bytes + self.needs.scratch)}"),
        ]
        tables = [layer_table(self.formats, self.tied), Table(None, facts, self.notes)]
        return [table for table in tables if table.rows]


def make_plan(source: Source, recipe: Recipe, device: torch.device, has_text: bool) -> Plan:
    recipe = _with_calibration(recipe, source, device)
    model = StreamedModel(source, torch.device("cpu"))
    if recipe.kv is not None:
        check_servable(model.module, Spec.parse(recipe.kv))
    structure = model.structure
    tracing = Tracing(model)
    candidates = tracing.projections
    if not candidates:
        raise CompressError("the model's blocks call no linear layer, so nothing can be compressed")
    ignored = ignored_modules(model, recipe, candidates[0])
    steps, ends = assign_steps(recipe, candidates, ignored), end_choices(model, recipe, ignored)
    if recipe.steps and not (steps or ends):
        raise CompressError("every layer is ignored, so nothing would be compressed: ignore fewer")
    projections = {
        name: TensorSpec(tuple(model.shapes[name]), model.dtype_of(f"{name}.weight"))
        for name in candidates
    }
    groups = {block: tracing.groups(block, steps, ignored) for block in structure.blocks}
    model.fuse_experts_without(steps)

    parts = [Part(None, ends, _plain_specs(model, None, ends) | source.weights.unused)]
    for block in structure.blocks:
        packed = block_choices(model, block, groups[block])
        # Experts that stay fused are no stages.
        stages = [s for s in tracing.stages[block] if model.has(f"{block}.{s.units[0][0]}")]
        parts.append(Part(block, packed, _plain_specs(model, block, packed), stages, groups[block]))
    tied = {}
    if structure.tied and structure.head and structure.embedding in ends:
        tied = {structure.head: structure.embedding}
    compressed = sum(choice.format.size for part in parts for choice in part.packed.values())
    plan = Plan(
        recipe,
        structure,
        parts,
        tied,
        device,
        writes_own_text=recipe.calibrates_weights and not has_text,
        original_bytes=source.nbytes(),
        projections=projections,
        coverage=compressed / sum(parameter.numel() for parameter in model.module.parameters()),
    )
    if structure.embedding is None and recipe.embedding_bits != 16:
        plan.notes.append("The embedding does more than look rows up, so it stays as it is.")
    if has_text and not recipe.needs_data:
        plan.notes.append("The recipe needs no data, so the calibration text is not used.")
    packed_bytes = plan.weight_bytes if plan.writes_own_text else None
    return replace(plan, needs=estimate_needs(model, recipe, packed_bytes))


def _with_calibration(recipe: Recipe, source: Source, device: torch.device) -> Recipe:
    if not recipe.needs_data:
        return recipe
    if source.tokenizer is None:
        raise CompressError(
            "calibration needs a tokenizer, and the model has none: add one, or use --effort fast"
        )
    samples, seq_len = DEFAULT_CALIBRATION[device.type]
    asked, longest = recipe.calibration, context_length(source.config)
    if longest and asked.seq_len and asked.seq_len > longest:
        raise CompressError(
            f"windows of {asked.seq_len} tokens are longer than the model's context: "
            f"use --seq-len {longest} or less"
        )
    seq_len = asked.seq_len or min(seq_len, longest or seq_len)
    return recipe.with_calibration(asked.samples or samples, seq_len)


def _plain_specs(
    model: StreamedModel, block: str | None, packed: Mapping[str, Choice]
) -> dict[str, TensorSpec]:
    emptied = {f"{name}.weight" for name in packed}
    return {
        name: TensorSpec((0,) if name in emptied else tuple(tensor.shape), model.dtype_of(name))
        for name, tensor in model.stored_tensors(block).items()
    }
