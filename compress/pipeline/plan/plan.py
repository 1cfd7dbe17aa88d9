"""Everything about a run that is settled before its matrices are solved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from compress.display import Table, Tabular
from compress.formats import Format
from compress.models.source.kinds import TEXT, input_kind
from compress.pipeline.allocate.sensitivity import Sensitivity
from compress.pipeline.job import Job
from compress.pipeline.plan import tables
from compress.pipeline.plan.assign import Assignment
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.needs import Needs, estimate_needs
from compress.pipeline.plan.parts import Part
from compress.pipeline.plan.sizes import Sizes, size_of_parts
from compress.pipeline.plan.timing import estimate_seconds
from compress.pipeline.shrink.plan import Shrinkage
from compress.recipe import Recipe

# How much a tied head's error as an embedding counts, against its outputs', unless it is measured.
LOOKUP_WEIGHT = 0.1


@dataclass(frozen=True, repr=False, kw_only=True)
class Plan(Tabular):
    """What a run will make, and what that will take.

    Attributes:
        job: What was asked for.
        recipe: The recipe that is carried out and recorded, in which a target has become steps.
        index: The model, with its final shapes.
        assignment: The treatment of each matrix.
        parts: The shards: what is outside the blocks, and then each block.
        original_bytes: The size of the source.
        shrinkage: The structured pruning that comes first, if any.
        sensitivity: The sensitivity analysis, if there has been one.
        predicted_kl: What the analysis predicts for a target's choices.
        curve: For a target's dry run, other sizes with their predicted KL.
        notes: What the user should know.
    """

    job: Job
    recipe: Recipe
    index: ModelIndex
    assignment: Assignment
    parts: list[Part]
    original_bytes: int
    shrinkage: Shrinkage | None = None
    sensitivity: Sensitivity | None = None
    predicted_kl: float | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @cached_property
    def formats(self) -> dict[str, Format]:
        """The format of each compressed matrix."""
        return {name: format for part in self.parts for name, format in part.formats.items()}

    @cached_property
    def sizes(self) -> Sizes:
        return size_of_parts(self.index, self.parts)

    @cached_property
    def needs(self) -> Needs:
        """The memory and disk that the work needs."""
        job, recipe = self.job, self.recipe
        needs = estimate_needs(job.original, job.recipe, job.device, job.writes_text)
        copies = sum(map(bool, (self.shrinkage, recipe.recovery, recipe.entropy)))
        return Needs(needs.memory, needs.scratch + copies * self.resident_bytes)

    @property
    def weight_bytes(self) -> int:
        return self.sizes.weight_bytes

    @property
    def resident_bytes(self) -> int:
        return self.sizes.resident_bytes

    @property
    def bits_per_weight(self) -> float:
        return self.sizes.bits_per_weight

    @property
    def coverage(self) -> float:
        """The fraction of the parameters that is compressed."""
        return sum(format.size for format in self.formats.values()) / self.index.parameters

    @property
    def is_bound(self) -> bool:
        """Whether the sizes are upper bounds, because a method or the coder has yet to choose."""
        layouts = (layout for part in self.parts for layout in part.layouts.values())
        return self.recipe.entropy or any(layout.is_bound for layout in layouts)

    @property
    def corrects_errors(self) -> bool:
        """Whether any matrix is corrected towards the original, which must then run too."""
        return any(treatment.error_correction for treatment in self.assignment.values())

    @property
    def tied(self) -> dict[str, str]:
        """The head and any further embeddings, with the packed embedding that they share."""
        structure = self.index.structure
        if structure.embedding not in self.formats:
            return {}
        heads = [structure.head] if structure.tied and structure.head else []
        return dict.fromkeys([*structure.twins, *heads], str(structure.embedding))

    @property
    def lookup_weight(self) -> float:
        measured = self.sensitivity and self.sensitivity.lookup_weight
        return self.recipe.lookup_weight or measured or LOOKUP_WEIGHT

    @property
    def media(self) -> str | None:
        """What the model is calibrated on, if that is not text."""
        kind = input_kind(self.index.source.model)
        return None if kind == TEXT else kind

    @cached_property
    def seconds(self) -> float:
        """A rough estimate of the run's time. Asking for it times the device for a moment."""
        return estimate_seconds(self.job, self.index, self.assignment)

    def resolved(self, formats: Mapping[str, Format]) -> "Plan":
        """Returns the plan with the formats that the solvers have chosen within its bounds."""
        return replace(self, parts=[part.resolved(formats) for part in self.parts])

    def to_dict(self) -> dict[str, Any]:
        return tables.plan_record(self)

    def tables(self) -> list[Table]:
        return tables.plan_tables(self)
