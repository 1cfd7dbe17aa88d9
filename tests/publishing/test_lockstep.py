"""Checkpoints that are calibrated together, against those that `run` makes one by one."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import tiny
import torch

import compress
from compress.checkpoint.source import open_source
from compress.pipeline.data import read_samples
from compress.pipeline.layerwise.driver import Compressor
from compress.pipeline.layerwise.solve import Solver
from compress.pipeline.layerwise.statistics import BlockCalibration
from compress.publishing.checkpoints import first_plans, job_with_data, make_checkpoints
from compress.publishing.variants import Variant
from compress.recipe import RunOptions

FOLLOWER, LEADER, BORROWER = SCHEMES = "W3A16", "W4A16", "W6A16"
DATA = tiny.calibration()
pytestmark = pytest.mark.usefixtures("exact_matmuls")


def recipe(scheme):
    """Each folds other channel scales, so that a mistake in sharing across them shows."""
    scaling = {FOLLOWER: 0, LEADER: 0.5, BORROWER: 0.25}[scheme]
    return {"steps": [{"scheme": scheme, "channel_scaling": scaling}]}


@torch.no_grad()
def together(folder, out):
    source = open_source(folder)
    variants = [Variant(scheme, RunOptions(recipe=recipe(scheme), **DATA)) for scheme in SCHEMES]
    plans = first_plans(source, variants, torch.device("cpu"))
    samples = read_samples(DATA["calib"], None, source, job_with_data(plans).recipe)
    make_checkpoints(plans, DATA["calib"], samples, out)
    return out


@contextmanager
def noted_sums():
    """Yields the weight and the running sums of each solve of the first output projection."""
    solve_group, noted = Solver.solve_group, []

    def noting(self, matrices, assignment, layouts, processing, statistics):
        if (weight := matrices.get("model.layers.0.self_attn.o_proj")) is not None:
            noted.append([each.clone() for each in (weight, *statistics.sums())])
        return solve_group(self, matrices, assignment, layouts, processing, statistics)

    with patch.object(Solver, "solve_group", noting):
        yield noted


@pytest.fixture(scope="module")
def made(source, tmp_path_factory):
    with noted_sums() as noted:
        return together(source, tmp_path_factory.mktemp("together")), noted


def test_the_leader_comes_out_as_alone(source, made, out):
    compress.run(source, out, recipe=recipe(LEADER), **DATA)
    assert tiny.contents(made[0] / LEADER) == tiny.contents(out)


def test_a_follower_is_corrected_as_alone(source, made, out):
    with noted_sums() as alone:
        compress.run(source, out, recipe=recipe(FOLLOWER), **DATA)
    for found, expected in zip(made[1][1], alone[0], strict=True):
        assert tiny.relative_error(found, expected) < 0.05


def test_a_borrower_sees_the_leaders_inputs(made):
    def output_moments(weight, upper, *_):
        return weight @ (upper.triu() + upper.triu(1).T) @ weight.T

    leader, follower, borrower = (output_moments(*each) for each in made[1])
    assert tiny.relative_error(borrower, leader) < 1e-4 < tiny.relative_error(follower, leader)


def test_the_original_runs_once_and_an_interruption_changes_nothing(source, made, out, monkeypatch):
    compress_block, run_original = Compressor._compress_block, BlockCalibration.run_original
    started, originals = [], []

    def interrupted_once(self, index, part):
        started.append(index)
        if len(started) == 5:  # The leader has finished the second block.
            raise KeyboardInterrupt
        compress_block(self, index, part)

    def counted(self, *arguments):
        originals.append(started[-1])
        run_original(self, *arguments)

    monkeypatch.setattr(Compressor, "_compress_block", interrupted_once)
    monkeypatch.setattr(BlockCalibration, "run_original", counted)
    with pytest.raises(KeyboardInterrupt):
        together(source, out)
    together(source, out)
    assert (started, originals) == ([0, 0, 0, 1, 1, 1, 1, 1], [0, 1, 1])
    assert all(tiny.contents(out / scheme) == tiny.contents(made[0] / scheme) for scheme in SCHEMES)
