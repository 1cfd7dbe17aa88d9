"""Sharing statistics and solves among a team."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from pydantic import TypeAdapter
from safetensors.torch import load, save

from compress.checkpoint.report import Layer
from compress.formats import AnyFormat, Weight
from compress.pipeline.distributed import ALONE, Team
from compress.solve import Profile, Statistics

_DESCRIPTION: TypeAdapter[dict[str, tuple[AnyFormat, Layer]]]
_DESCRIPTION = TypeAdapter(dict[str, tuple[AnyFormat, Layer]])


@dataclass(frozen=True)
class Solved:
    weight: Weight
    layer: Layer


# Solves some matrices, with the help of the team that it is given.
Job = Callable[[Team], dict[str, Solved]]


def pool(team: Team, gathered: Statistics | Profile) -> None:
    """Adds in the other processes' sums, as if one had seen all the samples."""
    gathered.tokens = sum(team.counts(gathered.tokens))
    team.reduce(gathered.sums())
    if isinstance(gathered, Profile):
        team.reduce([gathered.peaks], largest=True)
        if gathered.statistics:
            pool(team, gathered.statistics)


def run_jobs(team: Team, jobs: Sequence[Job]) -> dict[str, Solved]:
    """Deals out the jobs if there are many, as with experts. Otherwise all share each job."""
    if team.size == 1 or len(jobs) < 2 * team.size:
        return {name: solved for job in jobs for name, solved in job(team).items()}
    results = [job(ALONE) for job in jobs[team.rank :: team.size]]
    if len(results) * team.size < len(jobs):  # Every process takes part in every exchange.
        results.append({})
    turns = [_exchange(team, result) for result in results]
    return {name: solved for turn in turns for each in turn for name, solved in each.items()}


def solve_by_rows(team: Team, rows: int, splits: bool, solve: Callable[[slice], Weight]) -> Weight:
    """Divides the rows among the processes if `splits` is set. Otherwise the leader takes all."""
    if team.size == 1:
        return solve(slice(0, rows))
    workers = min(team.size, rows) if splits else 1
    results = {}
    if team.rank < workers:
        weight = solve(slice(rows * team.rank // workers, rows * (team.rank + 1) // workers))
        results = {"": Solved(weight, Layer(name="", error=0))}
    parts = [each[""].weight for each in _exchange(team, results) if each]
    return Weight.stack(parts) if splits else parts[0]


def _exchange(team: Team, results: Mapping[str, Solved]) -> list[dict[str, Solved]]:
    """Returns every process's results, with their weights on the CPU."""
    described = _DESCRIPTION.dump_json({n: (s.weight.format, s.layer) for n, s in results.items()})
    tensors = {
        f"{name}/{key}": tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, solved in results.items()
        for key, tensor in solved.weight.tensors.items()
    }
    everyone = zip(team.exchange(described), map(load, team.exchange(save(tensors))), strict=True)
    return [
        {
            name: Solved(Weight(f, {key: held[f"{name}/{key}"] for key in f.specs()}), layer)
            for name, (f, layer) in _DESCRIPTION.validate_json(description).items()
        }
        for description, held in everyone
    ]
