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
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModel, AutoProcessor, AutoTokenizer

import compress
from compress.display import Table
from compress.kernels import cpu
from compress.text.inputs import preprocessor, scoring_examples

BATCH, LONGEST, TURNS = 32, 256, 3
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


def in_turns(runs: Mapping[str, Callable[[Any], Any]], inputs: list[Any]) -> dict[str, Any]:
    """Each run's outputs, and the median of its seconds for all inputs."""
    outputs: dict[str, list[Any]] = {}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for run in runs.values():
        run(inputs[0])
    for _ in range(TURNS):
        for name, run in runs.items():
            started = time.perf_counter()
            outputs[name] = [run(each) for each in inputs]
            seconds[name].append(time.perf_counter() - started)
    return {name: (outputs[name], median(seconds[name])) for name in runs}


def onnx(given: argparse.Namespace) -> Table:
    rows = read_rows(given)
    batches, runs, sizes = in_batches(given, rows), {}, {}
    files = peer_files(given)
    for scheme in given.schemes.split(","):
        options = {"group_size": 32, "embedding_bits": 4} if scheme.startswith("W4") else {}
        path = checkpoint(given, scheme, scheme=scheme, calib=given.calib, **options)
        runs[f"Ours, {scheme}"] = partial(_states, AutoModel.from_pretrained(path))
        sizes[f"Ours, {scheme}"] = compress.inspect(path).weight_bytes
        files[f"Our {scheme} in ONNX Runtime"] = exported(path)
    runs |= {name: session(file) for name, file in files.items()}
    sizes |= {name: file.stat().st_size for name, file in files.items()}

    def pooled(states: list[torch.Tensor]) -> torch.Tensor:
        masks = (batch["attention_mask"][..., None] for batch in batches)
        return torch.cat([(x * mask).sum(1) for x, mask in zip(states, masks, strict=True)])

    original = AutoModel.from_pretrained(given.model)
    expected, cells = pooled([_states(original, batch) for batch in batches]), []
    for name, (states, seconds) in in_turns(runs, batches).items():
        cosine = torch.cosine_similarity(pooled(states).double(), expected).mean()
        cells.append(
            [name, f"{sizes[name] / 1e6:.1f}", f"{cosine:.5f}", f"{len(rows) / seconds:.1f}"]
        )
    return Table(["", "MB", "Pooled cosine", "Texts a second"], cells, title=given.model)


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
    return {"ONNX Runtime's INT8": int8, "ONNX Runtime's 4 bits": int4}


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


def whisper(given: argparse.Namespace) -> Table:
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

    runs = {"Ours, W8A16": ours, "CTranslate2's INT8": theirs}
    timed = in_turns(runs, [example.inputs["input_features"][None] for example in examples])
    cells = [
        [name, str(sum(map(len, tokens))), f"{seconds / len(examples):.2f}"]
        for name, (tokens, seconds) in timed.items()
    ]
    return Table(["", "Tokens written", "Seconds for a recording"], cells, title=given.model)


def pruning(given: argparse.Namespace) -> Table:
    rows, path = read_rows(given), checkpoint(given, "W8A8", scheme="W8A8", calib=given.calib)
    labels = torch.tensor([row["label"] for row in rows])
    runs = {
        str(ratio): partial(_classes, compress.load(path, prune_tokens=ratio))
        for ratio in (None, 0, 0.2, 0.3, 0.5)
    }
    timed = in_turns(runs, in_batches(given, rows))
    cells = [
        [
            name,
            f"{(torch.cat(found) == labels).float().mean():.2%}",
            f"{timed['None'][1] / took:.2f}×",
        ]
        for name, (found, took) in timed.items()
    ]
    return Table(["Pruned", "Accuracy", "Speed"], cells, title=given.model)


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
    given = parser.parse_args()
    with torch.no_grad():
        table = parts[given.part](given)
    print(f"{cpu.instruction_set()}, {torch.get_num_threads()} threads\n\n{table.markdown()}")


if __name__ == "__main__":
    main()
