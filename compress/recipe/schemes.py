"""Scheme names, which mean what they mean in compressed-tensors and in llama.cpp."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from compress.errors import CompressError, unknown
from compress.formats import (
    FORMATS,
    K_QUANTS,
    Activations,
    Codebook,
    Float8,
    Format,
    Grid,
    Integer,
    Mxfp4,
    NonLinear,
    NormalFloat,
    Nvfp4,
    Rf8,
    SignPlanes,
    Ternary,
)
from compress.formats.k_quants import BLOCK, KQuant
from compress.recipe.mixes import MIXES, Mix
from compress.solve import Layout

PER_CHANNEL = -1  # As a group size: one group for each row.
# As in llama.cpp, a width that is no whole blocks of 256 takes a type with blocks of 32.
FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "IQ3_S": "IQ4_NL",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_0",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}


@dataclass(frozen=True)
class Scheme:
    name: str
    build: Callable[..., Format]  # Takes rows, columns and, if grouped, group_size.
    summary: str = ""
    inputs: Activations | None = None
    grouped: bool = True
    group_size: int | None = None  # The default. None follows the width.
    fixed: bool = False  # No other group size is allowed.
    inputs_in_groups: bool = False  # The same ones as the weights.
    # The default strength, for methods that have data. Rounded inputs gain from a higher one.
    channel_scaling: float = 0.25
    is_gguf: bool = False  # So the embedding and the head take GGUF's types too.
    embedding_bits: int = 8
    mix: Mix | None = None  # It gives some matrices other schemes.

    @property
    def needs_data(self) -> bool:
        return self.inputs is not None and self.inputs.static

    def check(self, group_size: int | None) -> None:
        if group_size not in (None, self.group_size) and (self.fixed or not self.grouped):
            has = f"groups of {self.group_size}" if (self.group_size or 0) > 0 else "no groups"
            raise CompressError(f"{self.name} has {has}: leave out the group size")

    def format(self, rows: int, columns: int, group_size: int | None = None) -> Format:
        """That of the weights alone."""
        self.check(group_size)
        if not self.grouped:
            return self.build(rows=rows, columns=columns)
        size = group_size or self.group_size
        if size is None:
            size = next((size for size in (128, 64, 32) if columns % size == 0), 128)
        if size == PER_CHANNEL or (size > columns and not self.fixed):
            size = columns
        return self.build(rows=rows, columns=columns, group_size=size)

    def layout(self, rows: int, columns: int, group_size: int | None = None) -> Layout:
        leaf = self.format(rows, columns, group_size)
        layout = Layout(leaf, self.inputs)
        if self.inputs_in_groups and isinstance(leaf, Grid) and leaf.groups > 1:
            return layout.with_inputs(group_size=leaf.group_size)
        return layout


def _integer_schemes() -> Iterator[Scheme]:
    for bits in range(2, 9):
        yield Scheme(f"W{bits}A16", partial(Integer, bits=bits), f"INT{bits} in groups")
    for bits in range(2, 9):
        build = partial(Integer, bits=bits, symmetric=False)
        yield Scheme(f"W{bits}A16_ASYM", build, f"INT{bits} in groups, with zero points")
    int8, summary = Activations(type="int"), "; per-token INT8 activations"
    yield Scheme(
        "W8A8",
        partial(Integer, bits=8),
        f"Per-channel INT8{summary}",
        int8,
        group_size=PER_CHANNEL,
        channel_scaling=0.5,
    )
    yield Scheme("W4A8", partial(Integer, bits=4), f"INT4 in groups{summary}", int8)
    for bits in (6, 4):
        yield Scheme(
            f"W{bits}A{bits}",
            partial(Integer, bits=bits),
            f"INT{bits} weights and activations, in groups",
            Activations(type="int", bits=bits),
            inputs_in_groups=True,
            channel_scaling=0.4,
        )


def _float_schemes() -> Iterator[Scheme]:
    fp8 = partial(Scheme, group_size=PER_CHANNEL, fixed=True)
    yield fp8("FP8A16", Float8, "Per-channel E4M3")
    yield fp8(
        "FP8_DYNAMIC", Float8, "Per-channel E4M3; per-token activations", Activations(type="fp8")
    )
    yield fp8(
        "FP8",
        partial(Float8, scale_rows=None),
        "Per-tensor E4M3; activations with a static scale",
        Activations(type="fp8", static=True),
    )
    yield fp8(
        "FP8_BLOCK",
        partial(Float8, scale_rows=128),
        "E4M3 in blocks of 128×128; activations in groups of 128",
        Activations(type="fp8", group_size=128),
        group_size=128,
    )
    yield fp8("RF8", Rf8, "Each weight's two leading set bits")
    for name, build, scales, inputs in (
        ("NVFP4", Nvfp4, "E4M3", Activations(type="nvfp4", group_size=16, static=True)),
        ("MXFP4", Mxfp4, "power-of-two", Activations(type="mxfp4", group_size=32)),
    ):
        fp4 = partial(Scheme, group_size=inputs.group_size, fixed=True)
        summary = f"E2M1 in groups of {inputs.group_size}, with {scales} scales"
        yield fp4(f"{name}A16", build, summary)
        yield fp4(name, build, f"{summary}; activations alike", inputs, channel_scaling=0.5)


def _table_schemes() -> Iterator[Scheme]:
    yield Scheme("NF4", NormalFloat, "16 normal quantiles, in groups")
    for bits in (2, 3, 4):
        build, summary = partial(Codebook, bits=bits), f"{1 << bits} fitted values for each row"
        yield Scheme(
            f"CODEBOOK{bits}", build, summary, group_size=PER_CHANNEL, fixed=True, channel_scaling=0
        )
    for bits in (2, 3, 4):
        summary = f"LUT-GEMM's {bits} planes of signs, each with its own scales"
        yield Scheme(f"BCQ{bits}", partial(SignPlanes, bits=bits), summary)
    yield Scheme("TERNARY", Ternary, "−1, 0 or 1 in groups, five to a byte")


def _gguf_schemes() -> Iterator[Scheme]:
    gguf = partial(Scheme, grouped=False, fixed=True, is_gguf=True, group_size=32)
    plain = {
        f"Q{bits}_0": gguf(
            f"Q{bits}_0",
            partial(Integer, bits=bits, group_size=32),
            f"GGUF: INT{bits} in groups of 32",
        )
        for bits in (4, 5, 8)
    }
    plain["IQ4_NL"] = gguf("IQ4_NL", NonLinear, "GGUF: 16 uneven levels, in groups of 32")
    yield from plain.values()
    for kind in K_QUANTS:
        name = kind.kind.upper()
        fields = f"{kind.scale_bits}-bit scales{' and offsets' if kind.has_offsets else ''}"
        codes = {
            "IQ4_XS": f"IQ4_NL's levels with {fields}",
            "IQ3_S": "a codebook of four weights at a time, with 4-bit scales",
        }.get(name, f"INT{kind.bits} with {fields}")
        scheme = gguf(
            name,
            partial(_k_quant, kind, plain[FALLBACKS[name]].build),
            f"GGUF: {codes}{'; some matrices wider' if name in MIXES else ''}",
            group_size=kind.model_fields["group_size"].default,
            embedding_bits=6,
            mix=MIXES.get(name),
        )
        yield scheme
        for size, word in {"S": "small", "M": "medium", "L": "large"}.items():
            if (mixed := f"{name.removesuffix('_S')}_{size}") in MIXES and mixed != name:
                summary = f"GGUF: llama.cpp's {word} mix of {name} and wider types"
                yield replace(scheme, name=mixed, summary=summary, mix=MIXES[mixed])
    summary = "GGUF: MXFP4 for experts, and Q8_0 for the rest"
    yield replace(plain["Q8_0"], name="MXFP4_MOE", summary=summary, mix=MIXES["MXFP4_MOE"])


def _k_quant(
    kind: Callable[..., KQuant], fallback: Callable[..., Format], rows: int, columns: int
) -> Format:
    return (fallback if columns % BLOCK else kind)(rows=rows, columns=columns)


SCHEMES = {
    scheme.name: scheme
    for family in (_integer_schemes, _float_schemes, _table_schemes, _gguf_schemes)
    for scheme in family()
}


# The first choices: for this package, then for vLLM, then for llama.cpp.
RECOMMENDED = (
    *("W4A16", "W6A16", "W8A16", "W8A8"),
    *("FP8_DYNAMIC", "NVFP4"),
    *("Q4_K_M", "Q5_K_M", "Q8_0"),
)


def all_schemes() -> list[Scheme]:
    """With the formats of plug-ins, which go by their kinds."""
    added = [_plug_in(format.kind) for format in FORMATS.usable()[0]]
    return [*SCHEMES.values(), *filter(None, added)]


def find_scheme(name: str) -> Scheme:
    key = name.strip().upper().replace("-", "_")
    if key in SCHEMES:
        return SCHEMES[key]
    if name.casefold() in (kind.casefold() for kind in FORMATS) and (scheme := _plug_in(name)):
        return scheme
    raise unknown("scheme", name, SCHEMES)


def _plug_in(kind: str) -> Scheme | None:
    format = FORMATS[kind]
    if format.__module__.startswith("compress."):
        return None
    summary = (format.__doc__ or "").strip().partition("\n")[0]
    return Scheme(format.kind, format, summary, grouped=issubclass(format, Grid), channel_scaling=0)
