"""The tensors and the config of an MLX export."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from transformers import PreTrainedConfig

from compress.checkpoint.reader import ModelReader
from compress.exporters.experts import ExpertStack, mixtures
from compress.exporters.exporter import Formats
from compress.exporters.folder import Contents, DenseModel
from compress.exporters.mlx.config import WHOLE_TYPES, older_keys
from compress.exporters.mlx.layers import layer_tensors, settings_of
from compress.exporters.shards import Pending
from compress.formats import Format, Tensors, TensorSpec, Weight

# What mlx-lm calls the stacks of gates, ups and downs, beside our `experts`, by family.
ROLES = ("gate", "up", "down")
SWITCH_FAMILIES = (
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "granitemoehybrid"),
    *("glm4_moe", "glm4_moe_lite", "deepseek_v3", "qwen3_next", "qwen3_5_moe_text", "lfm2_moe"),
)
EXPERT_MODULES = {
    **{each: {role: f"switch_mlp.{role}_proj" for role in ROLES} for each in SWITCH_FAMILIES},
    "gemma4_text": {role: f"experts.switch_glu.{role}_proj" for role in ROLES},
    "gpt_oss": {role: f"experts.{role}_proj" for role in ROLES},
    "nemotron_h": {"up": "switch_mlp.fc1", "down": "switch_mlp.fc2"},
}
# It renames and splits these as it loads, but only their `weight`, so we do that for it.
LFM2_MOE = {".w1": [".gate_proj"], ".w3": [".up_proj"], ".w2": [".down_proj"]}
GRANITE_4_DENSE = {
    ".shared_mlp.input_linear": [".mlp.gate_proj", ".mlp.up_proj"],
    ".shared_mlp.output_linear": [".mlp.down_proj"],
}
# Its convolutions, and the norms that multiply by one plus their weight.
QWEN3_NEXT = (".conv1d.weight", "_layernorm.weight", "model.norm.weight", "_norm.weight")


def contents(reader: ModelReader, packed: Formats) -> Contents:
    """The export of a checkpoint. mlx-lm refuses tensors that it doesn't use, so none is kept."""
    model, dense = reader.skeleton, DenseModel(reader)
    on_disk, config = dense.disk_names.module_name, model.config.get_text_config()
    replaced: dict[str, list[Pending]] = {}
    layers: dict[str, Format] = {}
    for name, _ in model.named_modules():
        if name in packed and f"{name}.weight" in reader.names:
            convert = partial(layer_tensors, dtype=reader.spec(f"{name}.weight").dtype)
            parts = _parts(config, on_disk(name))
            format = packed[name].with_rows(packed[name].rows // len(parts))
            for index, part in enumerate(parts):
                read = partial(_rows, reader, name, index * format.rows, format.rows)
                item = Pending.converting(format, read, convert).under(part)
                replaced.setdefault(f"{name}.weight", []).append(item)
                layers[part] = format
    for stack in (stack for block in mixtures(model) for stack in block):
        parent = on_disk(stack.module).rpartition(".")[0]
        name = f"{parent}.{EXPERT_MODULES[config.model_type][stack.role]}"
        replaced.setdefault(stack.parameter, []).append(_stack(reader, packed, stack).under(name))
        if (biases := f"{stack.parameter}_bias") in reader.names:
            replaced.setdefault(biases, []).append(_biases(reader, biases, stack).under(name))
        if stacked := stack.format(packed):
            layers[name] = stacked

    if config.model_type == "qwen3_next":
        replaced |= dict(_as_converted(reader))

    changes = older_keys(config)
    if "text_config" in (stored := reader.config()):
        changes = {"text_config": stored["text_config"] | changes}
    elif config.model_type in WHOLE_TYPES:
        changes["model_type"] = WHOLE_TYPES[config.model_type]
        layers = {f"language_model.{name}": format for name, format in layers.items()}
    if layers:
        changes["quantization"] = changes["quantization_config"] = _quantization(layers)
    return Contents(list(dense.tensors(replaced, keeps_unused=False)), changes)


def _as_converted(reader: ModelReader) -> Iterator[tuple[str, list[Pending]]]:
    """With stacked experts, mlx-lm takes a Qwen3-Next for one that it has converted itself."""

    def convert(name: str) -> Tensors:
        tensor = reader.tensor(name)
        return {name: tensor.mT.contiguous() if tensor.ndim == 3 else tensor + 1}

    for name in (name for name in reader.names if name.endswith(QWEN3_NEXT)):
        yield name, [Pending.like(convert(name), partial(convert, name))]


def _parts(config: PreTrainedConfig, name: str) -> list[str]:
    """mlx-lm's names for equal parts of a matrix's rows."""
    renames: dict[str, list[str]] = {}
    if config.model_type == "lfm2_moe":
        renames = LFM2_MOE
    elif config.model_type == "granitemoehybrid" and not config.num_local_experts:
        renames = GRANITE_4_DENSE
    for ours, theirs in renames.items():
        if name.endswith(ours):
            return [name.removesuffix(ours) + each for each in theirs]
    return [name]


def _rows(reader: ModelReader, name: str, first: int, count: int) -> Weight:
    return reader.weight(name).take(slice(first, first + count))


def _biases(reader: ModelReader, name: str, stack: ExpertStack) -> Pending:
    specs = {"bias": TensorSpec(stack.shape[:2], reader.spec(name).dtype)}
    return Pending(specs, lambda: {"bias": reader.tensor(name)[:, stack.rows].contiguous()})


def _stack(reader: ModelReader, packed: Formats, stack: ExpertStack) -> Pending:
    dtype, count = reader.spec(stack.parameter).dtype, stack.shape[0]
    if (format := stack.format(packed)) is None:
        specs = {"weight": TensorSpec(stack.shape, dtype)}
        return Pending(specs, lambda: {"weight": stack.dense(reader)})

    def read() -> Weight:
        return Weight.stack([stack.weight(reader, expert) for expert in range(count)])

    def convert(weight: Weight) -> Tensors:
        return {key: t.unflatten(0, (count, -1)) for key, t in layer_tensors(weight, dtype).items()}

    return Pending.converting(format.with_rows(count * format.rows), read, convert)


def _quantization(layers: Formats) -> dict[str, Any]:
    """The usual settings, and then those of each layer that differs, by its path in mlx-lm."""
    settings = {name: tuple((settings_of(format) or {}).items()) for name, format in layers.items()}
    usual = Counter(settings.values()).most_common(1)[0][0]
    others = {
        name.replace("model.language_model.", "language_model.model."): dict(own)
        for name, own in settings.items()
        if own != usual
    }
    return dict(usual) | others
