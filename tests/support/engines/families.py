"""A tiny model of each family, wide enough for every GGUF type, with its unusual settings on."""

import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from compress.exporters.gguf.splitters import splitter

TEXT = "The rain in 1984 wasn't plain:\n naïve cafés, 東京, x = f(12345). It fell on the train."
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Will it rain?"},
    {"role": "assistant", "content": "On the plain."},
    {"role": "user", "content": "When?"},
]
VOCABULARY = 400
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.06}
SIZES |= {"vocab_size": VOCABULARY}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 128}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"short_factor": [1.5] * 24, "long_factor": [1.5] * 24}
GEMMA = {"query_pre_attn_scalar": 64, "sliding_window": 8}
GEMMA_3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.06, "logits_scaling": 2.0}
GRANITE |= {"residual_multiplier": 0.5}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
SETTINGS = {
    "llama": {"rope_parameters": LLAMA_3},
    "mistral": {},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 128},
    "granite": GRANITE,
    "smollm3": {"num_hidden_layers": 4},
    "olmo2": {"tie_word_embeddings": True},
    "gemma": {},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA
    | {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": GEMMA_3_ROPE},
    "mixtral": {"intermediate_size": 256},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 512},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "granitemoe": GRANITE | {"num_local_experts": 4, "tie_word_embeddings": True},
    "glm4_moe": EXPERTS | {"head_dim": 64, "attention_bias": True, "use_qk_norm": True},
}


def settings(family):
    return SIZES | SETTINGS[family]


def model(family, **changes):
    return tiny.model(family, **settings(family) | changes)


def tokenizer(family="llama"):
    """SentencePiece's kind for the families that have it, and otherwise a byte-level one."""
    pieces = family.startswith(("mistral", "mixtral", "gemma"))
    prefix = "never" if family.startswith("gemma") else "always"
    bpe, special = Tokenizer(models.BPE(byte_fallback=pieces)), ["<s>", "</s>", "<unk>"]
    bpe.pre_tokenizer, bpe.decoder = (
        (pre_tokenizers.Metaspace(prepend_scheme=prefix), decoders.Metaspace())
        if pieces
        else (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
    )
    if family.startswith("qwen"):  # Ollama's own engine takes their rules for granted.
        bpe.pre_tokenizer = splitter("qwen35" if family.startswith("qwen3_5") else "qwen2")
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=special + [f"<0x{byte:02X}>" for byte in range(256)] * pieces,
        initial_alphabet=[] if pieces else pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([TEXT.replace("東京", "").replace("\n", "")], trainer)
    plain = Tokenizer(bpe.model)  # The bytes are not added tokens.
    plain.pre_tokenizer, plain.decoder = bpe.pre_tokenizer, bpe.decoder
    names = dict(zip(("bos_token", "eos_token", "unk_token"), special, strict=True))
    return PreTrainedTokenizerFast(
        tokenizer_object=plain, chat_template=tiny.CHAT_TEMPLATE, **names
    )


def typical_gap(found, expected):
    """The median relative error of logits, whatever constant each row has added.

    In a mixture, the engine's rounding sends a few tokens to other experts.
    """
    found, expected = (x.float() - x.float().mean(-1, keepdim=True) for x in (found, expected))
    return float(torch.median((found - expected).norm(dim=-1) / expected.norm(dim=-1)))
