import json

import pytest
import tiny
import torch

import compress
from compress.runtime.hf import why_not_native


def saved(folder, family="llama"):
    return tiny.save(folder / "source", tiny.model(family, torch.bfloat16))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gemma2"])
def test_it_computes_as_fp32_does_in_the_memory_of_16_bits(family, tmp_path):
    model, wide = compress.load(saved(tmp_path, family), layercast=True), tiny.model(family)
    wide.load_state_dict(tiny.model(family, torch.bfloat16).state_dict())
    assert tiny.relative_error(tiny.logits(model), tiny.logits(wide)) < 1e-4
    assert sum(p.numel() for p in model.parameters()) < 0.4 * wide.num_parameters()
    assert family == "gpt2" or why_not_native(model) is None


def test_logits_follow_neither_the_batch_nor_padding_nor_threads(tmp_path):
    model, ids = compress.load(saved(tmp_path), layercast=True), tiny.ids(3, 40)
    mask = torch.ones_like(ids)
    mask[0, :15] = 0

    def logits(ids, mask, threads):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        options = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 9}
        found = model.generate(ids, attention_mask=mask, max_new_tokens=9, **options)
        torch.set_num_threads(before)
        assert found.past_key_values.layers[0].keys.dtype == torch.float32
        return torch.stack(found.logits)[:, 0]

    assert torch.equal(logits(ids, mask, 2), logits(ids[:1, 15:], mask[:1, 15:], 1))


def test_the_commands_take_it_and_saving_is_refused(cli, tmp_path):
    source, text = saved(tmp_path), tmp_path / "text.txt"
    text.write_text("".join(tiny.texts(seed=5)))
    flags = ["--baseline", source, "--text", text, "--windows", 2, "--seq-len", 64, "--json"]
    report = json.loads(cli("eval", source, "--layercast", *flags)[1])
    assert report["models"][0]["kl"] < 1e-3 * report["noise_floor"]["kl"]
    assert cli("generate", source, "Hello", "--layercast", "--max-new-tokens", 3)[0] == 0
    with pytest.raises(compress.CompressError, match="can't be saved"):
        compress.load(source, layercast=True).save_pretrained(tmp_path / "copy")
