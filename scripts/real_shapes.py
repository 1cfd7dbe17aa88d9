"""Random weights in the shapes of published models, for timing.

Each keeps a whole number of its pattern of blocks, and as large a share of its vocabulary. So the
head takes the same share of a step as in the whole model.
"""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SHAPES = {
    "Qwen3.5-4B": {  # 8 of 32 blocks
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,
        "vocab_size": 248_320 // 4,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "tie_word_embeddings": True,
    },
    "gemma-4-E4B": {  # 12 of 42 blocks
        "model_type": "gemma4_text",
        "num_hidden_layers": 12,
        "num_kv_shared_layers": 6,
        "vocab_size": 74_880,
        "vocab_size_per_layer_input": 74_880,
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
    },
    "gpt-oss-20b": {  # 2 of 24 blocks
        "model_type": "gpt_oss",
        "num_hidden_layers": 2,
        "vocab_size": 16_768,
        "num_local_experts": 32,
    },
}
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}


def save_random_model(name: str, folder: Path) -> None:
    config = AutoConfig.for_model(**SHAPES[name], bos_token_id=0, eos_token_id=1, pad_token_id=0)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    pieces = [*SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet()), "th"]
    bpe = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("t", "h")]))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=bpe, **SPECIAL)
