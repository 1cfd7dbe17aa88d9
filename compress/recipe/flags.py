"""The recipe that flags stand for, or that a file holds."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from compress.errors import CompressError, first_line, unknown
from compress.recipe import prune as pruning
from compress.recipe.decompose import Decompose
from compress.recipe.prune import Prune
from compress.recipe.quantize import Quantize
from compress.recipe.recipe import GGUF, Recipe, Step, engine_name
from compress.recipe.recover import Recover
from compress.recipe.section import plain_key
from compress.recipe.target import Target
from compress.solve import METHODS

EFFORTS = {"fast": "rtn", "balanced": "gptq", "best": "gptq"}  # With the method of each.
LARGEST_FILE = 1 << 24
BAD = "bad option"


def make_recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    scheme: str | None = None,
    method: str | None = None,
    group_size: int | None = None,
    rotate: bool = False,
    prune: str | Sequence[str] = (),
    decompose: str | None = None,
    entropy: bool = False,
    kv: str | None = None,
    export_to: str | None = None,
    target: Mapping[str, Any] | None = None,
    effort: str | None = None,
    minutes: float | None = None,
    ignore: str | Sequence[str] = (),
    embedding_bits: int | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    seed: int | None = None,
) -> Recipe:
    """Flags that are not about a step override a file's."""
    effort, specs = _known_effort(effort), [prune] if isinstance(prune, str) else list(prune)
    goal = _given(**target or {})
    step = _given(scheme=scheme, method=method, group_size=group_size, rotate=rotate or None)
    others = _given(embedding_bits=embedding_bits, entropy=entropy or None, kv=kv, seed=seed)
    others |= _given(export_to=export_to)
    if minutes is not None and effort != "best":
        raise CompressError("--minutes is the time for distillation: add --effort best")
    if recipe is None:
        is_fast, steps = effort == "fast", list[Step]()
        # --method names a way to prune, unless there is a scheme for it to be about.
        prunes_by = (
            step.pop("method") if set(step) == {"method"} and _prunes(method, specs) else None
        )
        steps += [_prune(spec, prunes_by, is_fast) for spec in specs]
        if decompose is not None:
            steps.append(_validated(Decompose, {"spec": decompose, "calibrated": not is_fast}, BAD))
        if step or not (steps or goal or entropy or kv is not None):
            usual = {"scheme": "Q4_K_M"} if engine_name(export_to) == GGUF else {}
            steps.append(_quantize(step if group_size else usual | step, effort))
        if effort == "best":
            steps.append(_validated(Recover, _given(minutes=minutes), BAD))
        aim = _validated(Target, goal | {"calibrated": not is_fast}, BAD) if goal else None
        base = _validated(Recipe, {"steps": steps, "target": aim} | others, BAD)
    elif step or specs or goal or decompose or effort:
        raise CompressError(
            "a recipe has its own steps: put the scheme, method, group size, rotation, pruning and "
            "target in it, and leave out those options and --effort"
        )
    elif isinstance(recipe, Mapping):
        base = _validated(Recipe, recipe, "bad recipe")
    else:
        base = _validated(Recipe, _read(Path(recipe)), f"bad recipe {os.fspath(recipe)}")

    merged = base.to_dict() | others
    merged["calibration"] |= _given(samples=samples, seq_len=seq_len)
    merged["ignore"] += [ignore] if isinstance(ignore, str) else ignore
    return _validated(Recipe, merged, BAD)


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _known_effort(effort: str | None) -> str | None:
    if effort is not None and effort.lower() not in EFFORTS:
        raise unknown("effort", effort, EFFORTS)
    return effort and effort.lower()


def _quantize(given: dict[str, Any], effort: str | None) -> Quantize:
    method = given.get("method")
    if effort == "fast" and method and METHODS[method].needs_data:
        raise CompressError(f"{method} needs data, and --effort fast uses none: drop one of them")
    step: Quantize = _validated(Quantize, {"method": EFFORTS.get(effort or "")} | given, BAD)
    if effort == "fast" and step.needs_data:
        raise CompressError(
            f"{step.scheme} has a static scale for its inputs, and --effort fast has "
            "no data to set it: use --method rtn, or FP8_DYNAMIC, NVFP4A16 or MXFP4"
        )
    return step


def _prunes(method: str | None, specs: list[str]) -> bool:
    kinds = [_validated(Prune, {"spec": spec}, BAD).what for spec in specs]
    return any(str(method).strip().lower() in pruning.METHODS[kind][0] for kind in kinds)


def _prune(spec: str, method: str | None, is_fast: bool) -> Prune:
    methods, without_data = pruning.METHODS[_validated(Prune, {"spec": spec}, BAD).what]
    own = method if str(method).strip().lower() in methods else None
    step: Prune = _validated(
        Prune, {"spec": spec, "method": own or (without_data if is_fast else None)}, BAD
    )
    if is_fast and step.needs_data:
        raise CompressError(
            f"{step.method} needs data, and --effort fast uses none: drop one of them"
        )
    return step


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

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        """To YAML, 2:4 is a number in base 60."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)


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
