"""Every scheme and method through the whole path, and what each method is there for."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from weights import ALL_SCHEMES, random_matrix

import compress
from compress.checkpoint.manifest import read_manifest
from compress.formats import FORMATS
from compress.recipe import Quantize
from compress.recipe.schemes import SCHEMES
from compress.solve import METHODS, Problem

NAMED = "rtn gptq awq smoothquant arcquant flexq squeezellm dgq comet crossquant finequant".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    """A Llama with a few huge channels into its projections, as trained models have."""
    model = tiny.model(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    block, sizes = model.model.layers[0], torch.ones(128)
    sizes[5::24] = 12
    with torch.no_grad():
        block.input_layernorm.weight.mul_(sizes).div_(3)
        block.post_attention_layernorm.weight.mul_(sizes).div_(3)
    return model, tiny.save(tmp_path_factory.mktemp("spiky"), model)


@pytest.fixture
def error_of(spiky, out):
    model, source = spiky
    held_out = tiny.tokenizer()(tiny.texts(8, 64, seed=5), return_tensors="pt").input_ids

    def error(**step):
        recipe = {"steps": [step], "embedding_bits": 16}
        result = compress.run(source, out, recipe=recipe, overwrite=True, **tiny.calibration())
        assert result.plan.weight_bytes == sum(f.stat().st_size for f in out.glob("*.safetensors"))
        found = tiny.logits(compress.load(out), held_out)
        return tiny.relative_error(found, tiny.logits(model, held_out))

    return error


@pytest.mark.parametrize(
    "scheme", [name for name in ALL_SCHEMES if not re.match("W[357]|Q[235]_K|IQ4_XS", name)]
)
def test_the_default_beats_plain_rounding_in_every_scheme(error_of, scheme):
    assert error_of(scheme=scheme) < error_of(scheme=scheme, method="rtn")


PLAIN = {"channel_scaling": 0}
NEAREST = {"method": "rtn"}


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({"method": "awq", "error_correction": 0}, NEAREST),
        ({"method": "smoothquant"}, {"scheme": "W8A8", **PLAIN}),
        ({"method": "crossquant"}, {"scheme": "W8A8", **PLAIN}),
        ({"method": "arcquant"}, {"method": "arcquant", "options": {"share": 0}}),
        ({"method": "flexq"}, {"scheme": "W6A6", **NEAREST}),
        ({"method": "squeezellm"}, {"scheme": "CODEBOOK4"}),
        ({"method": "dgq"}, {"scheme": "W4A8", **NEAREST}),
        ({"method": "comet", "group_size": 32}, {"scheme": "W4A4", "group_size": 32}),
        ({"scheme": "W4A4", "rotate": True}, {"scheme": "W4A4"}),
        ({"scheme": "W4A4"}, {"scheme": "W4A4", **PLAIN}),
        ({"method": "trellis", "scheme": "W3A16"}, {"scheme": "W3A16", "rotate": True}),
        ({"low_rank": 16}, {}),
        ({"outliers": 0.05}, {}),
        ({"low_rank": 16, **NEAREST}, NEAREST),
    ],
    ids=str,
)
def test_each_idea_helps(error_of, better, worse):
    assert error_of(**better) < error_of(**worse)


@pytest.mark.parametrize("method", NAMED)
def test_every_method_composes_with_rotation_and_corrections(error_of, method):
    assert error_of(method=method, rotate=True, low_rank=16, outliers=0.02) < error_of(
        method=method
    )


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_scaling_and_rotation_work_in_every_family(family, tmp_path):
    original = tiny.model(family, num_hidden_layers=2)
    source = tiny.save(tmp_path / "source", original)
    for index, flags in enumerate([{"method": "smoothquant"}, {"scheme": "W8A8", "rotate": True}]):
        made = compress.run(source, tmp_path / str(index), **flags, **tiny.calibration())
        assert tiny.typical_error(compress.load(made.path), original) < 0.08


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_flexq_finds_the_down_projections_by_structure(family, tmp_path, out):
    source = tiny.save(tmp_path / "source", tiny.model(family))
    formats = compress.run(source, out, method="flexq", dry_run=True).plan.formats
    wide = {name for name, format in formats.items() if "int8 activations" in format.label}
    assert wide == {name for name in formats if re.search(r"down|mlp\.c_proj", name)} != set()


def test_finequant_pays_for_small_groups_only_where_there_are_outliers():
    step, smooth = Quantize(method="finequant"), random_matrix(64, 1024)
    spiked = smooth.clone()
    spiked[:, ::256] *= 30
    finest = step.layout(64, 1024).leaf
    sizes = [
        step.solver.solve(Problem(matrix), finest, step.method_options()).format.group_size
        for matrix in (smooth, spiked, spiked * (1 + 9 * (torch.arange(1024) < 512)))
    ]
    assert sizes[0] == 1024
    assert sizes[1] <= 128
    assert sizes[2] <= 512


def test_a_plan_that_is_a_bound_says_so_and_holds(source, out):
    plan = compress.run(source, out, method="finequant", dry_run=True).plan
    assert "at most" in str(plan)
    assert compress.run(source, out, method="finequant").plan.weight_bytes <= plan.weight_bytes


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("bits", [4, 6, 8])
def test_the_head_is_calibrated_at_every_width(tmp_path, tied, bits):
    original = tiny.model(tie_word_embeddings=tied)
    source, errors = tiny.save(tmp_path / "source", original), []
    held_out = tiny.tokenizer()(tiny.texts(8, 64, seed=5), return_tensors="pt").input_ids
    with torch.no_grad():
        hidden = original.model(held_out).last_hidden_state
        for method in ("gptq", "rtn"):
            flags = {"scheme": "W8A16", "method": method, "embedding_bits": bits}
            path = compress.run(source, tmp_path / method, **flags, **tiny.calibration()).path
            head = compress.load(path).lm_head
            assert head.format.bits == bits
            errors.append(tiny.relative_error(head(hidden), original.lm_head(hidden)))
    assert errors[0] < errors[1]


def test_a_mix_of_all_formats_gives_the_same_logits_in_a_fresh_process(tmp_path, out):
    steps = [{"scheme": name} for name in ALL_SCHEMES] + [{"method": name} for name in NAMED]
    steps += [{"rotate": True, "low_rank": rank} for rank in (2, 5)]
    parts = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj".split()  # noqa: SIM905
    for index, step in enumerate(steps):
        step["targets"] = f"layers.{index // 7}.*.{parts[index % 7]}"
    source = tiny.save(tmp_path / "source", tiny.model(num_hidden_layers=-(-len(steps) // 7)))
    compress.run(source, out, recipe={"steps": steps}, **tiny.calibration())
    script = (
        "import compress, json, sys, torch;"
        "print(compress.load(sys.argv[1])(torch.tensor(json.loads(sys.argv[2]))).logits.tolist())"
    )
    command = [sys.executable, "-c", script, out, str(tiny.ids().tolist())]
    fresh = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    model = compress.load(out)
    assert torch.equal(torch.tensor(fresh), model(tiny.ids()).logits)
    assert len(read_manifest(out).weights) > len(ALL_SCHEMES)
    assert len(model.generate(tiny.ids(1), max_new_tokens=2, min_new_tokens=2)[0]) == 26


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scheme", "W4A16", "--method", "arcquant"], "use awq, .*gptq.*one of .*NVFP4"),
        (["--scheme", "NF4", "--method", "squeezellm"], "CODEBOOK2, CODEBOOK3, CODEBOOK4"),
        (["--scheme", "NVFP4", "--group-size", "64"], "NVFP4 has groups of 16"),
        (["--scheme", "FP8_DYNAMIC", "--group-size", "64"], "no groups"),
        (["--method", "finequant", "--group-size", "64"], "chooses its own groups"),
        (["--scheme", "NVFP4", "--effort", "fast"], "NVFP4A16"),
        (["--method", "awq", "--effort", "fast"], "awq needs data"),
    ],
)
def test_what_does_not_go_together_is_refused_with_the_choices(cli, source, out, flags, message):
    status, printed, error = cli("run", source, "-o", out, *flags)
    assert (status, printed, error.count("\n")) == (2, "", 1)
    assert re.search(message, error)
    assert not out.exists()


def test_the_list_has_every_scheme_and_method(cli):
    listed = json.loads(cli("list", "--json")[1])
    schemes, methods = ({e["name"]: e for e in listed[key]} for key in ("schemes", "methods"))
    assert (sorted(schemes), sorted(methods)) == (
        sorted(SCHEMES),
        sorted([*NAMED, "bitstack", "ecq", "ecq-rtn", "trellis"]),
    )
    assert schemes["NVFP4"]["bits_per_weight"] == 4.5
    assert [name for name, entry in schemes.items() if entry["needs_data"]] == ["FP8", "NVFP4"]
    assert all(entry["default_scheme"] in entry["schemes"] for entry in methods.values())
    assert "reference" not in {entry[on] for entry in schemes.values() for on in ("cpu", "gpu")}
    others, _, recommended = cli("list")[1].partition("Recommended")
    assert re.search(r"flexq +no +W6A6", others)
    assert {"gptq", "admm", "int4", "W4A16"} <= set(recommended.split())
    assert not {"flexq", "structprune", "zipvl", "RF8"} & set(recommended.split())


def test_the_quantizer_in_the_docs_runs(source, out, monkeypatch, error_of):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    code = re.search("```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(code.splitlines()) < 40
    for registry in (FORMATS, METHODS):
        monkeypatch.setattr(registry, "_items", dict(registry._items))
    exec(code, {"__name__": "notebook"})
    nearest = error_of(scheme="log4", method="rtn")
    assert error_of(scheme="log4") < nearest < error_of(scheme="log4", method="dither") < 1
