"""The original's cache, and running it a block at a time."""

import os
from unittest.mock import Mock, patch

import pytest
import tiny
import torch
from torch.nn.functional import kl_div

from compress.eval import dense
from compress.eval.subjects import open_subject
from compress.util import store as cache

CAPPED = {"gemma2": {"head_dim": 16, "final_logit_softcapping": 1.0}}
SCALED = {"granite": {"logits_scaling": 4.0}, "cohere": {"logit_scale": 0.5}}
OTHERS = {"gpt2": {}, "mixtral": {}, "gemma3_text": {}, "opt": {"ffn_dim": 32}}


@pytest.fixture
def no_memory(monkeypatch):
    monkeypatch.setattr(dense, "free_memory", lambda device: 0)


@pytest.mark.parametrize(("family", "changes"), (CAPPED | SCALED | OTHERS).items())
def test_block_by_block_gives_the_whole_models_figures(
    family, changes, evaluate, text, tmp_path, no_memory
):
    models = [tiny.model(family, seed=seed, **changes) for seed in (0, 1)]
    original, other = (tiny.save(tmp_path / str(i), model) for i, model in enumerate(models))
    ids = torch.tensor(tiny.tokenizer()(text.read_text()).input_ids[:256]).view(4, 64)
    p, q = (tiny.logits(model, ids)[:, :-1].flatten(0, 1).log_softmax(1) for model in models)

    report = evaluate(other, baseline=original)
    kl = kl_div(q, p, log_target=True, reduction="batchmean")
    assert report.models[0].kl == pytest.approx(kl.item(), rel=1e-3)
    assert 0 < report.noise_floor.kl < kl / 10


def test_only_one_block_is_in_memory(source, no_memory):
    model = dense.load_to_fit(open_subject(source, False), torch.float32, torch.device("cpu"))
    blocks, seen = model.model.layers, []

    def note(*_):
        seen.append([not block.mlp.up_proj.weight.is_meta for block in blocks])

    for module in (blocks[0].mlp, blocks[1].mlp, model.lm_head):
        module.register_forward_hook(note)
    assert tiny.logits(model).equal(tiny.logits(tiny.model()))
    assert seen == [[True, False], [False, True], [False, False]]


def test_a_containers_limit_counts(source, tmp_path, monkeypatch):
    for name, content in {"max": "1000000", "current": "900000", "stat": "anon 1"}.items():
        (tmp_path / f"memory.{name}").write_text(content)
    subject, cpu = open_subject(source, False), torch.device("cpu")
    assert not dense.is_streamed(dense.load_to_fit(subject, None, cpu))
    monkeypatch.setattr("compress.util.memory.CGROUP", tmp_path)
    assert dense.is_streamed(dense.load_to_fit(subject, None, cpu))


def test_a_second_evaluation_skips_the_original(evaluate, report, checkpoint, monkeypatch):
    monkeypatch.setattr("compress.eval.original.load_to_fit", Mock(side_effect=AssertionError))
    loads = Mock(wraps=dense.load_to_fit)
    monkeypatch.setattr("compress.eval.scorer.load_to_fit", loads)
    assert evaluate(checkpoint) == report
    assert [call.args[0].path for call in loads.call_args_list] == [checkpoint]


def test_the_cache_holds_states_and_survives_damage(evaluate, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_root", lambda: tmp_path)
    (stale := tmp_path / "baselines" / "stale").mkdir(parents=True)
    os.utime(stale, (0, 0))
    first = evaluate(checkpoint)
    assert not stale.exists()
    files = list(tmp_path.glob("baselines/*/*"))
    assert sum(file.stat().st_size for file in files) < 1.1 * 256 * 64 * 4
    for file in files:
        file.write_bytes(file.read_bytes()[:-9])
    assert evaluate(checkpoint) == first


def test_a_cache_that_cannot_be_written(evaluate, report, checkpoint, text, monkeypatch):
    monkeypatch.setattr(cache, "cache_root", lambda: text)
    assert evaluate(checkpoint) == report


def test_a_changed_original_is_run_again(evaluate, source, tmp_path):
    assert evaluate(source, baseline=tiny.save(tmp_path)).models[0].kl < 1e-6
    assert evaluate(source, baseline=tiny.save(tmp_path, tiny.model(seed=1))).models[0].kl > 0.1


def test_experts_in_bf16_on_a_cpu_without_its_instructions(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    model = tiny.model("mixtral", torch.bfloat16)
    model.set_experts_implementation("grouped_mm")
    with patch.object(dense, "_matmul_by_expert", wraps=dense._matmul_by_expert) as by_expert:
        with dense.FastMatmuls():
            found = tiny.logits(model)
        assert by_expert.called
    assert tiny.relative_error(found, tiny.logits(model)) < 0.02


def test_bf16_on_a_cpu_without_its_instructions(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    model = tiny.model("gpt2", torch.bfloat16)
    with dense.FastMatmuls():
        found = tiny.logits(model)
    assert tiny.relative_error(found, tiny.logits(model)) < 0.02
