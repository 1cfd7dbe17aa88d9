"""Sizes and decoding speeds of our coder and ZipNN, in one run, on a model's own matrices.

pip install zipnn && python scripts/compare_zipnn.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import speeds
import torch
from speeds import Speed
from zipnn import ZipNN

from compress.entropy.codec import decode, encode
from compress.models.source import hub
from compress.models.source.shards import Shards

REPEATS = 9


def seconds(read: Callable[[Any], torch.Tensor], blobs: list[Any]) -> float:
    """Times a second pass. In a virtual machine, the first may wait for the host's pages."""
    tensors = [read(blob) for blob in blobs]
    tensors.clear()
    started = time.perf_counter()
    tensors += map(read, blobs)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    speeds.add_record_flag(parser)
    given = parser.parse_args()
    shards = Shards.open(hub.shard_paths(hub.locate(given.model).folder))
    tensors = [tensor for tensor in shards.read(shards.specs).values() if tensor.ndim > 1]
    total, threads = sum(tensor.nbytes for tensor in tensors), torch.get_num_threads()
    peer = ZipNN(input_format="torch", threads=threads)
    coders = {
        "compress": (partial(decode, name=""), [encode(tensor) for tensor in tensors]),
        "ZipNN": (peer.decompress, [peer.compress(tensor.clone()) for tensor in tensors]),
    }
    for name, (_, blobs) in coders.items():
        print(f"{name} leaves {sum(map(len, blobs)) / total:.4f} of the size.")
    # In turns, as the cost of fresh pages drifts.
    turns = [[total / seconds(*coder) / 1e9 for coder in coders.values()] for _ in range(REPEATS)]
    speed = Speed.measured("lossless", "Decoding", "ZipNN", "GB/s", turns, version("zipnn"))
    speeds.report([speed], given.record)


if __name__ == "__main__":
    main()
