"""The decoder's step on a GPU, replayed from a CUDA graph."""

import pytest
import tiny
import torch
from generating import padded
from on_gpu import compare

import compress
from compress.arch import describe
from compress.runtime.batch import Entry
from compress.runtime.cuda import CudaBackend
from compress.runtime.hf import why_not_native

ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
FAMILIES = {
    "llama": {"hidden_size": 128, "num_key_value_heads": 4},  # Its q, k and v are whole tiles.
    "gemma3_text": {"final_logit_softcapping": 3.0},
    "granite": ONE_LAYER,
    "smollm3": ONE_LAYER | {"no_rope_layers": [0]},
    "olmo2": ONE_LAYER,
    "qwen2_moe": ONE_LAYER,
    "glm4_moe": ONE_LAYER | {"first_k_dense_replace": 0},
    "gpt_oss": {"num_attention_heads": 2, "num_key_value_heads": 1, "swiglu_limit": 0.5},
    "qwen3_next": {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "mlp_only_layers": [0, 1],
    },
    "lfm2": {},
    "gemma4_text": tiny.GEMMA_4_MIXTURE | {"num_attention_heads": 2, "num_key_value_heads": 1},
    "nemotron_h": {"moe_latent_size": 32, "n_routed_experts": 2},
    "deepseek_v3": {"num_hidden_layers": 1},
}


def packed_and_dense(family, out, cuda, **changes):
    original = tiny.model(family, **changes)
    compress.run(original, out, tokenizer=tiny.tokenizer(), effort="fast", device="cpu")
    dense = compress.load(out, expand=True)
    dense.set_experts_implementation("eager")
    return compress.load(out).to(cuda), dense.to(cuda)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_ragged_step_after_a_prompt(cuda, out, family):
    packed, dense = packed_and_dense(family, out, cuda, **FAMILIES[family])
    backend, (long, short) = CudaBackend(packed, describe(packed)), tiny.ids(2, 13).tolist()
    first, second = backend.new_sequences([[], []])
    backend.step([Entry(first, long[:12], 0)])
    found = backend.step([Entry(first, long[12:]), Entry(second, short[:2], 2)])
    expected = [dense(torch.tensor([ids], device=cuda)).logits[0] for ids in (long, short[:2])]
    compare(found, torch.cat([expected[0][-1:], expected[1]]), 1e-3)


@pytest.mark.parametrize(
    ("dtype", "heads"),
    [(torch.float32, 2), pytest.param(torch.float16, 18, marks=pytest.mark.exhaustive)],
)
@torch.no_grad()
def test_wide_heads_are_spread_over_several_programs(cuda, out, dtype, heads):
    sizes = ONE_LAYER | {"hidden_size": 32 * heads, "num_attention_heads": heads, "head_dim": 288}
    dense = packed_and_dense("llama", out, cuda, **sizes)[1]
    packed, ids = compress.load(out, dtype=dtype).to(cuda), tiny.ids(1, 6).to(cuda)
    backend = CudaBackend(packed, describe(packed))
    (sequence,) = backend.new_sequences([[]])
    backend.step([Entry(sequence, ids[0, :-1].tolist(), 0)])
    found = backend.step([Entry(sequence, ids[0, -1:].tolist())])
    compare(found.float(), dense(ids).logits[0, -1:], 1e-2)


@torch.no_grad()
def test_a_graph_advances_a_recurrent_state_once_and_takes_guesses_back(cuda, out):
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_key_value_heads": 1}
    packed, dense = packed_and_dense("qwen3_5_text", out, cuda, **sizes)
    backend, ids = CudaBackend(packed, describe(packed)), tiny.ids(1, 4).to(cuda)
    (sequence,), found = backend.new_sequences([[]]), []
    for token in ids[0].tolist():  # The first step compiles, the second records, the rest replay.
        found.append(backend.step([Entry(sequence, [token, 7], 2, guesses=1)])[:1])
        sequence.rewind(sequence.length - 1)
    compare(torch.cat(found), dense(ids).logits[0], 1e-3)


@torch.no_grad()
def test_one_graph_serves_every_generation_of_a_batch_size(cuda, out, monkeypatch):
    packed, dense = packed_and_dense("llama", out, cuda, **ONE_LAYER)
    assert why_not_native(packed) is None
    capture, captures = CudaBackend._capture, []
    monkeypatch.setattr(CudaBackend, "_capture", lambda *a: captures.append(None) or capture(*a))
    for lengths, options in (([9, 14], {}), ([30, 2], {}), ([12], {"num_beams": 2})):
        ids, mask = (x.to(cuda) for x in padded(lengths))
        options |= {"attention_mask": mask, "max_new_tokens": 3}
        assert packed.generate(ids, **options).equal(dense.generate(ids, **options))
    assert len(captures) == 1
