#!/usr/bin/env python
"""How often a model finds a number hidden in a long text, under each KV cache.

    python scripts/retrieval.py CHECKPOINT --text wikitext2.txt --calib c4.jsonl

Each text hides five numbers, and serves five trials. A trial asks for one at the end of the text,
where a policy that reads the last queries sees it. It then asks for another on the same cache.
Each cache's counts are added to --results, and one that is there already is not measured again.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import results
import torch
from results import Retrieval
from transformers import AutoTokenizer

import compress
from compress.eval.decoding import Decoding, Haystack
from compress.eval.text import read_text

POLICIES = "window", "snapkv", "tangram", "triattention", "kvmerger", "gemfilter"
SPECS = ["int4", *(f"int4+{policy}:0.25" for policy in POLICIES)]
FACTS = 5


def haystacks(given: argparse.Namespace) -> list[Haystack]:
    """Together, their facts lie at evenly spaced depths."""
    tokenizer, count = AutoTokenizer.from_pretrained(given.checkpoint), given.texts
    windows = read_text(given.text, tokenizer, count, given.tokens, papers=False).windows
    depths = (torch.arange(FACTS * count) + 0.5).div(FACTS * count).view(FACTS, count).T.tolist()
    text = windows.flatten().tolist()
    return [Haystack.of(text, given.tokens, each, 0, tokenizer) for each in depths]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("--text", required=True)
    parser.add_argument("--calib", help="for the calibrated methods")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--texts", type=int, default=10)
    parser.add_argument("--specs", nargs="+", default=SPECS)
    parser.add_argument("--results", type=Path, default=results.RETRIEVALS)
    given = parser.parse_args()
    model, texts = compress.load(given.checkpoint), haystacks(given)
    sizes, origin = (str(given.tokens), str(FACTS * given.texts)), (results.commit(), results.cpu())
    earlier = results.read_table(Retrieval, given.results) if given.results.exists() else []
    for spec in given.specs:
        row = Retrieval(Path(given.checkpoint).name, spec, *sizes, "", "", *origin)
        if row.key in {each.key for each in earlier}:
            continue
        new_cache = compress.make_cache(model, spec, calib=given.calib).factory.new_cache
        decoding = Decoding(model, new_cache)
        answers = [trial for text in texts for trial in decoding.answers_to_all(text)]
        first, second = (str(int(sum(found))) for found in zip(*answers, strict=True))
        results.record(row := replace(row, first=first, second=second), given.results)
        print(row, flush=True)


if __name__ == "__main__":
    main()
