#!/usr/bin/env python
"""How often a model finds a number hidden in a long text, under each KV cache.

    python scripts/retrieval.py CHECKPOINT --text wikitext2.txt --calib c4.jsonl

A trial hides two numbers. The first is asked for at the end of the text, so a policy that reads the
last queries sees that question. The second is asked for afterwards, on the same cache.
"""

import argparse

import torch
from scipy.stats import binomtest
from transformers import AutoTokenizer

import compress
from compress.display import Table
from compress.eval.decoding import Decoding, hidden_facts
from compress.eval.text import read_text

POLICIES = "window", "snapkv", "tangram", "triattention", "kvmerger", "gemfilter"
SPECS = ["int4", *(f"int4+{policy}:0.25" for policy in POLICIES)]


def with_interval(answers: tuple[float, ...]) -> str:
    result = binomtest(int(sum(answers)), len(answers))
    low, high = result.proportion_ci(method="wilson")
    return f"{result.statistic:.0%} ({low:.0%} to {high:.0%})"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("--text", required=True)
    parser.add_argument("--calib", help="for the calibrated methods")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--specs", nargs="+", default=SPECS)
    given = parser.parse_args()
    model = compress.load(given.checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(given.checkpoint)
    text = read_text(given.text, tokenizer, given.trials, given.tokens, papers=False).windows
    trials = [
        hidden_facts(text.flatten().tolist(), given.tokens, (n + 0.5) / given.trials, n, tokenizer)
        for n in range(given.trials)
    ]
    rows = []
    for spec in given.specs:
        new_cache = compress.make_cache(model, spec, calib=given.calib).factory.new_cache
        answers = [Decoding(model, new_cache).answers(trial, new_cache()) for trial in trials]
        rows.append([spec, *map(with_interval, zip(*answers, strict=True))])
    header = "Cache", "First question", "Second question"
    print(Table(header, rows, ["The intervals are Wilson's, at 95%."]).markdown())


if __name__ == "__main__":
    main()
