"""The schemes and methods that a recipe can name."""

from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from compress.display import Table, Tabular
from compress.formats import FORMATS
from compress.kernels import cpu
from compress.kernels.base import has_kernels
from compress.kernels.plugins import KERNELS
from compress.kv import CACHE_METHODS, CachePolicy
from compress.kv.registry import CacheMethod
from compress.prune.experts import EXPERTS
from compress.prune.masks import MASKS
from compress.prune.units import UNITS
from compress.recipe.prune import BLOCK_CHOICES
from compress.recipe.prune import METHODS as PRUNING
from compress.recipe.quantize import TYPICAL_SHAPE, go_together
from compress.recipe.schemes import RECOMMENDED, Scheme, all_schemes
from compress.solve import METHODS, Method


@dataclass(frozen=True)
class SchemeEntry:
    name: str
    bits_per_weight: float
    needs_data: bool
    cpu: str
    gpu: str
    summary: str
    recommended: bool

    @staticmethod
    def of(scheme: Scheme) -> "SchemeEntry":
        format = scheme.layout(*TYPICAL_SHAPE).format
        bits = round(8 * format.nbytes / format.size, 2)
        gpu = "Triton" if has_kernels(format) else "reference"
        paths = {"cpu": cpu.path_of(format), "cuda": gpu}
        paths |= {d: kernel.name for (f, d), kernel in KERNELS.items() if f is type(format)}
        facts = bits, scheme.needs_data, paths["cpu"], paths["cuda"], scheme.summary
        return SchemeEntry(scheme.name, *facts, scheme.name in RECOMMENDED)


@dataclass(frozen=True)
class MethodEntry:
    name: str
    needs_data: bool
    default_scheme: str
    schemes: list[str]
    summary: str
    recommended: bool

    @staticmethod
    def of(method: Method) -> "MethodEntry":
        able = [scheme.name for scheme in all_schemes() if go_together(scheme, method)]
        return MethodEntry(
            method.name, method.needs_data, method.scheme, able, method.summary, method.recommended
        )


@dataclass(frozen=True)
class PruningEntry:
    name: str
    prunes: list[str]  # The kinds of `--prune` that take it.
    summary: str
    recommended: bool

    @staticmethod
    def all() -> list["PruningEntry"]:
        """The default of each kind is the recommended one."""
        functions = {name: method.prune for name, method in UNITS.items()} | EXPERTS | MASKS
        summaries = {name: _summary(function) for name, function in functions.items()}
        return [
            PruningEntry(
                name,
                [kind for kind, (names, _) in PRUNING.items() if name in names],
                summary,
                any(names[0] == name for names, _ in PRUNING.values()),
            )
            for name, summary in (summaries | BLOCK_CHOICES).items()
        ]


@dataclass(frozen=True)
class CacheEntry:
    name: str
    kind: str
    needs_data: bool
    options: dict[str, Any]
    summary: str
    recommended: bool

    @staticmethod
    def of(method: type[CacheMethod]) -> "CacheEntry":
        kind = "policy" if issubclass(method, CachePolicy) else "quantizer"
        summary = _summary(method)
        options = {name: field.default for name, field in method.model_fields.items()}
        return CacheEntry(
            method.name, kind, method.calibrated, options, summary, method.recommended
        )


Entry = TypeVar("Entry", SchemeEntry, MethodEntry, PruningEntry, CacheEntry)


@dataclass(frozen=True, repr=False)
class Catalog(Tabular):
    schemes: list[SchemeEntry]
    methods: list[MethodEntry]
    pruning: list[PruningEntry]
    caches: list[CacheEntry]
    problems: list[str]  # With plug-ins.

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def tables(self) -> list[Table]:
        """The recommended entries come last, where a terminal leaves them in view."""
        others = self._tables(False, "Other schemes", "For comparison")
        first_choices = self._tables(True, "Recommended", "Recommended")
        notes = [
            "Bits are for each weight of a {}×{} matrix, scales included.".format(*TYPICAL_SHAPE),
            "On a CPU, integer matmuls are the fastest, most of all on prompts. "
            "The reference path is slow.",
            "If in doubt, give no scheme and no method, or give --target-size.",
            *self.problems,
        ]
        return [*others, *first_choices[:-1], replace(first_choices[-1], notes=notes)]

    def _tables(self, recommended: bool, schemes_title: str, title: str) -> list[Table]:
        def data(entry: SchemeEntry | MethodEntry | CacheEntry) -> str:
            return "needed" if entry.needs_data else "no"

        def chosen(entries: list[Entry]) -> list[Entry]:
            return [entry for entry in entries if entry.recommended == recommended]

        schemes = [
            (s.name, f"{s.bits_per_weight:.2f}", data(s), s.cpu, s.gpu, s.summary)
            for s in chosen(self.schemes)
        ]
        methods = [(m.name, data(m), m.default_scheme, m.summary) for m in chosen(self.methods)]
        pruning = [(p.name, ", ".join(p.prunes), p.summary) for p in chosen(self.pruning)]
        caches = [(c.name, c.kind, data(c), c.summary) for c in chosen(self.caches)]
        return [
            Table(("Scheme", "Bits", "Data", "CPU", "GPU", "Holds"), schemes, title=schemes_title),
            Table(("Method", "Data", "Default scheme", "What it does"), methods, title=title),
            Table(("Pruning method", "Prunes", "What it does"), pruning, title=title),
            Table(("KV cache", "Kind", "Data", "What it does"), caches, title=title),
        ]


def catalog() -> Catalog:
    methods, problems = METHODS.usable()
    problems += FORMATS.usable()[1]
    caches, broken = CACHE_METHODS.usable()
    return Catalog(
        [SchemeEntry.of(scheme) for scheme in all_schemes()],
        [MethodEntry.of(method) for method in methods],
        PruningEntry.all(),
        sorted(map(CacheEntry.of, caches), key=lambda entry: entry.kind == "policy"),
        problems + broken,
    )


def _summary(documented: object) -> str:
    return (documented.__doc__ or "").partition("\n")[0]
