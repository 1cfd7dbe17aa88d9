#!/usr/bin/env python
"""Compares encoders with ONNX Runtime's own quantizers, and Whisper with CTranslate2, in turns.

    python scripts/compare_encoders.py onnx MODEL --calib other.jsonl --text scored.jsonl
    python scripts/compare_encoders.py whisper MODEL --text recordings/
    python scripts/compare_encoders.py pruning CLASSIFIER --calib other.jsonl --text labelled.jsonl

It needs `pip install onnxruntime ctranslate2`. Texts go in batches of like length, as
sentence-transformers sends them. Whatever it makes is kept in --folder for the next run.
"""

import argparse
import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version as release_of
from pathlib import Path
from typing import Any

import results
import speeds
import torch
from results import Row
from speeds import Pair, Speed
from transformers import AutoModel, AutoProcessor, AutoTokenizer

import compress
from compress.text.inputs import preprocessor, scoring_examples

BATCH, LONGEST, TURNS = 32, 256, 3
PEER = "ONNX Runtime"
SMALL = {"group_size": 32, "embedding_bits": 4}  # As the peer has them at 4 bits.
Batch = dict[str, torch.Tensor]


def checkpoint(given: argparse.Namespace, name: str, **options: Any) -> Path:
    path = given.folder / Path(given.model).name / name
    return path if path.exists() else compress.run(given.model, path, **options).path


def read_rows(given: argparse.Namespace) -> list[dict[str, Any]]:
    lines = Path(given.text).read_text(encoding="utf-8").splitlines()[: given.count]
    rows = map(json.loads, lines)
    return sorted(rows, key=lambda row: len(row[given.column]))


def in_batches(given: argparse.Namespace, rows: list[dict[str, Any]]) -> list[Batch]:
    encode = partial(AutoTokenizer.from_pretrained(given.model), padding=True, truncation=True)
    texts = [row[given.column] for row in rows]
    return [
        dict(encode(texts[at : at + BATCH], max_length=LONGEST, return_tensors="pt"))
        for at in range(0, len(texts), BATCH)
    ]


def in_turns(
    runs: Mapping[str, Callable[[Any], Any]], inputs: list[Any]
) -> tuple[dict[str, list[Any]], dict[str, list[float]]]:
    """Each run's outputs, and each turn's seconds for all inputs."""
    outputs: dict[str, list[Any]] = {}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run(inputs[0])
    for _ in range(TURNS):
        for name, run in runs.items():
            started = time.perf_counter()
            outputs[name] = [run(each) for each in inputs]
            seconds[name].append(time.perf_counter() - started)
    return outputs, seconds


def onnx(given: argparse.Namespace) -> None:
    """Each of ours, on our kernels and exported, is held against the peer's of as many bits."""
    rows, name = read_rows(given), Path(given.model).name
    batches, files, version = in_batches(given, rows), peer_files(given), release_of("onnxruntime")
    original = AutoModel.from_pretrained(given.model)

    def pooled(states: list[torch.Tensor]) -> torch.Tensor:
        masks = (batch["attention_mask"][..., None] for batch in batches)
        return torch.cat([(x * mask).sum(1) for x, mask in zip(states, masks, strict=True)])

    expected = pooled([_states(original, batch) for batch in batches])

    def score(tool: str, flags: str, nbytes: int, states: list[torch.Tensor]) -> None:
        loss = 1 - float(torch.cosine_similarity(pooled(states).double(), expected).mean())
        row = Row("embedders", given.model, tool, flags, scoring=f"{{engine: {tool}}}")
        row = row.measured(nbytes, loss, version=version if tool == PEER else None)
        print(f"{tool}, {flags}: {row.megabytes} MB, and a pooled cosine of {1 - loss:.5f}")
        if given.record:
            results.record(row, given.record.with_name(results.RESULTS.name))

    for scheme in given.schemes.split(","):
        options, rival = (SMALL, "4 bits") if scheme.startswith("W4") else ({}, "INT8")
        path = checkpoint(given, scheme, scheme=scheme, calib=given.calib, **options)
        own, export = f"{name}, `{scheme}`", f"{name}, `{scheme}` in {PEER}"
        runs = {own: partial(_states, AutoModel.from_pretrained(path))}
        runs |= {export: session(exported(path)), rival: session(files[rival])}
        outputs, seconds = in_turns(runs, batches)
        flags = "".join(f" --{key.replace('_', '-')} {value}" for key, value in options.items())
        nbytes = compress.inspect(path).weight_bytes
        score(results.OURS, f"--scheme {scheme}{flags}", nbytes, outputs[own])
        score(PEER, rival, files[rival].stat().st_size, outputs[rival])
        for what in (own, export):
            pairs = _rates(len(rows), seconds[what], seconds[rival])
            names = "embedder-speed", what, f"{PEER}'s {rival}", "texts/s"
            speeds.report([Speed.measured(*names, pairs, version)], given.record)


def _states(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    return model(**batch).last_hidden_state


def exported(path: Path) -> Path:
    folder = path.with_name(f"{path.name}-onnx")
    if not folder.exists():
        bare = path.with_name(f"{path.name}-bare")  # Without any head.
        AutoModel.from_pretrained(path).save_pretrained(bare)
        AutoTokenizer.from_pretrained(path).save_pretrained(bare)
        compress.export(bare, folder, format="onnx")
    return folder / "model.onnx"


def peer_files(given: argparse.Namespace) -> dict[str, Path]:
    """ONNX Runtime's own quantizations. Both take the embedding too, as ours do."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.optimizer import optimize_model

    folder = given.folder / Path(given.model).name
    plain, fused, int8, int4 = (folder / f"{n}.onnx" for n in ("plain", "fused", "int8", "int4"))
    if not int4.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _trace(given, plain)
        optimize_model(str(plain), opt_level=0).save_model_to_file(str(fused))
        floats = {"DefaultTensorType": TensorProto.FLOAT}
        quantize_dynamic(fused, int8, per_channel=True, reduce_range=True, extra_options=floats)
        types = {"op_types_to_quantize": ("MatMul", "Gather"), "accuracy_level": 4}
        quantizer = MatMulNBitsQuantizer(str(plain), block_size=32, is_symmetric=True, **types)
        quantizer.process()
        quantizer.model.save_model_to_file(str(int4))
    return {"INT8": int8, "4 bits": int4}


def _trace(given: argparse.Namespace, path: Path) -> None:
    """The older exporter gives the graphs that the runtime's optimizer knows."""
    model = AutoModel.from_pretrained(given.model, attn_implementation="eager")
    batch = in_batches(given, read_rows(given))[0]

    class Plain(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
            inputs = dict(zip(batch, tensors, strict=True))
            hidden = (1.0 - inputs["attention_mask"][:, None, None].float()) * -10000.0
            return _states(model, inputs | {"attention_mask": hidden})

    axes = dict.fromkeys(batch, {0: "batch", 1: "length"})  # noqa: RUF024
    options = {"input_names": list(batch), "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(Plain().eval(), tuple(batch.values()), path, dynamo=False, **options)


def session(file: Path) -> Callable[[Batch], torch.Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    opened = onnxruntime.InferenceSession(file, options)
    return lambda batch: torch.from_numpy(
        opened.run(None, {name: tensor.numpy() for name, tensor in batch.items()})[0]
    )


def whisper(given: argparse.Namespace) -> None:
    import ctranslate2

    model = compress.load(checkpoint(given, "default"))
    converted = given.folder / Path(given.model).name / "ctranslate2"
    if not converted.exists():
        converter = ctranslate2.converters.TransformersConverter(given.model)
        converter.convert(str(converted), quantization="int8")
    peer = ctranslate2.models.Whisper(str(converted), intra_threads=torch.get_num_threads())
    processor = AutoProcessor.from_pretrained(given.model)
    reader = preprocessor(model, None, processor)
    examples = scoring_examples(given.text, model, reader, given.count, LONGEST)
    opening = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def ours(features: torch.Tensor) -> list[int]:
        return model.generate(features, language="en", task="transcribe")[0].tolist()

    def theirs(features: torch.Tensor) -> list[int]:
        given = ctranslate2.StorageView.from_array(features.contiguous().numpy())
        return peer.generate(given, [opening], beam_size=1)[0].sequences_ids[0]

    what, rival = f"{Path(given.model).name}, `W8A16`", "CTranslate2's INT8"
    features = [example.inputs["input_features"][None] for example in examples]
    outputs, seconds = in_turns({what: ours, rival: theirs}, features)
    for name, tokens in outputs.items():
        print(f"{name} wrote {sum(map(len, tokens))} tokens.")
    pairs = _rates(60 * len(features), seconds[what], seconds[rival])
    names = "encoder-speed", what, rival, "recordings/min"
    speeds.report([Speed.measured(*names, pairs, release_of("ctranslate2"))], given.record)


def pruning(given: argparse.Namespace) -> None:
    rows, path = read_rows(given), checkpoint(given, "W8A8", scheme="W8A8", calib=given.calib)
    labels = torch.tensor([row["label"] for row in rows])
    name = Path(given.model).name
    runs = {"No pruning": partial(_classes, compress.load(path))} | {
        f"{name}, `prune_tokens={ratio}`": partial(
            _classes, compress.load(path, prune_tokens=ratio)
        )
        for ratio in (0.2, 0.3, 0.5)
    }
    outputs, seconds = in_turns(runs, in_batches(given, rows))
    for what, found in outputs.items():
        print(f"{what}: {(torch.cat(found) == labels).float().mean():.2%} are right.")
    whole, *pruned = runs
    for what in pruned:
        pairs = _rates(len(rows), seconds[what], seconds[whole])
        speeds.report(
            [Speed.measured("encoder-speed", what, whole, "texts/s", pairs)], given.record
        )


def _rates(count: int, ours: list[float], other: list[float]) -> list[Pair]:
    return [(count / a, count / b) for a, b in zip(ours, other, strict=True)]


def _classes(model: torch.nn.Module, batch: Batch) -> torch.Tensor:
    return model(**batch).logits.argmax(-1)


def main() -> None:
    parts = {part.__name__: part for part in (onnx, whisper, pruning)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("model")
    parser.add_argument("--text", required=True, help="JSON Lines, or for Whisper recordings")
    parser.add_argument("--column", default="text")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--calib")
    parser.add_argument("--schemes", default="W8A16,W8A8,W4A16")
    parser.add_argument("--folder", type=Path, default=Path("build/encoders"))
    speeds.add_record_flag(parser)
    given = parser.parse_args()
    with torch.no_grad():
        parts[given.part](given)


if __name__ == "__main__":
    main()
