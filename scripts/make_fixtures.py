"""Adds the tiny checkpoints that later releases must open. It never replaces one."""

import sys
from pathlib import Path

from safetensors.torch import save_file

import compress

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS / "support"))
import tiny  # noqa: E402

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def one_each(*steps: dict[str, object]) -> dict[str, object]:
    return {"steps": [s | {"targets": [n]} for s, n in zip(steps, PROJECTIONS, strict=False)]}


def schemes(*names: str) -> dict[str, object]:
    return one_each(*({"scheme": name} for name in names))


LEAVES = "W3A16_ASYM", "FP8", "NVFP4", "MXFP4A16", "NF4", "TERNARY", "Q4_K"
NODES = one_each(
    {"scheme": "CODEBOOK3", "outliers": 0.05},
    {"scheme": "W4A4", "rotate": True, "low_rank": 2},
    {"method": "dgq"},
    {"prune": "2:4"},
    {"decompose": "svd:0.3", "uniform": True},
    {"decompose": "tt:0.3", "uniform": True},
    {"method": "bitstack", "scheme": "W2A16"},
)
CODED = one_each({"method": "ecq"}, *[{"scheme": "IQ4_NL"}] * 2)
CODED["steps"].append({"scheme": "Q6_K", "targets": ["down_proj"]})
PATHS = [{"method": "trellis", "scheme": f"W{bits}A16"} for bits in (2, 3, 4, 5, 4, 3, 5)]
TRELLIS = one_each(*PATHS) | {"embedding": PATHS[-1]}
K_QUANTS = schemes("Q2_K", "Q3_K", "Q5_K", "Q4_0", "IQ4_XS")
FIXTURES = {
    "k_quants": ("llama", {"hidden_size": 256, "head_dim": 16}, K_QUANTS),
    "quads": ("llama", {"intermediate_size": 256}, {"steps": [{"scheme": "IQ3_S"}]}),
    "leaves": ("llama", {"intermediate_size": 256}, schemes(*LEAVES)),
    "shifts_and_signs": ("llama", {}, schemes("RF8", "BCQ2", "BCQ3", "BCQ4")),
    "nodes": ("llama", {}, NODES),
    "coded": ("llama", {"intermediate_size": 256}, CODED | {"entropy": True}),
    "trellis": ("llama", {"intermediate_size": 256}, TRELLIS),
    "experts": ("mixtral", {}, {"steps": [{"prune": "experts:0.25"}, {}], "kv": "turboesm"}),
}

if __name__ == "__main__":
    for name, (family, sizes, recipe) in FIXTURES.items():
        if not (folder := TESTS / "fixtures" / name).exists():
            model = tiny.model(family, **SMALL | sizes | {"num_attention_heads": 2}).bfloat16()
            if name == "coded":  # A weight far from the rest is kept apart.
                model.model.layers[0].self_attn.q_proj.weight.data[3, 5] = 2
            compress.run(
                model, folder, tokenizer=tiny.tokenizer(), recipe=recipe, **tiny.calibration()
            )
            logits = tiny.logits(compress.load(folder, dtype="float32"), tiny.ids(1, 6))
            save_file({"logits": logits}, folder.with_suffix(".safetensors"))
