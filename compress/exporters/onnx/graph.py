"""A checkpoint as an ONNX graph, which torch's exporter traces from the model's own code."""

import copy
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from compress.checkpoint.reader import ModelReader
from compress.errors import CompressError, first_line
from compress.exporters.onnx import layers
from compress.formats import Format, Tensors
from compress.models.source.kinds import TEXT, input_kind, probe_inputs
from compress.models.source.skeleton import build_skeleton
from compress.models.source.tokenizer import find_tokenizer

OPSET = 20
OUTPUTS = ("logits", "start_logits", "end_logits")  # A model that has none gives its states.
TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
PROBE_SHAPE = (2, 7)  # The exporter takes a size of 1 for a fixed one.


def write_graph(reader: ModelReader, packed: Mapping[str, Format], path: Path) -> None:
    """Writes the model. Above 2 GB, its weights go into a second file beside it."""
    model = _exportable(reader, packed)
    inputs = _example(model, reader)
    is_image = "pixel_values" in inputs
    axes = {0: "batch_size"} | ({} if is_image else {1: "sequence_length"})
    try:
        with torch.no_grad(), _quietly():
            traced = _Traced(model, inputs)
            program: Any = torch.onnx.export(
                traced.eval(),
                (list(inputs.values()),),
                input_names=list(inputs),
                output_names=traced.outputs,
                dynamic_shapes=([axes] * len(inputs),),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise CompressError(
            f"torch cannot export {type(model).__name__} to ONNX "
            f"({first_line(error.__cause__ or error)[:200]}): use --format dense"
        ) from error
    for node in program.model.graph.all_nodes():  # Their stack traces have local paths.
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    program.save(path)


class _Traced(nn.Module):
    """The model, with tensors in and out."""

    def __init__(self, model: PreTrainedModel, example: Tensors) -> None:
        super().__init__()
        self.model = model
        self.inputs = list(example)
        found = model(**example, return_dict=True)
        self.outputs = [name for name in OUTPUTS if name in found] or list(found)[:1]

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        found = self.model(**dict(zip(self.inputs, tensors, strict=True)), return_dict=True)
        return tuple(found[name] for name in self.outputs)


def _exportable(reader: ModelReader, packed: Mapping[str, Format]) -> PreTrainedModel:
    """The model in FP32, with modules of `layers` for its packed ones."""
    config = copy.deepcopy(reader.skeleton.config)
    config._attn_implementation = "eager"  # The runtime fuses this form.
    model = build_skeleton(config, reader.trust_remote_code, type(reader.skeleton))
    plain = {n: reader.tensor(n) for n in reader.names if n.removesuffix(".weight") not in packed}
    plain = {n: t.float() if t.is_floating_point() else t for n, t in plain.items()}
    model.load_state_dict(plain, strict=False, assign=True)
    model.tie_weights()
    tied = reader.manifest.tied if reader.manifest else {}
    gain = reader.manifest.embedding_gain if reader.manifest else 1.0
    shared: dict[str, layers.Blocks] = {}
    for name in packed:
        dense: Any = model.get_submodule(name)
        weight, form = reader.weight(name), layers.Form.of(packed[name])
        assert form
        bias = None if getattr(dense, "bias", None) is None else dense.bias.detach()
        grid = form.grid
        is_integer = form.is_rounded and grid.bits == 8 and grid.groups == 1 and grid.symmetric
        if is_integer and not isinstance(dense, nn.Conv2d):
            model.set_submodule(name, layers.IntegerProjection(weight, bias))
            continue
        if (first := tied.get(name, name)) not in shared:
            shared[first] = layers.Blocks(grid, weight.tensors)
        if isinstance(dense, nn.Embedding):
            model.set_submodule(name, layers.Lookup(shared[first], gain, dense))
        elif isinstance(dense, nn.Conv2d):
            model.set_submodule(name, layers.Convolution(weight, bias, shared[first], dense))
        else:
            model.set_submodule(name, layers.BlockProjection(weight, bias, shared[first]))
    return model


def _example(model: PreTrainedModel, reader: ModelReader) -> Tensors:
    """Inputs under the names that the model's tokenizer or processor gives them."""
    if input_kind(model) != TEXT:
        return {name: torch.cat([tensor] * 2) for name, tensor in probe_inputs(model).items()}
    tokenizer = find_tokenizer(reader.location, reader.trust_remote_code)
    given = {*TEXT_INPUTS[:2], *(tokenizer.model_input_names if tokenizer else ())}
    taken = inspect.signature(model.forward).parameters
    names = [name for name in TEXT_INPUTS if name in given and name in taken]
    return {name: torch.full(PROBE_SHAPE, int(name == "attention_mask")) for name in names}


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of libraries that the model doesn't use."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
