"""Tiny random models, a tokenizer and some text."""

import copy
import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCABULARY = 272
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, **SLIDING},
    "phi3": {},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, **SLIDING},
    "gpt_neox": {},
    "granite": {"residual_multiplier": 0.25},
    "olmo2": {},
}
# Families that only some tests take.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA_NET |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
GEMMA_4 = SLIDING | {"layer_types": 2 * SLIDING["layer_types"], "num_hidden_layers": 4}
GEMMA_4 |= {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY}
GEMMA_4_MIXTURE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA_4_MIXTURE |= {"moe_intermediate_size": 32, "attention_k_eq_v": True}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 4, "n_group": 2, "topk_group": 1}
LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS = FAMILIES | {
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 48},
    "glm4_moe": {
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "head_dim": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": EXPERTS | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_next": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32},
    "gemma4_text": GEMMA_4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2},
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "residual_multiplier": 0.5,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
        "num_hidden_layers": 4,
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1},
    "glm4_moe_lite": LATENT,
}


def model(family="llama", dtype=torch.float32, seed=0, **changes):
    settings = COMMON | SETTINGS.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        made = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        for parameter in made.parameters():  # Norms and biases start as constants, hiding mix-ups.
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
        for name, buffer in made.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
                buffer.add_(0.1 * torch.randn_like(buffer))
    return made.eval()


def with_tower():
    """A vision-language model, whose language model also has a class of its own."""
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=COMMON | DELTA_NET, vision_config=tower | {"out_hidden_size": 64}
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.Qwen3_5ForConditionalGeneration(config).eval()


@cache
def tokenizer():
    """One token for each byte."""
    words = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bytewise.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def tokenizer_with_merges():
    """llama.cpp takes no tokenizer without any."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=268,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    bpe.train_from_iterator(["the rain in the plain, and the other train"] * 3, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save(folder, made=None):
    (model() if made is None else made).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def save_llava(folder):
    """Saves one whose template takes only lists, and returns its processor."""
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "initializer_range": 0.3}
    words = copy.deepcopy(tokenizer())
    words.add_tokens(["<image>"], special_tokens=True)
    words.chat_template = None
    template = (
        "{% for m in messages %}{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}:"
    )
    sides = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(**sides),
        words,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **tower),
        text_config=model().config,
        image_token_index=258,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return processor


def texts(count=16, length=200, seed=0):
    letters = "etaoin shrdlu cmfwyp vbgkqjxz ETAOIN 0123456789 .,"
    draw = random.Random(seed)
    return ["x" + "".join(draw.choices(letters, k=length - 2)) + "x" for _ in range(count)]


def calibration(**changes):
    return {"calib": texts(), "samples": 8, "seq_len": 128} | changes


def ids(batch=2, length=24, seed=1):
    return torch.randint(2, 258, (batch, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits(made, tokens=None):
    return made(ids() if tokens is None else tokens).logits.float()


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def typical_error(made, original):
    """That of nine tokens in ten. In a mixture, any change sends a few to another expert."""
    found, expected = (logits(each, ids(batch=32)) for each in (made, original))
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.9))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
