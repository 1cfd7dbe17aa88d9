"""A recipe is a list of steps. They apply in the order prune, decompose, quantize, recover."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import BeforeValidator, Field, field_validator, model_validator

from compress.errors import unknown
from compress.formats import Integer
from compress.kv import Spec
from compress.recipe.decompose import Decompose
from compress.recipe.prune import Prune
from compress.recipe.quantize import TYPICAL_SHAPE, Quantize
from compress.recipe.recover import Recover
from compress.recipe.schemes import SCHEMES, find_scheme
from compress.recipe.section import Patterns, Section, plain_key
from compress.recipe.target import Target

VERSION = 1
COMPRESSED_TENSORS, GGUF, MLX, ONNX = "compressed-tensors", "gguf", "mlx", "onnx"
EXPORTS = ("dense", COMPRESSED_TENSORS, GGUF, MLX, ONNX)
SAMPLES_PER_HELD_OUT = 8

Step = Quantize | Prune | Decompose | Recover
KINDS: dict[str, type[Step]] = {
    "quantize": Quantize,
    "prune": Prune,
    "decompose": Decompose,
    "recover": Recover,
}
S = TypeVar("S", bound=Step)


def _kind_of(given: object) -> str:
    if not isinstance(given, Mapping):
        return getattr(given, "kind", "quantize")
    fields = {plain_key(key): value for key, value in given.items()}
    named = next((kind for kind in ("prune", "decompose") if kind in fields), "quantize")
    return plain_key(fields.get("kind") or named)


def _scheme_of(given: object) -> str:
    fields = given if isinstance(given, Mapping) else getattr(given, "__dict__", {})
    named = next((value for key, value in fields.items() if plain_key(key) == "scheme"), "")
    return plain_key(named).upper()


def engine_name(typed: object) -> str:
    return plain_key(typed).replace("_", "-")


def _step(given: object) -> Step:
    """`prune: 2:4` is short for a kind and a spec."""
    kind = _kind_of(given)
    if kind not in KINDS:
        raise unknown("kind of step", kind, KINDS)
    if isinstance(given, Mapping):
        fields = {"spec" if plain_key(k) == kind else plain_key(k): v for k, v in given.items()}
        given = fields | {"kind": kind}
    return KINDS[kind].model_validate(given)


class Calibration(Section):
    """How much text to calibrate on.

    Attributes:
        samples: The number of samples. The default follows the device and the model.
        seq_len: The tokens in each.
        held_out: Further samples, on which results are checked. By default there are some only if
            a step needs them.
    """

    samples: int | None = Field(default=None, gt=0)
    seq_len: int | None = Field(default=None, gt=1)
    held_out: int | None = Field(default=None, gt=0)


class Recipe(Section):
    """All that decides a run's result, apart from the model and the text.

    Attributes:
        version: That of the recipe's format.
        steps: What to do. Where several of a kind match a matrix, the last one holds.
        target: A size or a loss to meet, in place of steps for single matrices.
        ignore: Patterns of modules to leave alone.
        embedding_bits: 4, 6, 8 or 16, for the embedding and the head. The default follows the
            scheme, or is left to the target.
        embedding: A quantizing step for the embedding, in place of `embedding_bits`.
        head: The same for the head.
        lookup_weight: For a tied head, how much its error as an embedding counts. A target records
            what it measured.
        entropy: Whether every tensor is entropy-coded.
        kv: The KV cache that the checkpoint generates with.
        export_to: The export format that must be able to hold the result.
        calibration: How much text to calibrate on.
        seed: Chooses the samples.
    """

    version: int = VERSION
    steps: tuple[Annotated[Step, BeforeValidator(_step)], ...] = ()
    target: Target | None = None
    ignore: Patterns = ()
    embedding_bits: Literal[4, 6, 8, 16] | None = None
    embedding: Quantize | None = None
    head: Quantize | None = None
    lookup_weight: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    entropy: bool = False
    kv: str | None = None
    export_to: str | None = None
    calibration: Calibration = Calibration()
    seed: int = Field(default=0, ge=0, lt=1 << 63)

    @classmethod
    def _defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        if engine_name(given.get("export_to")) == COMPRESSED_TENSORS:
            return {"embedding_bits": 16}
        if "target" in given:
            return {"embedding_bits": Target.model_validate(given["target"]).bits and 8}
        steps = given.get("steps")
        schemes = [
            SCHEMES.get(_scheme_of(step), SCHEMES["W4A16"])
            for step in (steps if isinstance(steps, list | tuple) else ())
            if _kind_of(step) == "quantize"
        ]
        return {"embedding_bits": max((scheme.embedding_bits for scheme in schemes), default=16)}

    @field_validator("export_to")
    @classmethod
    def _known_engine(cls, name: str) -> str | None:
        if engine_name(name) not in EXPORTS:
            raise unknown("format", name, EXPORTS)
        return None if engine_name(name) == "dense" else engine_name(name)

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"this release reads version {VERSION}: upgrade compress-toolkit")
        return version

    @field_validator("kv")
    @classmethod
    def _known_cache(cls, spec: str) -> str:
        return str(Spec.parse(spec))

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        kinds = [step.what for step in self.structured_pruning] + ["recover"] * len(
            self.of(Recover)
        )
        by_matrix = len(self.steps) > len(kinds)
        if not (
            self.steps or self.target or self.entropy or self.kv or self.embedding or self.head
        ):
            raise ValueError("steps: there must be at least 1")
        if twice := [kind for kind in kinds if kinds.count(kind) > 1]:
            raise ValueError(f"{twice[0]} is asked for twice: keep one")
        if self.recovery and not (by_matrix or self.structured_pruning or self.target):
            raise ValueError("nothing is lost, so there is nothing to recover: drop --effort best")
        if self.target and by_matrix:
            raise ValueError(
                "a target chooses each matrix's form: give no scheme, sparsity or ranks"
            )
        if self.target and self.entropy and (self.target.bits or 0) > 8:
            raise ValueError("with --entropy, --target-bits is from 2 to 8")
        for step in self.quantizers:
            if step.layout(*TYPICAL_SHAPE).coded_bits and not self.entropy:
                raise ValueError(f"{step.method} leaves the bits to the coder: add --entropy")
            if self.recovery and not step.solver.trainable:
                raise ValueError(f"what {step.method} makes can't be trained: drop --effort best")
        if self.recovery and self.recovery.rate_penalty and not self.entropy:
            raise ValueError("rate_penalty saves bits only for the coder: add --entropy")
        if any(step.nests for step in self.structured_pruning) and not self._can_be_narrowed():
            raise ValueError("nested widths take plain integers, such as W4A16, or no scheme")
        return self

    def _can_be_narrowed(self) -> bool:
        formats = [step.layout(*TYPICAL_SHAPE).format for step in self.of(Quantize)]
        has_others = self.target or self.of(Decompose) or any(s.pattern for s in self.of(Prune))
        return not has_others and all(isinstance(format, Integer) for format in formats)

    def of(self, kind: type[S]) -> list[S]:
        return [step for step in self.steps if isinstance(step, kind)]

    @property
    def quantizers(self) -> list[Quantize]:
        return self.of(Quantize) + [step for step in (self.embedding, self.head) if step]

    @property
    def is_lossless(self) -> bool:
        """Whether all that it does is entropy coding."""
        return self.entropy and not (self.steps or self.target or self.quantizers or self.kv)

    @property
    def uses_gguf_types(self) -> bool:
        return self.export_to == GGUF or any(find_scheme(s.scheme).is_gguf for s in self.quantizers)

    @property
    def structured_pruning(self) -> list[Prune]:
        """The steps that change the model's shapes."""
        return [step for step in self.of(Prune) if step.pattern is None]

    @property
    def recovery(self) -> Recover | None:
        return next(iter(self.of(Recover)), None)

    @property
    def calibrates_weights(self) -> bool:
        steps = [*self.steps, *self.quantizers]
        return any(step.needs_data for step in steps) or bool(
            self.target and self.target.calibrated
        )

    @property
    def calibrates_cache(self) -> bool:
        return self.kv is not None and Spec.parse(self.kv).calibrated

    @property
    def needs_data(self) -> bool:
        return self.calibrates_weights or self.calibrates_cache

    @property
    def needs_sensitivity(self) -> bool:
        """Whether its formats or ranks depend on a sensitivity analysis."""
        return (
            bool(self.target and self.target.calibrated)
            or any(step.needs_sensitivity for step in self.of(Decompose))
            or any(step.solver.weighs_rows for step in self.quantizers)
        )

    @property
    def scales_channels(self) -> bool:
        by_target = bool(self.target and self.target.calibrated)
        return by_target or any(step.scales_channels for step in self.quantizers)

    @property
    def held_out(self) -> int:
        """The number of further samples on which results are checked."""
        if self.calibration.held_out:
            return self.calibration.held_out
        if self.recovery or (self.target and self.target.max_kl):
            return max(2, (self.calibration.samples or 0) // SAMPLES_PER_HELD_OUT)
        return 0

    @property
    def fresh(self) -> int:
        """The number of samples beyond those, which spare training from seeing any text twice."""
        repeats = max(0, self.recovery.epochs - 1) if self.recovery else 0
        return repeats * (self.calibration.samples or 0)

    def with_changes(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_calibration(self, **changes: int | None) -> Self:
        return self.with_changes(calibration=self.calibration.model_copy(update=changes))

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False)
