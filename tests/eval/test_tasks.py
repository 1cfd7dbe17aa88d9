import json
import random
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import torch
import yaml

import compress
from compress.eval.paired import Answers, paired
from compress.eval.records import TaskScore


def by_name(score):
    return {(task.task, task.metric): task for task in score.tasks}


@pytest.mark.exhaustive
def test_scores_are_those_of_lm_evals_own_command(evaluate, source, task_files, tmp_path):
    other = tiny.save(tmp_path / "other", tiny.model(dtype=torch.bfloat16, seed=1))
    command = [sys.executable, "-m", "lm_eval", "run", "--model", "hf", "--device", "cpu"]
    command += ["--model_args", f"pretrained={other}", "--output_path", tmp_path / "own"]
    command += ["--include_path", task_files["choose"].parent, "--tasks", ",".join(task_files)]
    subprocess.run(command, check=True, capture_output=True)
    own = json.loads(next(tmp_path.glob("own/**/results*.json")).read_text())["results"]

    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    report = evaluate(other, baseline=source, tasks=list(task_files.values()))
    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert states == after
    found = by_name(report.models[0])
    assert len(found) == 5
    for (task, metric), score in found.items():
        assert score.score == own[task][f"{metric},none"]
    choice = found["choose", "acc"]
    assert by_name(report.baseline)["choose", "acc"].score == 1
    assert choice.flipped == pytest.approx(-choice.difference) == pytest.approx(1 - choice.score)
    assert choice.confidence_interval[0] < choice.difference < choice.confidence_interval[1] < 0
    assert "worse" in str(report)
    assert "lm-eval" in report.versions


def test_a_gate_on_the_drop(cli, source, checkpoint, text, task_files, tmp_path):
    other = tiny.save(tmp_path, tiny.model(seed=1))
    flags = ("--text", text, "--seq-len", 64, "--tasks", task_files["choose"], "--limit", 10)
    status, printed, _ = cli("eval", checkpoint, other, *flags, "--max-drop", 0.4, "--json")
    report = json.loads(printed)
    assert status == 3
    assert {failure.split()[0] for failure in report["failed_gates"]} == {str(other)}
    assert report["models"][0]["tasks"][0]["within_noise"]
    assert report["models"][0]["tasks"][0]["questions"] == 10


def test_a_drop_in_points_is_refused(evaluate, checkpoint, task_files):
    with pytest.raises(compress.CompressError, match=r"for 2 points, give 0\.02"):
        evaluate(checkpoint, tasks=task_files["choose"], max_drop=2)


def test_the_originals_answers_are_cached(evaluate, source, task_files, monkeypatch):
    first = evaluate(source, tasks=task_files["choose"], limit=5)
    from lm_eval.models.huggingface import HFLM

    monkeypatch.setattr(HFLM, "loglikelihood", Mock(side_effect=AssertionError))
    assert evaluate(source, tasks=task_files["choose"], limit=5) == first
    assert "within noise" in str(first)


@pytest.fixture
def small_index(task_files, monkeypatch):
    """Our tasks stand for lm-eval's thousands, which are slow to index."""
    from lm_eval import tasks

    def manager(include_path, include_defaults, real=tasks.TaskManager):
        defaults = [task_files["choose"].parent] * include_defaults
        return real(include_path=defaults + include_path, include_defaults=False)

    monkeypatch.setattr(tasks, "TaskManager", manager)


def test_names_and_groups(evaluate, checkpoint, tmp_path, small_index):
    metrics = [{"metric": "acc", "weight_by_size": True}]
    group = {"group": "both", "task": ["choose", "predict"], "aggregate_metric_list": metrics}
    (path := tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    found = by_name(evaluate(checkpoint, tasks=f"{path}, wri*,", limit=4).models[0])
    assert {task for task, _ in found} == {"both", "choose", "predict", "write"}
    assert found["both", "acc"].questions == 8


@pytest.mark.parametrize(
    ("tasks", "content", "message"),
    [
        ("Chose", None, "did you mean choose"),
        (" , ", None, "is empty"),
        ("none.yaml", None, "cannot read"),
        ("t.yaml", "task: [", "not valid YAML"),
        ("t.yaml", "Task: x", "no `task` field"),
        ("t.yaml", "include: CHOOSE\ntask: t\ndoc_to_text: '{{typo}}'", "typo"),
        ("t.yaml", "include: CHOOSE\ntask: t\ndoc_to_choice:", "`doc_to_choice`"),
        ("t.yaml", "include: CHOOSE\ntask: t\nunsafe_code: true", "--trust-remote-code"),
    ],
)
def test_a_mistake_shows_before_any_scoring(
    tasks, content, message, evaluate, checkpoint, task_files, tmp_path, monkeypatch, small_index
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("compress.eval.evaluate.Original", Mock(side_effect=AssertionError))
    if content:
        (tmp_path / tasks).write_text(content.replace("CHOOSE", str(task_files["choose"])))
    with pytest.raises(compress.CompressError, match=message):
        evaluate(checkpoint, tasks=tasks)


def test_a_missing_extra(evaluate, checkpoint, monkeypatch):
    monkeypatch.setattr("compress.util.extras.find_spec", lambda name: None)
    with pytest.raises(compress.CompressError, match=r"compress-toolkit\[tasks\]"):
        evaluate(checkpoint, tasks="piqa")


def answers(values, aggregate=None):
    score = float((aggregate or np.mean)(values))
    return Answers(TaskScore(task="t", metric="m", score=score, questions=1), [*values], aggregate)


@pytest.mark.parametrize(
    ("lost", "gained", "noise"), [(0, 0, 1), (4, 0, 1), (9, 0, 0), (20, 15, 1)]
)
def test_few_flips_are_noise(lost, gained, noise):
    original = [1] * 50 + [0] * 50
    found = paired(
        answers([0] * lost + original[lost : 100 - gained] + [1] * gained), answers(original)
    )
    assert (found.within_noise, found.flipped) == (noise, (lost + gained) / 100)


@pytest.mark.parametrize("kind", ["right or wrong", "mean", "perplexity"])
def test_the_interval_covers_the_truth_95_times_in_100(kind):
    draw, covered = np.random.default_rng(0), 0
    aggregate = (lambda values: np.exp(np.mean(values))) if kind == "perplexity" else None
    truth = {"right or wrong": -0.05, "mean": 0.1, "perplexity": np.exp(0.1) - 1}[kind]
    for _ in range(2500):
        original = draw.normal(size=100)
        found = original + draw.normal(0.1, 0.5, 100)
        if kind == "right or wrong":
            original = (original > 0) * 1.0
            found = np.where(draw.random(100) < 0.1 + 0.1 * original, 1 - original, original)
        score = paired(answers(found, aggregate), answers(original, aggregate))
        covered += score.confidence_interval[0] < truth < score.confidence_interval[1]
    assert 0.93 < covered / 2500 < 0.97
