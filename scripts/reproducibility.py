#!/usr/bin/env python
"""How many greedy texts change with the batch and the threads: in BF16, and with LayerCast.

python scripts/reproducibility.py HuggingFaceTB/SmolLM2-135M-Instruct --text wikitext2.txt
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import compress
from compress.display import Table

SETTINGS = (16, 1), (4, 2)  # The batch size and the threads. One text on one thread is the base.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=48)
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.model, padding_side="left")
    lines = [line for line in given.text.read_text("utf-8").splitlines() if len(line) > 200]
    prompts = [line[: 40 + 4 * index] for index, line in enumerate(lines[: given.prompts])]

    def texts(model: PreTrainedModel, batch: int, threads: int) -> Iterator[list[int]]:
        torch.set_num_threads(threads)
        lengths = {"min_new_tokens": given.tokens, "max_new_tokens": given.tokens}
        for start in range(0, len(prompts), batch):
            inputs = tokenizer(prompts[start : start + batch], padding=True, return_tensors="pt")
            written = model.generate(**inputs, **lengths, do_sample=False)
            yield from written[:, -given.tokens :].tolist()

    models = {
        "transformers, BF16": AutoModelForCausalLM.from_pretrained(given.model, dtype="bfloat16"),
        "compress, with layercast": compress.load(given.model, layercast=True),
    }
    rows = []
    for name, model in models.items():
        base = list(texts(model, 1, 1))
        changed = (sum(map(list.__ne__, base, texts(model, *each))) for each in SETTINGS)
        rows.append([name, *(f"{count} of {len(base)}" for count in changed)])
    header = [f"Batch {batch}, threads {threads}" for batch, threads in SETTINGS]
    print(Table(["Model", *header], rows).markdown())


if __name__ == "__main__":
    main()
