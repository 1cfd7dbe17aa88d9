#!/usr/bin/env python
"""How often a model finds a number hidden in a long text, under each KV cache.

    python scripts/retrieval.py CHECKPOINT --text wikitext2.txt --calib c4.jsonl

Each text hides five numbers, and serves five trials. A trial asks for one at the end of the text,
where a policy that reads the last queries sees it. It then asks for another on the same cache.
One reading of a text serves every cache but GemFilter's, so a policy evicts only after the first
question. The counts so far are written to --results after each text, and the same command resumes.
"""

import argparse
from functools import cache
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
READER = "int4+snapkv"  # It keeps queries, and evicts nothing before the question.
FACTS = 5


def haystacks(given: argparse.Namespace) -> list[Haystack]:
    """Together, their facts lie at evenly spaced depths."""
    tokenizer, count = AutoTokenizer.from_pretrained(given.checkpoint), given.haystacks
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
    parser.add_argument("--haystacks", type=int, default=10)
    parser.add_argument("--specs", nargs="+", default=SPECS)
    parser.add_argument("--results", type=Path, default=results.RETRIEVALS)
    given = parser.parse_args()
    model = compress.load(given.checkpoint)

    def decoding(spec: str) -> Decoding:
        factory = compress.make_cache(model, spec, calib=given.calib).factory
        return Decoding(model, factory.new_cache)

    reader, decodings = decoding(READER), {spec: decoding(spec) for spec in given.specs}
    origin = results.commit(), results.cpu()
    earlier = results.read_table(Retrieval, given.results) if given.results.exists() else []
    rows = {row.key: row for row in earlier}
    for done, haystack in enumerate(haystacks(given)):
        read = cache(reader.read)
        for spec, each in decodings.items():
            key = Path(given.checkpoint).name, spec, str(given.tokens)
            row = rows.get(key, Retrieval(*key, "0", "0", "0", *origin))
            if int(row.trials) == FACTS * done:
                rows[key] = row.with_more(list(each.answers_to_all(haystack, read)))
                results.record(rows[key], given.results)
                print(rows[key], flush=True)


if __name__ == "__main__":
    main()
