"""A recipe is an ordered list of steps. The flags are shorthand for one."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import Field, ValidationError, field_validator, model_validator

from compress.errors import CompressError, first_line, unknown
from compress.kv import Spec
from compress.recipe.quantize import Quantize
from compress.recipe.section import Patterns, Section, plain_key
from compress.solve import METHODS

VERSION = 1
EFFORTS = {"fast": "rtn", "balanced": "gptq"}  # With the method that each stands for.
LARGEST_FILE = 1 << 24


class Calibration(Section):
    """How much text to calibrate on. The defaults follow the device."""

    samples: int | None = Field(default=None, gt=0)
    seq_len: int | None = Field(default=None, gt=1)


class Recipe(Section):
    version: int = VERSION
    steps: tuple[Quantize, ...] = ()  # Where several match, the last one holds.
    ignore: Patterns = ()
    embedding_bits: Literal[4, 6, 8, 16] = 8
    kv: str | None = None
    calibration: Calibration = Calibration()
    seed: int = Field(default=0, ge=0, lt=1 << 63)

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"this release reads version {VERSION}: upgrade compress-toolkit")
        return version

    @classmethod
    def _defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {} if given.get("steps") else {"embedding_bits": 16}

    @field_validator("kv")
    @classmethod
    def _known_cache(cls, spec: str) -> str:
        return str(Spec.parse(spec))

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.steps or self.kv):
            raise ValueError("steps: there must be at least one")
        return self

    @property
    def calibrates_weights(self) -> bool:
        return any(step.needs_data for step in self.steps)

    @property
    def calibrates_cache(self) -> bool:
        return self.kv is not None and Spec.parse(self.kv).calibrated

    @property
    def needs_data(self) -> bool:
        return self.calibrates_weights or self.calibrates_cache

    def with_calibration(self, samples: int, seq_len: int) -> Self:
        return self.model_copy(
            update={"calibration": Calibration(samples=samples, seq_len=seq_len)}
        )

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False)


def make_recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    scheme: str | None = None,
    method: str | None = None,
    group_size: int | None = None,
    rotate: bool = False,
    kv: str | None = None,
    effort: str | None = None,
    ignore: str | Sequence[str] = (),
    embedding_bits: int | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    seed: int | None = None,
) -> Recipe:
    """The recipe that the flags stand for. Those that are not about a step override a file's."""
    quantizes = kv is None or any([scheme, method, group_size, rotate])
    method = _method_for(effort, method)
    step = {"scheme": scheme, "method": method, "group_size": group_size, "rotate": rotate or None}
    if recipe is None and not quantizes:
        base = _validated(Recipe, {"kv": kv}, "bad option")
    elif recipe is None:
        base = Recipe(steps=(_validated(Quantize, step, "bad option"),))
        if effort and effort.lower() == "fast" and base.needs_data:
            raise CompressError(
                f"{base.steps[0].scheme} has a static scale for its inputs, and --effort fast has "
                "no data to set it: use --method rtn, or FP8_DYNAMIC, NVFP4A16 or MXFP4"
            )
    elif any(value is not None for value in step.values()):
        raise CompressError(
            "a recipe has its own steps: put the scheme, method, group size and rotation in it, "
            "and leave out those options and --effort"
        )
    elif isinstance(recipe, Mapping):
        base = _validated(Recipe, recipe, "bad recipe")
    else:
        base = _validated(Recipe, _read(Path(recipe)), f"bad recipe {os.fspath(recipe)}")

    def given(**values: object) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value is not None}

    merged = base.to_dict() | given(embedding_bits=embedding_bits, kv=kv, seed=seed)
    merged["calibration"] |= given(samples=samples, seq_len=seq_len)
    merged["ignore"] += [ignore] if isinstance(ignore, str) else ignore
    return _validated(Recipe, merged, "bad option")


def _method_for(effort: str | None, method: str | None) -> str | None:
    if effort is None:
        return method
    if effort.lower() not in EFFORTS:
        raise unknown("effort", effort, EFFORTS)
    if effort.lower() == "fast" and method and METHODS[method].needs_data:
        raise CompressError(f"{method} needs data, and --effort fast uses none: drop one of them")
    return method or EFFORTS[effort.lower()]


class _Loader(yaml.SafeLoader):
    """A forgotten dash joins two steps, and YAML would silently keep the second."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if plain_key(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} gives {key.value} twice")
            seen.add(plain_key(key.value))
        return node


def _read(path: Path) -> object:
    try:
        if path.stat().st_size > LARGEST_FILE:
            raise CompressError(f"{path} is over 16 MB, so it is no recipe: check the path")
        content = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise CompressError(f"cannot read the recipe {path}: {error.strerror}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise CompressError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | list):
        raise CompressError(f"{path} holds no recipe: it needs a list under `steps:`")
    return {"steps": content} if isinstance(content, list) else content


def _validated(cls: Any, fields: object, context: str) -> Any:
    try:
        return cls.model_validate(fields)
    except ValidationError as error:
        raise CompressError(f"{context}: {first_line(error)}") from error
