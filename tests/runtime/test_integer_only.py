import pytest
import tiny
import torch
import transformers as hf
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import compress
from compress.runtime import integer_only
from compress.runtime.integer_only import ONE, to_fixed

SIZES = {"hidden_size": 64, "intermediate_size": 96, "hidden_dim": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.1, "num_labels": 8}
SIZES |= {"vocab_size": tiny.VOCABULARY, "image_size": 16, "patch_size": 4}


def classifier(family, folder, **options):
    torch.manual_seed(0)
    kind = (
        hf.AutoModelForImageClassification
        if family == "vit"
        else hf.AutoModelForSequenceClassification
    )
    model = kind.from_config(hf.AutoConfig.for_model(family, **SIZES))
    return compress.run(tiny.save(folder / "source", model), folder / "out", **options).path


class FloatWatch(TorchDispatchMode):
    """Notes whether each operation has a float result."""

    def __init__(self):
        super().__init__()
        self.floats = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.floats.append(torch.is_tensor(result) and result.is_floating_point())
        return result


@pytest.mark.parametrize("family", ["bert", "distilbert", "vit"])
@torch.no_grad()
def test_a_classifier_agrees_without_floats_and_in_any_batch(family, tmp_path, monkeypatch):
    data = {} if family == "vit" else tiny.calibration()
    path = classifier(family, tmp_path, scheme="W8A8", **data)
    mask = torch.arange(24) < torch.tensor([[24], [7]])
    batch, alone = {"input_ids": tiny.ids(), "attention_mask": mask}, tiny.ids()[1:, :7]
    if family == "vit":
        batch = {"pixel_values": torch.randn(2, 3, 16, 16)}
        alone = batch["pixel_values"][1:]
    model = compress.load(path, integer_only=True)
    with FloatWatch() as watch:
        found = model(**batch).logits
    last = len(watch.floats) - 2  # The logits' conversion.
    assert not any(watch.floats[50:last])
    assert last > 500
    assert 0 < tiny.relative_error(found, compress.load(path)(**batch).logits) < 0.1
    assert model(alone).logits.equal(found[1:])
    monkeypatch.setattr(integer_only, "native", None)
    assert model(**batch).logits.equal(found)


@pytest.mark.parametrize(
    ("ours", "exact", "limit"),
    [
        (integer_only.shift_gelu, functional.gelu, 0.04),
        (integer_only.shift_tanh, torch.tanh, 0.04),
        (lambda x: integer_only.shift_exp(-x.abs()), lambda x: (-x.abs()).exp(), 0.05),
    ],
)
def test_each_function_is_near_the_true_one(ours, exact, limit):
    x = torch.linspace(-60, 60, 10_001)
    assert (ours(to_fixed(x)) / ONE - exact(x)).abs().max() < limit


def test_it_is_scored_and_other_formats_are_refused(tmp_path, cli):
    path = classifier("bert", tmp_path, scheme="W4A16", group_size=32)
    with pytest.raises(compress.CompressError, match="--scheme W8A8"):
        compress.load(path, integer_only=True)
    compress.run(tmp_path / "source", path, scheme="W8A8", overwrite=True)
    options = {"text": tiny.texts(4, 30)}
    kls = [compress.evaluate(path, integer_only=on, **options).models[0].kl for on in (False, True)]
    assert kls[0] < kls[1] < 0.01
