"""A rough estimate of a run's time: its work is counted, and the device is timed for a moment."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch

from compress.kernels.precision import fast_matmuls
from compress.pipeline.allocate.sensitivity import TOKENS
from compress.pipeline.job import Job
from compress.pipeline.plan.assign import Assignment
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.treatment import Treatment
from compress.solve import Problem

MATMUL_SIDE = {"cpu": 768, "cuda": 4096}
PROBE_COLUMNS = 256
PROBE_ROWS = (64, 1024)  # Two heights tell the cost of a column from that of a weight.
# The cost of each phase for one token, in forward passes at the device's best speed.
CALIBRATION_PASSES = 6.0
WRITING_PASSES = {"cpu": 2.5, "cuda": 12.0}
ANALYSIS_PASSES = 8.0
TRAINING_PASSES = 5.0
MAX_KL_TRIES = 3
DISK_BYTES_PER_SECOND = 300e6


@dataclass(frozen=True)
class _SolverSpeed:
    """Seconds for each column of a matrix, and for each of its weights."""

    column: float
    weight: float


def estimate_seconds(job: Job, index: ModelIndex, assignment: Assignment) -> float:
    """Estimates the time of a run, without any download. It may be off by a factor of two."""
    recipe, device = job.recipe, job.device
    with torch.no_grad(), torch.random.fork_rng():
        flops = _flops_per_second(device)
        compressing = _solving_seconds(index, assignment, device, flops)
    seconds = index.source.nbytes() / DISK_BYTES_PER_SECOND
    if not recipe.needs_data:
        return seconds + compressing

    tokens = (recipe.calibration.samples or 0) * (recipe.calibration.seq_len or 0)
    per_token = 2 * _active_weights(index) / flops
    calibrating = CALIBRATION_PASSES * tokens * per_token
    compressing += calibrating
    if job.writes_text:
        head = max(map(index.size, index.ends), default=0)
        seconds += WRITING_PASSES[device.type] * tokens * (per_token + 2 * head / flops)
    if recipe.structured_pruning:
        seconds += calibrating
    if recipe.needs_sensitivity:
        seconds += ANALYSIS_PASSES * min(tokens, TOKENS[device.type]) * per_token
    if recovery := recipe.recovery:
        training = TRAINING_PASSES * (recovery.epochs + 1) * tokens * per_token
        compressing += min(60 * recovery.minutes, training)
    tries = MAX_KL_TRIES if recipe.target and recipe.target.max_kl else 1
    return seconds + tries * compressing


def _active_weights(index: ModelIndex) -> float:
    """The weights that one token is multiplied by in the blocks."""
    chosen = getattr(index.source.config.get_text_config(), "num_experts_per_tok", None) or 1
    total = 0.0
    for block, stages in index.stages.items():
        for stage in stages:
            weights = sum(index.size(f"{block}.{name}") for unit in stage.units for name in unit)
            total += weights * min(1, chosen / len(stage.units))
    return total


def _solving_seconds(
    index: ModelIndex, assignment: Assignment, device: torch.device, flops: float
) -> float:
    """Every matrix is taken to be solved as fast as those with the most common treatment."""
    solved = {name: treatment for name, treatment in assignment.items() if treatment.steps}
    if not solved:
        return 0.0
    common = Counter(treatment.key for treatment in solved.values()).most_common(1)[0][0]
    speed = _solver_speed(next(t for t in solved.values() if t.key == common), device)
    seconds = 0.0
    for name, treatment in solved.items():
        rows, columns = index.shape(name)
        seconds += speed.column * columns + speed.weight * rows * columns
        if treatment.needs_hessian:  # Factoring H, correcting the weight, and feeding errors back.
            seconds += (columns**3 + 5 * rows * columns**2) / flops
    return seconds


def _solver_speed(treatment: Treatment, device: torch.device) -> _SolverSpeed:
    treatment = replace(treatment, decomposition=None, factors=None)
    hessian = torch.eye(PROBE_COLUMNS, device=device) if treatment.needs_hessian else None

    def seconds(rows: int) -> float:
        problem = Problem(torch.randn(rows, PROBE_COLUMNS, device=device), hessian)
        return _seconds(lambda: treatment.solve_alone(problem), device)

    low, high = PROBE_ROWS
    short, tall = seconds(low), seconds(high)
    per_row = max(0.0, tall - short) / (high - low)
    return _SolverSpeed(max(0.0, short - low * per_row) / PROBE_COLUMNS, per_row / PROBE_COLUMNS)


@cache
def _flops_per_second(device: torch.device) -> float:
    side = MATMUL_SIDE[device.type]
    matrix = torch.randn(side, side, device=device)
    with fast_matmuls():
        return 2 * side**3 / _seconds(lambda: matrix @ matrix, device)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The time of a second call, since the first may compile or allocate."""
    for _ in range(2):
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.perf_counter() - started
