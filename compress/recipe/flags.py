"""The recipe that flags stand for, or that a file holds."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from compress.errors import CompressError, first_line, unknown
from compress.recipe import prune as pruning
from compress.recipe.decompose import Decompose
from compress.recipe.options import RunOptions
from compress.recipe.prune import Prune
from compress.recipe.quantize import Quantize
from compress.recipe.recipe import GGUF, Recipe, Step, engine_name
from compress.recipe.recover import Recover
from compress.recipe.section import Section, plain_key
from compress.recipe.target import Target
from compress.solve import METHODS

EFFORTS = {"fast": "rtn", "balanced": "gptq", "best": "gptq"}  # With the method of each.
LARGEST_FILE = 1 << 24
BAD = "bad option"
USUAL_SCHEME = "W4A16"
SAFE_SCHEME = "W8A16"
TERNARY = "TERNARY"

S = TypeVar("S", bound=Section)


def make_recipe(options: RunOptions) -> Recipe:
    """The recipe of a run. Options that are not about a step override those of a recipe's file."""
    settings = _given(
        embedding_bits=options.embedding_bits,
        entropy=options.entropy or None,
        kv=options.kv,
        seed=options.seed,
        export_to=options.export_to,
    )
    if options.minutes is not None and _effort(options) != "best":
        raise CompressError("--minutes is the time for distillation: add --effort best")
    recipe = _from_flags(options, settings) if options.recipe is None else _from_file(options)

    merged = recipe.to_dict() | settings
    merged["calibration"] |= _given(samples=options.samples, seq_len=options.seq_len)
    merged["ignore"] += _listed(options.ignore)
    return _validated(Recipe, merged, BAD)


def without_data(options: RunOptions) -> RunOptions:
    """The options for a model that has no calibration data, and can't write any.

    Such models, speech recognisers above all, can be ruined by 4 bits without calibration. So where
    the scheme was left open, it gets 8.
    """
    if options.recipe is not None:
        return options
    if (
        options.effort is None
        and options.method is None
        and make_recipe(options).calibrates_weights
    ):
        options = replace(options, effort="fast")
    steps = make_recipe(options).of(Quantize)
    if options.scheme is None and any(s.scheme == USUAL_SCHEME and not s.needs_data for s in steps):
        options = replace(options, scheme=SAFE_SCHEME)
    return options


def for_ternary_weights(options: RunOptions) -> RunOptions:
    """Where the options leave the scheme open, weights that are ternary are stored as they are."""
    others = options.recipe, options.effort, options.prune, options.decompose, options.export_to
    if any(others) or _goal(options) or _quantizing(options).keys() - {"scheme"}:
        return options
    if (options.scheme or ("" if options.entropy else TERNARY)).upper() != TERNARY:
        return options
    return replace(options, scheme=TERNARY, group_size=-1, effort="fast")


def _from_flags(options: RunOptions, settings: dict[str, Any]) -> Recipe:
    effort, pruning_specs = _effort(options), _listed(options.prune)
    quantizing, goal = _quantizing(options), _goal(options)
    is_fast = effort == "fast"
    # --method names a way to prune, unless there is a scheme for it to be about.
    pruning_method = None
    if set(quantizing) == {"method"} and _prunes(options.method, pruning_specs):
        pruning_method = quantizing.pop("method")

    steps: list[Step] = [_prune(spec, pruning_method, is_fast) for spec in pruning_specs]
    if options.decompose is not None:
        fields = {"spec": options.decompose, "calibrated": not is_fast}
        steps.append(_validated(Decompose, fields, BAD))
    if quantizing or not (steps or goal or options.entropy or options.kv is not None):
        if engine_name(options.export_to) == GGUF and not options.group_size:
            quantizing.setdefault("scheme", "Q4_K_M")
        steps.append(_quantize(quantizing, effort))
    if effort == "best":
        steps.append(_validated(Recover, _given(minutes=options.minutes), BAD))
    target = _validated(Target, goal | {"calibrated": not is_fast}, BAD) if goal else None
    return _validated(Recipe, {"steps": steps, "target": target} | settings, BAD)


def _from_file(options: RunOptions) -> Recipe:
    steps = _quantizing(options), _goal(options), options.prune, options.decompose, options.effort
    if any(steps):
        raise CompressError(
            "a recipe has its own steps: put the scheme, method, group size, rotation, pruning and "
            "target in it, and leave out those options and --effort"
        )
    assert options.recipe is not None
    if isinstance(options.recipe, Mapping):
        fields, context = options.recipe, "bad recipe"
    else:
        fields, context = _read(Path(options.recipe)), f"bad recipe {os.fspath(options.recipe)}"
    if options.entropy:  # Some steps are refused without it.
        fields = {k: v for k, v in fields.items() if plain_key(k) != "entropy"} | {"entropy": True}
    return _validated(Recipe, fields, context)


def _quantizing(options: RunOptions) -> dict[str, Any]:
    return _given(
        scheme=options.scheme,
        method=options.method,
        group_size=options.group_size,
        rotate=options.rotate or None,
    )


def _goal(options: RunOptions) -> dict[str, Any]:
    max_kl = options.max_kl
    if options.min_cosine is not None:
        if max_kl is not None or not 0 < options.min_cosine < 1:
            raise CompressError("--min-cosine is between 0 and 1, and takes the place of --max-kl")
        max_kl = round(1 - options.min_cosine, 12)  # That is an embedder's loss.
    return _given(
        size=options.target_size,
        bits=options.target_bits,
        memory=options.target_memory,
        context=options.context,
        max_kl=max_kl,
    )


def _listed(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) and given else list(given or ())


def _given(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _effort(options: RunOptions) -> str | None:
    if options.effort is not None and options.effort.lower() not in EFFORTS:
        raise unknown("effort", options.effort, EFFORTS)
    return options.effort and options.effort.lower()


def _quantize(given: dict[str, Any], effort: str | None) -> Quantize:
    method = given.get("method")
    if effort == "fast" and method and METHODS[method].needs_data:
        raise CompressError(f"{method} needs data, and --effort fast uses none: drop one of them")
    step = _validated(Quantize, {"method": EFFORTS.get(effort or "")} | given, BAD)
    if effort == "fast" and step.needs_data:
        raise CompressError(
            f"{step.scheme} has a static activation scale, and --effort fast has "
            "no data to set it: use --method rtn, or FP8_DYNAMIC, NVFP4A16 or MXFP4"
        )
    return step


def _prunes(method: str | None, specs: list[str]) -> bool:
    kinds = [_validated(Prune, {"spec": spec}, BAD).what for spec in specs]
    return any(str(method).strip().lower() in pruning.METHODS[kind][0] for kind in kinds)


def _prune(spec: str, method: str | None, is_fast: bool) -> Prune:
    methods, data_free = pruning.METHODS[_validated(Prune, {"spec": spec}, BAD).what]
    if str(method).strip().lower() not in methods:
        method = data_free[0] if is_fast and data_free else None
    step = _validated(Prune, {"spec": spec, "method": method}, BAD)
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


def _read(path: Path) -> Mapping[str, Any]:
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


def _validated(cls: type[S], fields: object, context: str) -> S:
    try:
        return cls.model_validate(fields)
    except ValidationError as error:
        raise CompressError(f"{context}: {first_line(error)}") from error
