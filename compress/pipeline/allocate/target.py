"""Turning a target into the best assignment that meets it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from compress.arch.memory import kv_bytes
from compress.display import size
from compress.errors import CompressError
from compress.exporters import EXPORTERS
from compress.formats import Trellis
from compress.kv.forward import CHUNK_TOKENS as QUANTIZED_CHUNK_TOKENS
from compress.models.source.config import context_length
from compress.pipeline.allocate.candidates import candidates_for
from compress.pipeline.allocate.sensitivity import Sensitivity
from compress.pipeline.plan.assign import Assignment, combine, end_steps, nothing_to_compress
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.sizes import Sizes, exported_size_of, size_of
from compress.pipeline.plan.treatment import Treatment
from compress.recipe import Recipe
from compress.runtime.cpu import CHUNK_TOKENS
from compress.solve.allocate import Option, allocate

CURVE_POINTS = 8
CORRECTIONS = 8
UNUSED = 1e-4  # The fraction of a budget that is not worth another round.
USUAL_CONTEXT = 4096
# The caches that --target-memory chooses from: the bits of a value, and about the KL that it adds.
CACHES = {None: (16.0, 0.0), "int8": (8.4, 1e-5), "int4": (4.4, 3e-3)}
EXACT_TOKENS = 52  # Of a quantized cache: its sinks, its window and its room to grow.

# The index of the option that each set of matrices takes, by the set's first name.
Choices = dict[str, int]


@dataclass(frozen=True)
class Decision:
    """An assignment, and an ordinary recipe that gives the same one."""

    recipe: Recipe
    assignment: Assignment
    predicted_kl: float | None = None
    notes: list[str] = field(default_factory=list)


class TargetSearch:
    """Chooses each matrix's candidate, so that the predicted KL is least within a budget."""

    def __init__(self, index: ModelIndex, recipe: Recipe, sensitivity: Sensitivity | None) -> None:
        self._index = index
        self._recipe = recipe
        self._sensitivity = sensitivity
        self._exporter = EXPORTERS.get(recipe.export_to or "")
        self._candidates = candidates_for(index, recipe)
        self._sets = {names[0]: names for names in self._candidates.sets()}
        if not self._sets:
            raise nothing_to_compress()
        figures = sensitivity.figures if sensitivity else {}
        self._options = {
            first: _summed([self._candidates.options(name, figures.get(name)) for name in names])
            for first, names in self._sets.items()
        }

    def decide(self, kl: float | None = None) -> Decision:
        """Meets the target. `kl` takes the place of its `max_kl`."""
        target = self._recipe.target
        assert target
        if target.max_kl:
            by_loss = {name: [(b, a) for a, b in each] for name, each in self._options.items()}
            return self._decision(allocate(by_loss, kl or target.max_kl))
        if target.memory:
            return self._for_memory(target.memory, target.context)
        if target.bits:
            return self._for_bits(target.bits)
        assert target.size is not None
        return self._for_size(target.size)

    def curve(self) -> list[tuple[int, float]]:
        """Sizes from the smallest to the largest that the candidates give, with their KL."""
        least = sum(min(each[:-1])[0] for each in self._options.values())
        most = sum(max(each[:-1])[0] for each in self._options.values())
        points = [allocate(self._options, b) for b in np.linspace(least, most, CURVE_POINTS)]
        fixed = self._sizes(points[0]).weight_bytes - self._cost(points[0])
        return [(int(fixed + self._cost(choices)), self._loss(choices)) for choices in points]

    def _for_bits(self, bits: float) -> Decision:
        per_bit = self._index.projection_size / 8

        def nbytes(sizes: Sizes) -> float:
            return sizes.bits_per_weight * per_bit

        if (choices := self._within(bits * per_bit, nbytes)) is None:
            least = math.ceil(self._smallest().bits_per_weight * 100) / 100
            raise _out_of_reach(f"{least} bits")
        return self._decision(choices)

    def _for_size(self, limit: int) -> Decision:
        others = self._index.caches.calibration_bytes
        if self._exporter:
            others += self._exporter.extra_bytes(self._index.source)
        if unchanged := self._unchanged(limit - others):
            return unchanged
        if (choices := self._within(limit - others, lambda sizes: sizes.weight_bytes)) is None:
            raise _out_of_reach(_megabytes(self._smallest().weight_bytes + others))
        return self._decision(choices)

    def _unchanged(self, limit: int) -> Decision | None:
        """The model without any rounding, if it fits as it is."""
        recipe = self._without_target()
        if size_of(self._index, self._assignment({}, recipe)).weight_bytes > limit:
            return None
        if not recipe.steps:
            recipe = recipe.with_changes(entropy=True)
        note = f"The model fits in {size(limit)} as it is, so no weight is rounded."
        return Decision(recipe, self._assignment({}, recipe), notes=[note])

    def _for_memory(self, limit: int, context: int | None) -> Decision:
        longest = context_length(self._index.source.config) or USUAL_CONTEXT
        context = context or min(USUAL_CONTEXT, longest)
        caches = self._caches()
        others = {spec: self._working_memory(spec, caches[spec][0], context) for spec in caches}
        fitting = {
            spec: choices
            for spec in caches
            if (choices := self._within(limit - others[spec], lambda sizes: sizes.resident_bytes))
        }
        if not fitting:
            raise _out_of_reach(_megabytes(self._smallest().resident_bytes + min(others.values())))
        best = next(iter(fitting))  # Guessed losses can't be weighed against a cache's.
        if self._sensitivity:
            best = min(fitting, key=lambda spec: self._loss(fitting[spec]) + caches[spec][1])
        decision = self._decision(fitting[best])
        note = (
            f"{size(others[best])} is left for the cache at {context:,} tokens, and working memory."
        )
        recipe = decision.recipe.with_changes(kv=best)
        return replace(decision, recipe=recipe, notes=[*decision.notes, note])

    def _caches(self) -> dict[str | None, tuple[float, float]]:
        if (spec := self._recipe.kv) is not None:  # Any other is counted as if it saved nothing.
            return {spec: CACHES.get(spec, CACHES[None])}
        return CACHES if self._index.caches.can_choose else {None: CACHES[None]}

    def _working_memory(self, spec: str | None, bits: float, context: int) -> int:
        """The bytes of a KV cache with this many bits for each value, and of activations."""
        index = self._index
        values = kv_bytes(index.source.model, 1, itemsize=1)
        cache = values * context * bits / 8
        if spec is not None:
            cache += values * 2 * EXACT_TOKENS
        tokens = min(context, QUANTIZED_CHUNK_TOKENS if spec else CHUNK_TOKENS)
        widest = max(matrix.shape[0] for matrix in index.projections.values())
        vocabulary = index.source.config.get_text_config().vocab_size
        return int(cache + 4 * (4 * tokens * widest + 2 * vocabulary))

    def _within(self, limit: float, nbytes: Callable[[Sizes], float]) -> Choices | None:
        """The best choices whose `nbytes` is at most the limit, if there are any.

        Headers and stored scales count too, so each round's true size corrects the next budget.
        """
        best = allocate(self._options, 0)
        room = limit - nbytes(self._sizes(best))
        if room < 0:
            return None
        budget, misses = self._cost(best) + room, 0
        for _ in range(CORRECTIONS):
            choices = allocate(self._options, budget)
            room = limit - nbytes(self._sizes(choices))
            if room < 0:
                budget = self._cost(choices) + room * 2**misses
                misses += 1
                continue
            if self._cost(choices) <= self._cost(best):
                break
            best, budget = choices, self._cost(choices) + room
            if misses or room < UNUSED * limit:
                break
        return best

    def _smallest(self) -> Sizes:
        return self._sizes(allocate(self._options, 0))

    def _sizes(self, choices: Choices) -> Sizes:
        assignment = self._assignment(self._treatments(choices), self._recipe)
        if self._exporter:
            return exported_size_of(self._index, assignment, self._exporter)
        return size_of(self._index, assignment)

    def _cost(self, choices: Choices) -> float:
        return sum(self._options[name][option][0] for name, option in choices.items())

    def _loss(self, choices: Choices) -> float:
        return sum(self._options[name][option][1] for name, option in choices.items())

    def _treatments(self, choices: Choices) -> dict[str, Treatment]:
        """The chosen candidates, in the order of their options. The last option is to have none."""
        candidates = self._candidates.treatments
        return {
            name: candidates[name][option]
            for first, option in sorted(choices.items(), key=lambda pair: pair[1])
            for name in self._sets[first]
            if option < len(candidates[name])
        }

    def _assignment(self, chosen: dict[str, Treatment], recipe: Recipe) -> Assignment:
        quantized = {name: each.quantize for name, each in chosen.items() if each.quantize}
        sparse = {name: each.sparsity for name, each in chosen.items() if each.sparsity}
        decompositions = {
            name: (each.decomposition, each.factors)
            for name, each in chosen.items()
            if each.decomposition and each.factors
        }
        quantized |= end_steps(self._index, recipe, quantized.values())
        return combine(self._index, recipe, quantized, sparse, decompositions)

    def _decision(self, choices: Choices) -> Decision:
        chosen = self._treatments(choices)
        assignment = self._assignment(chosen, self._recipe)
        ratio = self._index.source.nbytes() / size_of(self._index, assignment).resident_bytes
        note = f"A token reads 1/{ratio:.1f} of the bytes, on fast kernels."
        steps = [(each.quantize, self._index.shape(n)) for n, each in chosen.items()]
        if any(step and isinstance(step.layout(*shape).leaf, Trellis) for step, shape in steps):
            note += " A CPU decodes a trellis more slowly than integers of its width."
        predicted = self._loss(choices) if self._sensitivity else None
        return Decision(self._as_recipe(chosen), assignment, predicted, [note])

    def _as_recipe(self, chosen: dict[str, Treatment]) -> Recipe:
        """An ordinary recipe, with which the same data gives the same checkpoint."""
        recipe = self._without_target()
        users: dict[Treatment, list[str]] = {}
        for name, treatment in chosen.items():
            if name == self._index.structure.embedding:
                recipe = recipe.with_changes(embedding=treatment.quantize)
            elif name in self._index.ends:
                recipe = recipe.with_changes(head=treatment.quantize)
            else:
                users.setdefault(treatment, []).append(name)
        steps = [
            step.model_copy(update={"targets": tuple(names)})
            for treatment, names in users.items()
            for step in treatment.steps
        ]
        measured = self._sensitivity.lookup_weight if self._sensitivity else None
        lookup_weight = recipe.lookup_weight or measured or None
        return recipe.with_changes(steps=(*recipe.steps, *steps), lookup_weight=lookup_weight)

    def _without_target(self) -> Recipe:
        # Held-out samples are drawn together with the others, so their number decides those too.
        recipe = self._recipe.with_calibration(held_out=self._recipe.held_out or None)
        return recipe.with_changes(target=None, embedding_bits=recipe.embedding_bits or 16)


def _summed(lists: list[list[Option]]) -> list[Option]:
    """The options of several matrices that must all take the same one."""
    return [
        (sum(cost for cost, _ in together), sum(loss for _, loss in together))
        for together in zip(*lists, strict=True)
    ]


def _megabytes(nbytes: float) -> str:
    """Rounds up, to a size that can be typed as a target."""
    unit = 1e3 if nbytes < 1e6 else 1e5
    return f"{math.ceil(nbytes / unit) * unit / 1e6:g}MB"


def _out_of_reach(smallest: str) -> CompressError:
    return CompressError(f"the target can't be reached: the smallest that can is {smallest}")
