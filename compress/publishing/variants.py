"""What `--schemes` lists: schemes, and targets such as 4GB or 3.5bpw."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compress.errors import CompressError
from compress.exporters import Exporter
from compress.recipe import RunOptions, find_scheme
from compress.recipe.target import read_size


@dataclass(frozen=True)
class Variant:
    """One size of the model.

    Attributes:
        label: What its file's name ends in.
        options: The run that makes it.
    """

    label: str
    options: RunOptions


def read_variants(
    schemes: str | Sequence[str] | None, exporter: Exporter, common: RunOptions
) -> list[Variant]:
    """Each string may list several, with commas, semicolons or spaces between them."""
    listed = exporter.released if schemes is None else schemes
    text = listed if isinstance(listed, str) else ",".join(map(str, listed))
    joined = re.sub(r"(?<=\d) +(?=([kmgt]i?b|bpw)\b)", "", text, flags=re.IGNORECASE)
    if found := re.search(r"(?<![\w.])\d+,\d\w*", joined):
        raise CompressError(f"--schemes has {found[0]}: write a fraction with a point, as in 3.5GB")
    variants = [_variant(word, exporter, common) for word in re.findall(r"[^,;\s]+", joined)]
    if not variants:
        raise CompressError(f"--schemes is empty: give some, such as {exporter.schemes[0]}")
    return list({variant.label: variant for variant in variants}.values())


def _variant(word: str, exporter: Exporter, common: RunOptions) -> Variant:
    labelled = {exporter.label(scheme).casefold(): scheme for scheme in exporter.schemes}
    word = labelled.get(word.casefold(), word)
    if bits := re.fullmatch(r"(\d+(?:\.\d+)?)bpw", word, re.IGNORECASE):
        return Variant(f"{float(bits[1]):g}bpw", replace(common, target_bits=float(bits[1])))
    if word[0].isdigit():
        try:
            nbytes = read_size(word)
        except ValueError as error:
            raise CompressError(f"--schemes: {error}, or as bits, like 3.5bpw") from None
        return Variant(word.upper().replace("I", "i"), replace(common, target_size=nbytes))
    scheme = find_scheme(word).name
    return Variant(exporter.label(scheme), replace(common, scheme=scheme))
