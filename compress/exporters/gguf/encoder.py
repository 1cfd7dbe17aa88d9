"""An embedder or a reranker of BERT's kind, as llama.cpp's `bert` architecture."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import gguf
from gguf import MODEL_TENSOR
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.arch import Unsupported
from compress.arch.encoders import NONLINEARITIES, describe_encoder
from compress.checkpoint.loading import load_tokenizer
from compress.checkpoint.reader import ModelReader
from compress.display import log
from compress.errors import CompressError
from compress.exporters.gguf.encoder_vocabulary import encoder_vocabulary
from compress.exporters.gguf.metadata import general_settings
from compress.exporters.gguf.model import Companion
from compress.exporters.gguf.ollama import OllamaSettings
from compress.exporters.gguf.tensors import Tensor
from compress.exporters.gguf.writing import write_file
from compress.exporters.origin import Origin
from compress.formats import Format
from compress.models.pooling import is_embedder, sole_pooling

ARCHITECTURE = "bert"
ROBERTAS = ("roberta", "xlm-roberta", "camembert")
FAMILIES = ("bert", "distilbert", *ROBERTAS)
POOLINGS = {
    "mean": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}
EMBEDDINGS = {
    "word_embeddings": MODEL_TENSOR.TOKEN_EMBD,
    "position_embeddings": MODEL_TENSOR.POS_EMBD,
    "token_type_embeddings": MODEL_TENSOR.TOKEN_TYPES,
    "LayerNorm": MODEL_TENSOR.TOKEN_EMBD_NORM,
}
# In the order of a description: each sublayer's first projections, its second, and its norm.
BLOCK = (
    *(MODEL_TENSOR.ATTN_Q, MODEL_TENSOR.ATTN_K, MODEL_TENSOR.ATTN_V),
    *(MODEL_TENSOR.ATTN_OUT, MODEL_TENSOR.ATTN_OUT_NORM),
    *(MODEL_TENSOR.FFN_UP, MODEL_TENSOR.FFN_DOWN, MODEL_TENSOR.LAYER_OUT_NORM),
)


def is_bert(model: PreTrainedModel) -> bool:
    return model.config.model_type in FAMILIES and not model.can_generate()


class Bert:
    """A model as that architecture. It needs no weights.

    Attributes:
        is_reranker: Whether it has a head that gives one score.
        names: llama.cpp's name for each module that goes into the file.
        exact: Those modules that it takes only in FP32.
        first_position: The row of the first token's position. RoBERTa leaves some out.

    Raises:
        CompressError: llama.cpp would run the model differently.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._config = model, model.config
        try:
            self._spec = spec = describe_encoder(model.config)
        except Unsupported:
            self.refuse("its blocks are not BERT's")
        is_roberta = model.config.model_type in ROBERTAS
        self.first_position = model.config.pad_token_id + 1 if is_roberta else 0
        self.is_reranker = type(model).__name__.endswith("ForSequenceClassification")
        if not NONLINEARITIES[getattr(model.config, spec.nonlinearity)].startswith("gelu"):
            self.refuse("its activation is not GELU")
        if self.is_reranker and not (is_roberta and model.config.num_labels == 1):
            self.refuse("it ranks pairs rightly only with RoBERTa's head and no token types")
        if not (self.is_reranker or type(model).__name__.endswith(("Model", "ForMaskedLM"))):
            self.refuse("it has no such head")

        body = "" if model.base_model is model else f"{model.base_model_prefix}."
        kinds = {f"{body}embeddings.{name}": kind for name, kind in EMBEDDINGS.items()}
        if self.is_reranker:
            kinds["classifier.dense"] = MODEL_TENSOR.CLS
            kinds["classifier.out_proj"] = MODEL_TENSOR.CLS_OUT
        self.exact = {name for name, kind in kinds.items() if kind != MODEL_TENSOR.TOKEN_EMBD}
        self.names = {name: gguf.TENSOR_NAMES[kind] for name, kind in kinds.items()}
        layers = spec.attention, spec.mlp
        modules = [name for each in layers for name in (*each.first, each.second, each.norm)]
        for index in range(model.config.num_hidden_layers):
            for name, kind in zip(modules, BLOCK, strict=True):
                theirs = gguf.TENSOR_NAMES[kind].format(bid=index)
                self.names[f"{body}{spec.blocks}.{index}.{name}"] = theirs

    def refuse(self, reason: str) -> NoReturn:
        raise CompressError(
            f"llama.cpp can't run this {type(self._model).__name__}, because {reason}: "
            "use --format onnx"
        )

    def vocabulary(self, tokenizer: PreTrainedTokenizerBase | None) -> dict[str, Any]:
        types = {"tokenizer.ggml.token_type_count": getattr(self._config, "type_vocab_size", 1)}
        return encoder_vocabulary(tokenizer, self._config.vocab_size) | types

    def settings(self, folders: list[Path]) -> dict[str, Any]:
        """The entries under the architecture's name. `folders` may say how to pool."""
        config, block = self._config, self._model.base_model.get_submodule(self._spec.blocks)[0]
        return {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings - self.first_position,
            "embedding_length": config.hidden_size,
            "feed_forward_length": block.get_submodule(self._spec.mlp.second).in_features,
            "attention.head_count": getattr(config, self._spec.heads),
            "attention.layer_norm_epsilon": float(block.get_submodule(self._spec.mlp.norm).eps),
            "attention.causal": False,
            "pooling_type": int(self._pooling(folders)),
        }

    def _pooling(self, folders: list[Path]) -> gguf.PoolingType:
        if self.is_reranker:
            return gguf.PoolingType.RANK
        mode = next(map(sole_pooling, filter(is_embedder, folders)), "mean")
        if mode not in POOLINGS:
            self.refuse("it only takes the mean, the first token or the last, and then normalizes")
        return POOLINGS[mode]


class GgufEncoder:
    """All that goes into such a model's file.

    Attributes:
        origin: What the file says of the original.
        ollama: What Ollama needs beside it, which is nothing.
        flags: What llama-server needs for such a model.
    """

    def __init__(self, reader: ModelReader, packed: Mapping[str, Format]) -> None:
        self._reader, self._packed, self._bert = reader, packed, Bert(reader.skeleton)
        self.origin, self.ollama = Origin.of(reader), OllamaSettings({"stop": []})
        self.flags = " --reranking" if self._bert.is_reranker else " --embeddings"
        self._tensors = list(self._each_tensor())
        settings = self._bert.settings(reader.folders)
        self._settings = {f"{ARCHITECTURE}.{key}": value for key, value in settings.items()}
        tokenizer = load_tokenizer(reader.location, reader.trust_remote_code)
        self._settings |= self._bert.vocabulary(tokenizer)
        if self._settings.get("tokenizer.ggml.normalizer.lowercase") is False:
            log.warning(
                "This model is cased. Build 9222 of llama.cpp lower-cases: take the newest."
            )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def write(self, path: Path) -> list[Path]:
        settings = general_settings(self.origin, path.stem, self._tensors) | self._settings
        return write_file(path, ARCHITECTURE, settings, self._tensors)

    def companions(self) -> Iterator[Companion]:
        yield from ()

    def _each_tensor(self) -> Iterator[Tensor]:
        reader = self._reader
        for source in reader.names:
            module, _, suffix = source.rpartition(".")
            if module not in self._bert.names:
                continue
            name = f"{self._bert.names[module]}.{suffix}"
            if module in self._packed and suffix == "weight":
                yield Tensor.packed(
                    name, self._packed[module], partial(map, reader.weight, [module])
                )
            elif suffix == "bias" or module in self._bert.exact or "norm" in name:
                first = self._bert.first_position if module.endswith("position_embeddings") else 0
                yield Tensor.exact(name, reader.tensor(source)[first:])
            else:
                yield Tensor.plain(name, reader.spec(source), partial(reader.tensor, source))
