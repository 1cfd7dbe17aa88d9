import pytest
import tiny
import torch
from generating import assert_same, both

import compress
from compress.recover.regimes.sampled_widths import SampledWidths
from compress.runtime.hf import why_not_native

NESTED = {"prune": "width:0.4", "method": "nested"}


def run(model, out, *steps):
    recipe = {"steps": [NESTED, *steps], "embedding_bits": 16}
    return compress.run(model, out, recipe=recipe, tokenizer=tiny.tokenizer(), **tiny.calibration())


def stored_bytes(model):
    return sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3"])
def test_sorting_leaves_the_logits_alone_and_the_error_falls_with_the_size(family, out):
    original = tiny.model(family)
    whole = run(original, out).report.weight_bytes
    assert tiny.relative_error(tiny.logits(compress.load(out)), tiny.logits(original)) < 1e-5
    sizes = [int(fraction * whole) for fraction in (0.78, 0.86, 0.94)]
    models = [compress.load(out, max_size=size) for size in sizes]
    errors = [tiny.typical_error(model, original) for model in models]
    assert errors == sorted(set(errors), reverse=True)
    for model, size in zip(models, sizes, strict=True):
        assert 0.95 * size < stored_bytes(model) <= size
    with pytest.raises(compress.CompressError, match="narrowest model takes"):
        compress.load(out, max_size=whole // 3)


def test_a_size_gives_the_same_widths_in_any_dtype(out):
    size = int(0.86 * run(tiny.model().bfloat16(), out).report.weight_bytes)
    stored, widened = (compress.load(out, max_size=size, dtype=each) for each in (None, "float32"))
    assert widened.num_parameters() == stored.num_parameters()


@pytest.mark.parametrize(("family", "scheme"), [("llama", "W3A16_ASYM"), ("gpt2", "W4A16")])
def test_packed_weights_are_cut_without_rounding_again(family, scheme, out, tmp_path):
    size = run(tiny.model(family), out, {"scheme": scheme, "group_size": 32}).report.weight_bytes
    whole, cut = compress.load(out), compress.load(out, max_size=int(0.92 * size))
    for mlp in whole.config.nested_widths["mlps"]:
        for name in (*mlp["producers"], mlp["consumer"]):
            part, full = (model.get_submodule(name).dequantize() for model in (cut, whole))
            assert part.equal(full[: len(part), : part.shape[1]])
    assert cut.num_parameters() < whole.num_parameters()
    cut.save_pretrained(tmp_path / "cut")
    assert torch.equal(tiny.logits(compress.load(tmp_path / "cut")), tiny.logits(cut))
    if family == "llama":
        assert why_not_native(cut) is None
        assert_same(*both(cut, tiny.ids()), tolerance=0.02)


def test_recovery_trains_the_small_sizes(tmp_path, monkeypatch):
    step = {"kind": "recover", "epochs": 16, "learning_rate": 0.02}
    size = run(tiny.model(), tmp_path / "best", step).report.weight_bytes
    monkeypatch.setattr(SampledWidths, "before_step", lambda *_: None)
    run(tiny.model(), tmp_path / "plain", step)
    best, plain = (
        tiny.typical_error(compress.load(tmp_path / name, max_size=int(0.78 * size)), tiny.model())
        for name in ("best", "plain")
    )
    assert best < 0.995 * plain


def test_formats_that_cannot_be_cut_are_refused_before_any_work(out):
    with pytest.raises(compress.CompressError, match="plain integers"):
        run(tiny.model(), out, {"scheme": "W4A16", "rotate": True})
