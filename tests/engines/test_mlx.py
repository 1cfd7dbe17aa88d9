import pytest
import tiny
import torch
from engines import families
from engines.families import CHAT, typical_gap
from engines.mlx_lm import run_in_mlx

import compress

CASES = {family: (family, {}) for family in families.SETTINGS}
CASES |= {
    scheme: ("qwen3_moe", {"scheme": scheme})
    for scheme in (*(f"W{bits}A16_ASYM" for bits in (2, 3, 5, 6, 8)), "W4A16", "MXFP4A16")
}
CASES |= {name: (name, {}) for name in ("gemma4 mixture", "granite 4 dense", "nemotron dense")}
CASES["target"] = "qwen3", {"target_bits": 3.7}
CASES["plain experts"] = "granitemoe", {"ignore": "experts"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("mlx"), families.tokenizer()
    for name, (family, options) in CASES.items():
        options = {"tokenizer": tokenizer, "effort": "fast", "export_to": "mlx"} | options
        family, changes = families.VARIANTS.get(family, (family, {}))
        if family == "gemma2":  # mlx-lm doesn't slide its window.
            changes = {"sliding_window": 512}
        if family == "granitemoehybrid":  # As in the released models. More are refused.
            changes = changes | {"mamba_n_groups": 1}
        compress.run(families.model(family, **changes), folder / name, **options)
        compress.export(folder / name, folder / f"{name}-mlx", format="mlx")
    found = run_in_mlx([folder / f"{name}-mlx" for name in CASES], tiny.ids(), CHAT)
    return folder, dict(zip(CASES, found, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_it_gives_our_logits_and_chat(name, results):
    folder, result = results[0] / name, results[1][name]
    assert result.get("error") is None
    expected = tiny.logits(compress.load(folder, dtype=torch.float32, expand=True))
    assert typical_gap(result["logits"], expected) < 0.01
    chat = families.tokenizer().apply_chat_template(CHAT, add_generation_prompt=True)
    assert result["chat"] == chat["input_ids"]
