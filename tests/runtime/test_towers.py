"""The language model inside a vision-language model, on the native step."""

import pytest
import tiny
import torch
import transformers
from generating import assert_same, both, by_modules

import compress
from compress.arch.families.registry import WITH_TOWERS
from compress.models.trace.block_call import Recorder
from compress.models.trace.structure import find_structure
from compress.runtime.hf import accelerate_generate, engine_of, why_not_native
from compress.runtime.scheduler import Request, Scheduler
from compress.runtime.with_media import backend_with_media

IMAGE, START = 270, 269
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}
SQUARE = SMALL | {"image_size": 16, "patch_size": 4}
QWEN = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
QWEN |= {"out_hidden_size": 64, "deepstack_visual_indexes": [0], "fullatt_block_indexes": [0]}
M_ROPE = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}


def qwen(**text):
    settings = {"vision_config": QWEN, "vision_start_token_id": START}
    inputs = {"pixel_values": (24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    return text | M_ROPE, settings, 6, inputs, "mm_token_type_ids"


def gemma4(**text):
    tower = SMALL | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2}
    places = torch.cartesian_prod(torch.arange(9), torch.arange(12))[None]
    inputs = {"pixel_values": (1, 108, 12), "image_position_ids": places}
    return (
        tiny.SETTINGS["gemma4_text"] | text,
        {"vision_config": tower},
        12,
        inputs,
        "mm_token_type_ids",
    )


# The language model, the other settings, an image's tokens, its inputs, and what marks its tokens.
CASES = {
    "qwen3_5": qwen(**tiny.DELTA_NET),
    "qwen3_5_moe": qwen(**tiny.SETTINGS["qwen3_5_moe_text"]),
    "qwen3_vl": qwen(),
    "qwen3_vl_moe": qwen(**tiny.EXPERTS),
    "qwen2_5_vl": qwen(),
    "gemma4": gemma4(),
    "gemma4 bidirectional": gemma4(use_bidirectional_attention="vision"),
    "gemma3": (
        tiny.SETTINGS["gemma3_text"],
        {"vision_config": SQUARE, "mm_tokens_per_image": 16},
        *(16, {"pixel_values": (1, 3, 16, 16)}, "token_type_ids"),
    ),
    "llava": ({}, {"vision_config": SQUARE}, 16, {"pixel_values": (1, 3, 16, 16)}, None),
    "mistral3": (
        {"head_dim": 16},
        {"vision_config": SQUARE | {"head_dim": 16}},
        *(4, {"pixel_values": (1, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]])}, None),
    ),
}


def model_and_prompt(case):
    text, settings, count, inputs, marks = CASES[case]
    settings = {name: dict(x) if isinstance(x, dict) else x for name, x in settings.items()}
    config = transformers.AutoConfig.for_model(
        case.split()[0], text_config=tiny.COMMON | text, image_token_id=IMAGE, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "projector" in name:  # Gemma 3's starts as zeros.
            parameter.data.normal_(std=0.2)
    accelerate_generate(model)
    assert why_not_native(model) is None
    ids = torch.cat([tiny.ids(1, 9), torch.tensor([[START] + count * [IMAGE]]), tiny.ids(1, 5)], 1)
    media = {name: torch.randn(x) if isinstance(x, tuple) else x for name, x in inputs.items()}
    return model, ids, media | ({marks: (ids == IMAGE).long()} if marks else {})


def test_every_listed_model_is_among_the_cases():
    assert {case.split()[0] for case in CASES} == WITH_TOWERS


@pytest.mark.parametrize("case", ["qwen3_vl", "qwen3_5", "gemma3"])
@torch.no_grad()
def test_recorded_blocks_give_what_the_model_gives_for_an_image(case):
    model, ids, media = model_and_prompt(case)
    names, batch = find_structure(model).blocks, {"input_ids": ids} | media
    record = Recorder(model, names)
    hidden, calls = record(batch)
    for name, call in zip(names, calls, strict=True):
        hidden = call(model.get_submodule(name), hidden)
    found = model.lm_head(record.input_of("lm_head", batch, hidden))
    assert tiny.relative_error(found, model(**batch).logits[0]) < 1e-4


@pytest.mark.parametrize("case", CASES)
def test_an_image_and_its_reply_run_no_block_of_the_language_model(case, monkeypatch, caplog):
    model, ids, media = model_and_prompt(case)
    assert_same(*both(model, ids[:, :9], max_new_tokens=2))
    found, expected = both(model, ids, max_new_tokens=4, **media)
    assert_same(found, expected)

    call, blocks = torch.nn.Module._call_impl, set(model.get_decoder().layers)

    def checked(module, *args, **kwargs):
        assert module not in blocks
        return call(module, *args, **kwargs)

    monkeypatch.setattr(torch.nn.Module, "_call_impl", checked)
    assert model.generate(ids, max_new_tokens=4, **media).equal(expected.sequences)
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize("case", ["qwen3_5", "gemma3"])
def test_a_padded_batch_with_images_and_beams(case):
    model, ids, media = model_and_prompt(case)
    ids, media = ids.repeat(2, 1), {name: torch.cat([x, x]) for name, x in media.items()}
    (mask := torch.ones_like(ids))[0, :4] = 0
    for beams in (1, 2):
        assert_same(*both(model, ids, attention_mask=mask, num_beams=beams, **media))


@pytest.mark.parametrize("case", ["qwen3_5", "gemma3"])
def test_a_quantized_cache_and_a_request_with_an_image(case):
    model, ids, media = model_and_prompt(case)
    options = {"max_new_tokens": 6, "eos_token_id": None} | media
    expected = by_modules(model, ids, **options)
    assert model.generate(ids, cache=compress.make_cache(model, "int8"), **options).equal(expected)

    def greedy(logits):
        greedy.finished = len(sequence.tokens) + 1 == expected.shape[1]
        return logits.argmax(-1).tolist()

    engine, greedy.finished = engine_of(model), False
    backend = backend_with_media(engine, engine.backend(), media)
    (sequence,) = backend.new_sequences(ids.tolist())
    Scheduler(engine.backend()).run(Request([sequence], greedy, backend=backend))
    assert sequence.tokens == expected[0].tolist()
