import peft
import pytest
import tiny
import torch

import compress
from compress.recover import distil, training
from compress.recover.memory import TrainingMemory

TEXT = {"calib": tiny.texts(64), "samples": 64, "seq_len": 128}


def recovered(source, out, steps, **settings):
    recipe = {"steps": [*steps, {"kind": "recover", "epochs": 2, **settings}]}
    return compress.run(source, out, recipe=recipe, **TEXT).report


@pytest.mark.parametrize(
    ("steps", "settings"),
    [
        ([{"prune": "2:4", "method": "magnitude"}], {"learning_rate": 0.01}),
        ([{"prune": "depth:0.5", "method": "late"}], {"learning_rate": 0.01}),
        ([{"scheme": "W2A16", "method": "rtn", "low_rank": 2}], {"qat": True}),
        ([{"decompose": "svd:0.5", "calibrated": False}], {"learning_rate": 0.01}),
    ],
)
def test_training_lowers_the_loss_of_the_reloaded_model(source, tmp_path, steps, settings):
    report = recovered(source, tmp_path / "best", steps, **settings)
    untrained = compress.run(source, tmp_path / "plain", recipe={"steps": steps}).report
    assert report.recovery.kl < 0.9 * report.recovery.kl_before
    assert report.weight_bytes == untrained.weight_bytes
    best, plain = (
        tiny.typical_error(compress.load(tmp_path / n), tiny.model()) for n in ("best", "plain")
    )
    assert best < plain


@pytest.mark.parametrize("scheme", ["Q2_K", "Q3_K", "IQ3_S"])
def test_a_k_types_units_are_trained_and_its_integers_are_not(scheme, tmp_path):
    source = tiny.save(tmp_path / "wide", tiny.model(intermediate_size=256))
    steps = [{"scheme": scheme, "method": "rtn", "targets": "down_proj"}]
    recipe = {"steps": [*steps, {"kind": "recover", "epochs": 2}]}
    compress.run(source, tmp_path / "best", recipe=recipe, **TEXT)
    compress.run(source, tmp_path / "plain", recipe={"steps": steps})
    best, plain = (
        compress.load(tmp_path / name).model.layers[0].mlp.down_proj.stored()
        for name in ("best", "plain")
    )
    assert best.format.fields(best.tensors).equal(plain.format.fields(plain.tensors))
    factors = best.format.units(best.tensors).float() / plain.format.units(plain.tensors)
    assert 1e-3 < (factors - 1).abs().max() < 0.1


@pytest.mark.parametrize("in_bf16", [False, True])
def test_it_trains_with_and_without_bf16(source, out, monkeypatch, in_bf16):
    monkeypatch.setattr(distil.Distillation, "_in_bf16", in_bf16)
    recovery = recovered(source, out, [{"scheme": "W2A16", "method": "rtn"}]).recovery
    assert recovery.kl < 0.95 * recovery.kl_before


@pytest.mark.parametrize("rate", [50, 1e30])
def test_training_that_fails_keeps_the_untrained_model(source, tmp_path, rate):
    steps = [{"scheme": "W4A16", "method": "rtn"}]
    report = recovered(source, tmp_path / "best", steps, learning_rate=rate)
    compress.run(source, tmp_path / "plain", recipe={"steps": steps})
    assert "did not help" in report.recovery.notes[-1]
    assert torch.equal(*(tiny.logits(compress.load(tmp_path / n)) for n in ("best", "plain")))


def test_it_resumes(source, out, monkeypatch, caplog):
    save, steps = distil.Distillation._save, [{"scheme": "W3A16", "method": "rtn"}]

    def interrupt(self):
        save(self)
        if self._state.steps >= 6:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(distil.Distillation, "_save", interrupt)
        with pytest.raises(KeyboardInterrupt):
            recovered(source, out, steps)
    with caplog.at_level("INFO"):
        assert recovered(source, out, steps).recovery.steps == 16
    assert "Resuming the distillation after 6 steps" in caplog.text


def test_training_takes_new_text_while_there_is_some(source, out, monkeypatch):
    kl_from, seen = distil.kl_from, {True: [], False: []}

    def watched(original, model, ids):
        seen[torch.is_grad_enabled()] += map(tuple, ids.tolist())
        return kl_from(original, model, ids)

    monkeypatch.setattr(distil, "kl_from", watched)
    recipe = {"steps": [{"method": "rtn"}, {"kind": "recover", "epochs": 3, "blocks": False}]}
    compress.run(source, out, recipe=recipe, **TEXT | {"samples": 8})
    trained, held_out = seen[True], seen[False]
    assert len(set(trained)) == len(trained) == 24
    assert held_out
    assert not set(trained) & set(held_out)


@pytest.mark.parametrize(("free", "tuned"), [(0, 2), (1 << 40, 1)])
def test_blocks_outrun_their_time_only_if_the_whole_does_not_fit(
    source, out, monkeypatch, free, tuned
):
    seen = []
    monkeypatch.setattr(distil, "BLOCKS_FRACTION", 0)
    for module in (distil, training):
        monkeypatch.setattr(module, "free_memory", lambda device: free)
    monkeypatch.setattr(distil.Distillation, "_tune_block", lambda *given: seen.append(1) or {})
    recovery = recovered(source, out, [{"method": "rtn"}], epochs=1).recovery
    assert len(seen) == tuned
    assert bool(recovery.steps) == bool(free)


def test_the_time_budget_ends_it(source, out):
    assert recovered(source, out, [{"method": "rtn"}], minutes=1e-6).recovery.steps == 0


def test_lora_trains_on_pruned_and_factored_layers_and_reloads(source, out, tmp_path):
    steps = [{"prune": "2:4", "method": "magnitude", "targets": "mlp"}]
    steps += [{"decompose": "svd:0.3", "calibrated": False, "targets": "self_attn"}]
    compress.run(source, out, recipe={"steps": steps})
    model = peft.get_peft_model(
        compress.load(out), peft.LoraConfig(target_modules=["q_proj", "up_proj"])
    )
    optimizer, losses = (
        torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01),
        [],
    )
    for _ in range(5):
        losses.append(model(tiny.ids(), labels=tiny.ids()).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.1
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(compress.load(out), tmp_path / "adapter")
    assert torch.equal(tiny.logits(again), tiny.logits(model))


@pytest.mark.parametrize("step", [{"method": "rtn"}, {"prune": "2:4", "method": "magnitude"}])
def test_with_little_memory_it_recomputes_blocks_and_learns_the_same(
    source, tmp_path, monkeypatch, step
):
    def run(name, plain_bytes):
        memory = TrainingMemory(plain=plain_bytes, checkpointed=0)
        monkeypatch.setattr(distil, "training_memory", lambda *args, **kwargs: memory)
        saved = []

        def keep(tensor):
            saved.append(tensor.nbytes)
            return tensor

        recipe = {"steps": [step, {"kind": "recover", "epochs": 3, "blocks": False}]}
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            result = compress.run(source, tmp_path / name, recipe=recipe, **TEXT | {"samples": 8})
        assert result.report.recovery.kl < result.report.recovery.kl_before
        return sum(saved), tiny.logits(compress.load(result.path))

    monkeypatch.setattr(distil.Distillation, "_in_bf16", False)
    (plain_saved, expected), (saved, found) = run("plain", 0), run("checkpointed", 1 << 60)
    assert saved < plain_saved / 4
    assert torch.equal(found, expected)
