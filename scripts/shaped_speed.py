"""Decode speed of pruned, factored and lossless models beside the dense one, in turns.

    python scripts/shaped_speed.py MODEL --blocks 6 -- "--prune 2:4" --entropy

Speed does not depend on the values, so the models are made without data. `--blocks` keeps only the
first few blocks and as large a share of the vocabulary, which leaves the ratios as they are.
"""

import argparse
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import speeds
from speeds import Speed
from transformers import AutoModelForCausalLM

import compress
from compress.eval.timing import Workload, rates
from compress.runtime.hf import accelerate_generate

WORK, TURNS = Workload(prompt_tokens=16, new_tokens=48), 5
DENSE = "Dense"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="+")
    parser.add_argument("--blocks", type=int)
    speeds.add_record_flag(parser)
    options = parser.parse_args()
    stock = AutoModelForCausalLM.from_pretrained(options.model)
    if blocks := options.blocks:
        stock.resize_token_embeddings(stock.config.vocab_size * blocks // len(stock.model.layers))
        stock.model.layers, stock.config.num_hidden_layers = stock.model.layers[:blocks], blocks
    with TemporaryDirectory() as folder:
        stock.save_pretrained(source := Path(folder) / "source")
        dense = AutoModelForCausalLM.from_pretrained(source)
        for parameter in stock.parameters():
            parameter.data = parameter.data.clone()  # Out of the mapped file.
        accelerate_generate(dense)
        models = {DENSE: dense, "Dense, in stock transformers": stock}
        for index, flags in enumerate(options.flags):
            command = ["compress", "run", source, "-o", f"{folder}/{index}", "--effort", "fast"]
            subprocess.run(
                [sys.executable, "-m", *command, *shlex.split(flags)], check=True, stdout=sys.stderr
            )
            models[f"`{flags}`"] = compress.load(f"{folder}/{index}")
        turns = [
            {name: rates(model, WORK)[1] for name, model in models.items()} for _ in range(TURNS)
        ]
    for name, model in list(models.items())[1:]:
        print(f"{name} has {model.get_memory_footprint() / 1e6:.0f} MB of weights in memory.")
        pairs = [(turn[name], turn[DENSE]) for turn in turns]
        speeds.report([Speed.measured("shapes", name, DENSE, "tokens/s", pairs)], options.record)


if __name__ == "__main__":
    main()
