"""A tiny model of each family, wide enough for every GGUF type, with its unusual settings on."""

import tiny
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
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
SHARED = EXPERTS | {"shared_expert_intermediate_size": 256}
DELTA_NET = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "initializer_range": 0.03}
M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
GEMMA_4 = {"global_head_dim": 128, "vocab_size_per_layer_input": VOCABULARY}
NEMOTRON = {"num_hidden_layers": 3, "mamba_head_dim": 64}
NEMOTRON |= {"routed_scaling_factor": 2.5}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 256, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
LATENT |= {"v_head_dim": 64, "head_dim": 32}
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
    "qwen3_5_text": DELTA_NET | {"rope_parameters": M_ROPE},
    "qwen3_5_moe_text": DELTA_NET | SHARED | {"rope_parameters": M_ROPE},
    "qwen3_next": DELTA_NET | SHARED,
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": EXPERTS,
    "gemma4_text": GEMMA_4 | {"use_double_wide_mlp": True, "final_logit_softcapping": 5.0},
    "gpt_oss": {"intermediate_size": 256},
    "granitemoehybrid": GRANITE | {"mamba_n_groups": 2, "shared_intermediate_size": 256},
    "nemotron_h": NEMOTRON | {"layers_block_type": ["linear_attention", "full_attention", "moe"]},
    "deepseek_v3": LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": LATENT,
}
# Ollama's own engine takes these families' rules for granted.
SPLITTERS = {"qwen3_5": "qwen35", "qwen": "qwen2", "lfm2": "dbrx", "gpt_oss": "gpt-4o"}
SPLITTERS |= {"nemotron_h": "tekken", "glm4_moe_lite": "dbrx"}
# Other shapes of those families, which take other paths through the export.
VARIANTS = {
    "gemma4 mixture": (
        "gemma4_text",
        tiny.GEMMA_4_MIXTURE
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
        | {"num_global_key_value_heads": 1},
    ),
    "latent attention with whole queries": ("glm4_moe_lite", {"q_lora_rank": None}),
    "granite 4 dense": ("granitemoehybrid", {"num_local_experts": 0}),
    "granite 4 without mamba": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope"}
        | {"layer_types": ["full_attention"] * 2},
    ),
    "nemotron with latent experts": ("nemotron_h", {"moe_latent_size": 64}),
    "nemotron dense": (
        "nemotron_h",
        {"layers_block_type": ["linear_attention", "full_attention", "mlp"]},
    ),
    "qwen3.5 with a key for each head": ("qwen3_5_text", {"linear_num_key_heads": 4}),
}


def settings(family):
    return SIZES | SETTINGS.get(family, {})


def model(family, **changes):
    return calmed(tiny.model(family, **settings(family) | changes))


@torch.no_grad()
def calmed(made):
    """Gemma 4 doesn't scale its scores. With random norms, any rounding would swing attention."""
    for name, parameter in made.named_parameters():
        if made.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            parameter /= len(parameter) ** 0.5
    return made


def with_draft_head(folder, family, fused=True):
    """Saves a Qwen3.5 whose draft head is a copy of all that decides its next token."""
    made = model(family)
    first, last = made.model.layers
    with torch.no_grad():
        silenced = [last.self_attn.o_proj.weight, *first.parameters()]
        for parameter in silenced:
            parameter.zero_()
        # llama-server refuses a reply that is not UTF-8.
        pieces = tokenizer(family).batch_decode([[id] for id in range(VOCABULARY)])
        made.lm_head.weight[[not (piece.isascii() and piece.isalnum()) for piece in pieces]] = 0
        embedding = made.model.embed_tokens.weight
        embedding /= embedding.square().mean(1, keepdim=True).sqrt().clamp(min=1e-6)
    width = made.config.hidden_size
    head = {f"layers.0.{name}": tensor for name, tensor in last.state_dict().items()}
    head |= {"fc.weight": torch.eye(width, 2 * width), "norm.weight": made.model.norm.weight}
    head |= {f"pre_fc_norm_{of}.weight": torch.zeros(width) for of in ("embedding", "hidden")}
    if not fused:
        experts = "layers.0.mlp.experts"
        stacks = *head.pop(f"{experts}.gate_up_proj").chunk(2, 1), head.pop(f"{experts}.down_proj")
        for role, stack in zip(("gate", "up", "down"), stacks, strict=True):
            head |= {f"{experts}.{i}.{role}_proj.weight": each for i, each in enumerate(stack)}
    made.save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"mtp.{name}": tensor.detach().clone() for name, tensor in head.items()}
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    return folder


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
    if rules := [name for start, name in SPLITTERS.items() if family.startswith(start)]:
        bpe.pre_tokenizer = splitter(rules[0])
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=special + [f"<0x{byte:02X}>" for byte in range(256)] * pieces,
        initial_alphabet=[] if pieces else pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([TEXT.replace("東京", "").replace("\n", "")], trainer)
    plain = Tokenizer(bpe.model)  # The bytes are not added tokens.
    plain.pre_tokenizer, plain.decoder = bpe.pre_tokenizer, bpe.decoder
    if family == "gemma4_text":  # llama.cpp takes for granted that its texts have this start.
        plain.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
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
