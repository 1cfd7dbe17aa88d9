"""llama.cpp's mixes: which matrices of a file take another type than the one that names it.

The choices are those of `llama-quantize` with an importance matrix, so the files' sizes match.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# What a matrix does, by the end of its name. Fused experts' names end in their index.
ROLES = {
    "query": r"q_proj",
    "key": r"k_proj",
    "value": r"v_proj|qkv_proj|in_proj_qkvz?|kv_b_proj",
    "output": r"o_proj|self_attn\.out_proj",
    "down": r"down_proj|w2|output_linear|down\.\d+",
}
EXPERT = re.compile(r"\.(?:experts|up|down)\.(\d+)\b")


@dataclass(frozen=True)
class Place:
    """Where a matrix is in its model.

    Attributes:
        role: A key of ROLES, or None for any other matrix.
        layer: Its block's index, among the blocks that have such a matrix.
        layers: How many of those blocks there are.
        shared_heads: Whether four or more query heads share each KV head.
        experts: How many experts a block has, or 0.
        is_expert: Whether it belongs to one of them.
    """

    role: str | None
    layer: int
    layers: int
    shared_heads: bool
    experts: int
    is_expert: bool

    def in_first(self, parts: int) -> bool:
        return self.layer < self.layers // parts

    @property
    def takes_more_bits(self) -> bool:
        """Whether it is in the first or last eighth of the blocks, or every third between."""
        is_third = (self.layer - self.layers // 8) % 3 == 2
        return self.in_first(8) or self.layer >= 7 * self.layers // 8 or is_third


# Gives the scheme of a matrix, or None if it takes the mix's own type.
Mix = Callable[[Place], str | None]


def _by_role(
    choices: Callable[[Place], dict[str, str | None]], mixtral_output: str | None = "Q5_K"
) -> Mix:
    """With eight experts, attention is so small a part of the file that it takes wide types."""

    def choose(place: Place) -> str | None:
        schemes = choices(place)
        if place.experts == 8:
            schemes |= {"key": "Q8_0", "value": "Q8_0", "output": mixtral_output}
        return schemes.get(place.role or "")

    return choose


def _more_bits(place: Place) -> dict[str, str | None]:
    return dict.fromkeys(("value", "down"), "Q6_K" if place.takes_more_bits else None)


MIXES: dict[str, Mix] = {
    "Q2_K": _by_role(
        lambda at: {
            "value": "Q4_K" if at.shared_heads else "Q3_K",
            "output": "Q3_K",
            "down": "Q3_K",
        }
    ),
    "Q3_K_S": _by_role(lambda at: {}),
    "Q3_K_M": _by_role(
        lambda at: {
            "value": "Q5_K" if at.layer < 2 else "Q4_K",
            "output": "Q4_K",
            "down": "Q5_K" if at.in_first(16) else "Q4_K",
        }
    ),
    "Q3_K_L": _by_role(lambda at: dict.fromkeys(("value", "output", "down"), "Q5_K"), None),
    "IQ3_S": _by_role(lambda at: {"value": "Q4_K" if at.shared_heads else None}),
    "IQ3_M": _by_role(
        lambda at: {
            "value": "Q4_K",
            "output": "Q4_K",
            "down": "Q4_K" if at.in_first(8) or (at.experts == 8 and at.takes_more_bits) else None,
        }
    ),
    "IQ4_XS": _by_role(lambda at: {"value": "Q5_K" if at.shared_heads else None}),
    "Q4_K_S": _by_role(
        lambda at: {
            "value": "Q5_K" if at.layer < 4 else None,
            "down": "Q5_K" if at.in_first(8) else None,
        }
    ),
    "Q4_K_M": _by_role(_more_bits),
    "Q5_K_S": _by_role(lambda at: {}, None),
    "Q5_K_M": _by_role(_more_bits, None),
    "MXFP4_MOE": lambda at: "MXFP4A16" if at.is_expert else None,
}


def places(shapes: Mapping[str, tuple[int, int]], blocks: list[str]) -> dict[str, Place]:
    """Returns the place of each of these matrices that lies in a block."""
    known = set(blocks)
    found: dict[str, tuple[str, str | None]] = {}
    for name in shapes:
        parents = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        if block := next(filter(known.__contains__, parents), None):
            roles = (role for role, end in ROLES.items() if re.search(rf"\.({end})$", name))
            found[name] = block, next(roles, None)
    rows = {place: shapes[name][0] for name, place in found.items()}
    with_values = [block for block in blocks if (block, "value") in rows] or blocks
    experts = {name: int(index[1]) for name in found if (index := EXPERT.search(name))}
    count = max(experts.values(), default=-1) + 1

    def place(name: str, block: str, role: str | None) -> Place:
        among = with_values if role == "value" else blocks
        shared = rows.get((block, "query"), 0) >= 4 * rows.get((block, "key"), 1)
        return Place(role, among.index(block), len(among), shared, count, name in experts)

    return {name: place(name, *where) for name, where in found.items()}
