#!/usr/bin/env python
"""Writes the table in docs/reference/families.md, by trying each thing on tiny models."""

import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from references import table
from results import ROOT

import compress
from compress.arch import FAMILIES
from compress.runtime.hf import why_not_native

sys.path.append(str(ROOT / "tests/support"))
from engines import families, towers

PAGE = ROOT / "docs/reference/families.md"
EXPORTS = {"GGUF": "gguf", "compressed-tensors": "compressed-tensors", "MLX": "mlx"}


def answer(attempt: Callable[[], object]) -> str:
    try:
        attempt()
    except compress.CompressError as error:
        print(error, file=sys.stderr)
        return "no"
    return "yes"


def row(family: str, folder: Path) -> list[str]:
    if family in families.SETTINGS:
        original, tokenizer = families.model(family), families.tokenizer(family)
    else:
        kind = next(name for name, kind in towers.KINDS.items() if kind.family == family)
        original, tokenizer = towers.model_and_tokenizer(kind)
    options = {"scheme": "W8A16", "group_size": 64, "effort": "fast", "embedding_bits": 16}
    made = compress.run(original, folder / "made", tokenizer=tokenizer, **options).path
    model = compress.load(made)
    exports = (
        partial(compress.export, made, folder / name, format=name) for name in EXPORTS.values()
    )
    return [
        f"`{family}`",
        "yes",
        "no" if why_not_native(model) else "yes",
        answer(lambda: compress.make_cache(model, "int4")),
        *map(answer, exports),
    ]


def main() -> None:
    with TemporaryDirectory() as folder:
        rows = [row(family, Path(folder, family)) for family in sorted(FAMILIES)]
    header = ["`model_type`", "Compression", "Native step", "Quantized KV cache", *EXPORTS]
    text = re.sub(r"(?m)(^\|.*\n)+", lambda _: f"{table(header, rows)}\n", PAGE.read_text("utf-8"))
    PAGE.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
