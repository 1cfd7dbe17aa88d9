"""Decomposition, entropy coding and targets, from the flags to a reloaded model."""

import pytest
import tiny
import torch
from generating import assert_same, both
from safetensors.torch import load_file

import compress
from compress.pipeline.allocate import sensitivity
from compress.recipe.target import read_size


def error_of(model, original=None):
    return tiny.relative_error(tiny.logits(model), tiny.logits(original or tiny.model()))


@pytest.mark.parametrize("spec", ["svd:0.2", "auto:0.2", "tucker:0.2", "tt:0.2", "ring:0.2"])
def test_a_decomposition_removes_its_share_and_runs_natively(source, out, spec):
    result = compress.run(source, out, decompose=spec, **tiny.calibration())
    assert 0.77 * 32 < result.report.bits_per_weight <= 0.8 * 32
    model = compress.load(out)
    assert error_of(model) < 0.7
    assert error_of(model, compress.load(out, expand=True)) < 1e-4
    assert_same(*both(model, tiny.ids()))


def test_a_rank_leaves_dense_what_would_not_shrink_and_takes_the_embedding(source, out):
    steps = [{"decompose": "svd", "rank": 40, "embedding": True}, {"scheme": "W8A16"}]
    formats = compress.run(source, out, recipe={"steps": steps}, **tiny.calibration()).plan.formats
    assert formats["model.layers.0.self_attn.k_proj"].kind == "integer"
    assert formats["model.embed_tokens"].label.startswith("rank 40, int8")
    assert error_of(compress.load(out), compress.load(out, expand=True)) < 0.02


def test_bitstack_loads_at_any_size(source, out):
    whole = compress.run(source, out, method="bitstack", **tiny.calibration()).report.resident_bytes
    models = [compress.load(out, max_size=int(share * whole)) for share in (0.3, 0.45, 0.6, 1)]
    errors = [error_of(model) for model in models]
    assert errors == sorted(set(errors), reverse=True)
    assert models[0].get_memory_footprint() <= 0.33 * whole
    with pytest.raises(compress.CompressError, match=r"smallest stack takes \d"):
        compress.load(out, max_size="1kB")


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", torch.bfloat16),
        ("gpt2", torch.bfloat16),
        ("mixtral", torch.bfloat16),
        ("llama", torch.float16),
    ],
)
def test_entropy_alone_keeps_every_bit(family, dtype, out, tmp_path):
    original = tiny.model(family, dtype, hidden_size=128)
    report = compress.run(tiny.save(tmp_path / "source", original), out, entropy=True).report
    assert report.weight_bytes < (0.72 if dtype == torch.bfloat16 else 0.9) * report.original_bytes
    exported = {}
    for path in compress.export(out, tmp_path / "dense", format="dense").glob("*.safetensors"):
        exported |= load_file(path)
    state = load_file(tmp_path / "source" / "model.safetensors")
    assert all(
        tensor.view(torch.int16).equal(state[name].view(torch.int16))
        for name, tensor in exported.items()
    )
    assert torch.equal(tiny.logits(compress.load(out, expand=True)), tiny.logits(original))
    assert error_of(compress.load(out, dtype=torch.float32), original.float()) < 1e-5
    if dtype == torch.bfloat16:
        assert report.resident_bytes < 0.8 * report.original_bytes


def test_coding_a_scheme_changes_no_logit_and_damage_names_the_tensor(source, checkpoint, out):
    compress.run(source, out, scheme="W4A16", entropy=True, **tiny.calibration())
    assert torch.equal(*(tiny.logits(compress.load(path)) for path in (out, checkpoint)))
    shard = out / "model-00002-of-00003.safetensors"
    content = bytearray(shard.read_bytes())
    content[content.rindex(b"rANS") + 200] ^= 4
    shard.write_bytes(content)
    with pytest.raises(compress.CompressError, match=r"layers\.0\.\S+ is damaged"):
        compress.load(out)


def test_coded_grids_beat_fixed_ones_at_the_same_bits(tmp_path):
    model, errors = tiny.model(hidden_size=128), []
    for coded in (True, False):
        recipe = {"target": {"bits": 4.3, "trellis": False}, "entropy": coded}
        options = {"recipe": recipe, "tokenizer": tiny.tokenizer()}
        result = compress.run(model, tmp_path / str(coded), **options, **tiny.calibration())
        assert 4.25 < result.report.bits_per_weight <= 4.3
        errors.append(error_of(compress.load(result.path), model))
    assert errors[0] < errors[1]


def test_a_size_is_met_closely_and_its_recipe_runs_again(source, tmp_path, monkeypatch):
    options = tiny.calibration()
    plan = compress.run(source, tmp_path / "a", target_size="70 kb", dry_run=True, **options).plan
    assert [kl for _, kl in plan.curve] == sorted((kl for _, kl in plan.curve), reverse=True)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(sensitivity, "_Analysis", None)  # It is in the cache.
    result = compress.run(source, tmp_path / "a", target_size="0.07MB", **options)
    assert 69_300 <= result.report.weight_bytes == plan.weight_bytes <= 70_000
    compress.run(source, tmp_path / "b", recipe=tmp_path / "a" / "recipe.yaml", calib=tiny.texts())
    assert error_of(*(compress.load(tmp_path / name) for name in "ab")) < 0.1


def test_a_target_takes_sparsity_and_low_rank_where_a_matrix_has_them(out):
    model = tiny.model(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight.data *= (torch.arange(256) + torch.arange(256)[:, None]) % 4 < 2
    mlp.down_proj.weight.data = mlp.down_proj.weight[:, :16] @ mlp.down_proj.weight[:16]
    result = compress.run(
        model, out, target_bits=4, tokenizer=tiny.tokenizer(), **tiny.calibration()
    )
    labels = {name.split(".")[-1]: format.label for name, format in result.plan.formats.items()}
    assert "2:4" in labels["up_proj"]
    assert labels["down_proj"].startswith("rank")
    assert "trellis" in labels["gate_proj"]
    assert error_of(compress.load(out), model) < 0.3


def test_a_loss_is_verified_on_held_out_text(source, out):
    report = compress.run(source, out, max_kl=0.002, **tiny.calibration()).report
    assert 0.001 < report.held_out_kl <= 0.002
    assert report.bits_per_weight < 7


def test_a_memory_target_counts_the_cache_and_may_narrow_it(out):
    model = tiny.model(max_position_embeddings=1 << 16, num_key_value_heads=4)
    options = {"tokenizer": tiny.tokenizer(), "effort": "fast", "dry_run": True, "context": 1 << 16}
    caches = [
        compress.run(model, out, target_memory=size, **options).plan.recipe.kv
        for size in ("40MB", "25MB", "12MB")
    ]
    assert caches == [None, "int8", "int4"]
    with pytest.raises(compress.CompressError, match="the smallest that can is 11"):
        compress.run(model, out, target_memory="9MB", **options)


def test_a_budget_above_the_source_is_lossless(source, out):
    result = compress.run(source, out, target_size="1GB", **tiny.calibration())
    assert "no weight is rounded" in str(result)
    assert error_of(compress.load(out)) == 0


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--target-size", "10kB"], "the smallest that can is 0.0"),
        (["--target-size", "4"], "no unit"),
        (["--target-size", "1GB", "--max-kl", "0.1"], "one target, not --target-size and --max-kl"),
        (["--target-size", "1GB", "--scheme", "W4A16"], "give no scheme"),
        (["--context", "100"], "goes with --target-memory"),
        (["--target-bits", "9", "--entropy"], "from 2 to 8"),
        (["--decompose", "svd:0.99"], "up to 0."),
        (["--decompose", "cp:0.2"], "unknown decomposition"),
        (["--entropy", "--effort", "best"], "nothing to recover"),
        (["--method", "ecq"], "add --entropy"),
    ],
)
def test_bad_targets_and_shares_are_refused_before_any_work(cli, source, out, flags, reason):
    status, _, problem = cli("run", source, "-o", out, *flags)
    assert (status, reason in problem, problem.count("\n")) == (2, True, 1), problem


def test_sizes_are_read_as_people_type_them():
    sizes = [read_size(text) for text in ("4GB", "4 gb", "3.5GiB", "800M", " .5 g ")]
    assert sizes == [4 * 10**9, 4 * 10**9, 7 << 29, 8 * 10**8, 5 * 10**8]
