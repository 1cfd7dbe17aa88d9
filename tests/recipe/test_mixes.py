import pytest

from compress.recipe.mixes import MIXES, places
from compress.recipe.schemes import SCHEMES

BLOCKS = [f"model.layers.{index}" for index in range(16)]


def chosen(mix, end, kv_heads=8, experts=0, attending=BLOCKS):
    """The digit of the type that each block's matrix takes, or a dot for the mix's own."""
    attention = {"q_proj": 8, "k_proj": kv_heads, "v_proj": kv_heads, "o_proj": 8}
    mlp = [f"experts.{side}.{e}" for side in ("up", "down") for e in range(experts)]
    rows = {f"{b}.self_attn.{name}": 64 * n for b in attending for name, n in attention.items()}
    rows |= {f"{b}.mlp.{name}": 512 for b in BLOCKS for name in mlp or ["up_proj", "down_proj"]}
    placed = places({name: (count, 512) for name, count in rows.items()}, BLOCKS)
    schemes = [MIXES[mix](place) for name, place in placed.items() if name.endswith(end)]
    assert set(schemes) <= {None, *SCHEMES}
    return "".join(next(filter(str.isdigit, scheme)) if scheme else "." for scheme in schemes)


@pytest.mark.parametrize(
    ("mix", "end", "model", "expected"),
    [
        ("Q4_K_M", "v_proj", {}, "66..6..6..6..666"),
        ("Q5_K_M", "down.1", {"experts": 4}, "66..6..6..6..666"),
        ("Q4_K_M", "v_proj", {"attending": BLOCKS[3::4]}, "..66"),
        ("Q4_K_M", "up_proj", {}, "." * 16),
        ("Q4_K_S", "down_proj", {}, "55" + "." * 14),
        ("Q3_K_M", "v_proj", {}, "55" + "4" * 14),
        ("Q3_K_M", "down_proj", {}, "5" + "4" * 15),
        ("Q3_K_L", "o_proj", {}, "5" * 16),
        ("Q2_K", "v_proj", {"kv_heads": 4}, "3" * 16),
        ("Q2_K", "v_proj", {"kv_heads": 2}, "4" * 16),
        ("IQ4_XS", "v_proj", {"kv_heads": 2}, "5" * 16),
        ("IQ3_S", "v_proj", {"kv_heads": 2}, "4" * 16),
        ("IQ3_M", "down_proj", {}, "44" + "." * 14),
        ("Q3_K_S", "k_proj", {"experts": 8}, "8" * 16),
        ("MXFP4_MOE", "up.0", {"experts": 4}, "4" * 16),
        ("MXFP4_MOE", "q_proj", {"experts": 4}, "." * 16),
    ],
)
def test_a_mix_makes_the_choices_of_llama_cpp(mix, end, model, expected):
    assert chosen(mix, end, **model) == expected
