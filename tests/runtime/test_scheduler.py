"""The engine by itself: ragged batches, chunked prompts, prefixes and speculation."""

import pytest
import tiny
import torch
from generating import alone, assert_identical, by_modules, request

import compress
from compress.runtime.batch import Entry
from compress.runtime.eager import EagerBackend
from compress.runtime.hf import engine_of
from compress.runtime.scheduler import Scheduler

PROMPTS = [tiny.ids(1, length, seed=length)[0].tolist() for length in (230, 1, 37, 2, 90)]
STATEFUL = ["gemma4_text", "qwen3_next", "lfm2", "nemotron_h", "deepseek_v3"]


def together(backend, tokens=6, parallel=4):
    """Each request arrives a step after the last, and they finish at different times."""
    scheduler, requests = Scheduler(backend, parallel), []
    for index, prompt in enumerate(PROMPTS):
        requests.append(request(backend, prompt, tokens + index))
        scheduler.add(requests[-1])
        scheduler.step()
    while not all(each.sampler.finished for each in requests):
        scheduler.step()
        assert len(scheduler.running) <= parallel
    return requests


def assert_batches_change_nothing(backend, tokens=6, tolerance=0):
    for index, (found, prompt) in enumerate(zip(together(backend, tokens), PROMPTS, strict=True)):
        assert_identical(found, alone(backend, prompt, tokens + index), tolerance)


@pytest.mark.parametrize("family", ["llama", "olmo2", "qwen3_moe", "glm4_moe", *STATEFUL])
def test_a_sequence_has_the_same_logits_alone_and_in_a_batch(family, native_model, isa):
    assert_batches_change_nothing(engine_of(native_model(family)).backend())


@pytest.mark.parametrize(
    "options",
    [
        *({"scheme": name} for name in ("W4A16", "W8A8", "NVFP4", "NF4", "FP8_DYNAMIC", "Q6_K")),
        {"scheme": "W4A16", "rotate": True},
        {"prune": "unstructured:0.5"},
        {"decompose": "svd:0.3"},
        {"decompose": "tt:0.3"},
        {"entropy": True},
    ],
    ids=str,
)
def test_the_same_holds_for_compressed_weights(options, source, out):
    compress.run(source, out, **options, **tiny.calibration(samples=1, seq_len=64))
    assert_batches_change_nothing(engine_of(compress.load(out)).backend())


def test_two_of_four_differs_only_in_the_order_of_its_sums(source, out):
    compress.run(source, out, prune="2:4", effort="fast")
    assert_batches_change_nothing(engine_of(compress.load(out)).backend(), tolerance=1e-5)


@pytest.mark.parametrize("spec", ["int4:step=4", "int8+snapkv:40", "gemfilter:40", "xquant"])
def test_the_same_holds_for_quantized_caches(spec, model):
    factory = compress.make_cache(model, spec).factory
    backend = engine_of(model).backend(factory)
    assert_batches_change_nothing(backend, tokens=12)
    ids, options = torch.tensor(PROMPTS[:1]), {"max_new_tokens": 12, "eos_token_id": None}
    expected = model.generate(ids, cache=factory.new_cache(), **options)
    assert alone(backend, PROMPTS[0], 12).sequences[0].tokens == expected[0].tolist()


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_families_without_a_description_are_scheduled_eagerly(family, caplog):
    model = tiny.model(family)
    backend = engine_of(model).backend()
    assert "runs eagerly" in caplog.text
    for index, found in enumerate(together(backend)):
        options = {"max_new_tokens": 6 + index, "eos_token_id": None, "pad_token_id": 0}
        expected = by_modules(model, torch.tensor([PROMPTS[index]]), **options)
        assert found.sequences[0].tokens == expected[0].tolist()


def test_decoding_goes_on_while_a_long_prompt_is_read(model, monkeypatch):
    backend, sizes = engine_of(model).backend(), []
    step = backend.step
    monkeypatch.setattr(
        backend, "step", lambda batch: sizes.append([len(e.tokens) for e in batch]) or step(batch)
    )
    scheduler = Scheduler(backend, parallel=2)
    scheduler.add(request(backend, PROMPTS[3], 4))
    scheduler.step()
    scheduler.run(request(backend, PROMPTS[0], 2))
    assert sizes == [[2], [1, 192], [1, 38], [1, 1]]


def test_a_reused_prefix_changes_no_logit(packed):
    backend = engine_of(packed).backend()
    scheduler = Scheduler(backend, reuse_prefixes=True)
    scheduler.run(first := request(backend, PROMPTS[4]))
    turn = alone(backend, PROMPTS[4]).sequences[0].tokens + PROMPTS[2]
    scheduler.run(second := request(backend, turn))
    assert second.sequences[0].layers is first.sequences[0].layers
    assert torch.equal(*(torch.cat(r.sampler.logits) for r in (second, alone(backend, turn))))


@pytest.mark.parametrize("family", STATEFUL)
def test_layers_that_forget_go_back_to_their_marks(family, native_model):
    backend = engine_of(native_model(family)).backend()
    scheduler = Scheduler(backend, parallel=2, reuse_prefixes=True)
    system = PROMPTS[0][:40]
    # A second turn that lacks the first's last tokens, and then two questions after one opening.
    prompts = [PROMPTS[0], PROMPTS[0][:-3] + PROMPTS[4], system + PROMPTS[2], system + PROMPTS[4]]
    runs = [request(backend, prompt, 3) for prompt in prompts]
    for each, prompt in zip(runs, prompts, strict=True):
        scheduler.run(each)
        assert_identical(each, alone(backend, prompt, 3))
    reused = [each.prefix.reused for each in runs]
    assert reused[1] >= 222
    assert reused[3] == 40


def test_a_sliding_layer_keeps_only_its_window(native_model):
    model = native_model("gemma3_text", max_position_embeddings=2048)
    found = alone(engine_of(model).backend(), tiny.ids(1, 1000)[0].tolist(), 300)
    sliding, full = found.sequences[0].layers
    assert sliding.capacity < 500 < 1299 <= full.capacity
    expected = tiny.logits(model, torch.tensor([found.sequences[0].tokens[:-1]]))[0, -1]
    assert tiny.relative_error(found.sampler.logits[-1][0], expected) < 1e-4


@pytest.mark.parametrize("spec", [None, "int8:step=8"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_recurrent_state_takes_back_wrong_guesses(family, spec, native_model):
    model = native_model(family)
    backend = engine_of(model).backend(spec and compress.make_cache(model, spec).factory)
    expected = alone(backend, PROMPTS[2], 30)
    text, calls = expected.sequences[0].tokens, []

    def partly_right(tokens, most):
        calls.append(None)
        return [*text[len(tokens) :][: len(calls) % 4], 5, 6][:most]

    assert_identical(alone(backend, PROMPTS[2], 30, partly_right), expected)
    assert len(calls) < 20


def test_a_short_match_is_copied_and_leaves_a_long_prefix_cached(packed):
    backend = engine_of(packed).backend()
    scheduler = Scheduler(backend, reuse_prefixes=True)
    other = PROMPTS[0][:20] + PROMPTS[2]
    runs = [request(backend, prompt) for prompt in (PROMPTS[0], other, PROMPTS[0])]
    for each in runs:
        scheduler.run(each)
    assert [each.prefix.reused for each in runs] == [0, 20, 229]
    assert_identical(runs[1], alone(backend, other))
    assert_identical(runs[2], alone(backend, PROMPTS[0]))


def test_a_prompt_starts_from_one_that_is_still_running(packed):
    backend = engine_of(packed).backend()
    scheduler = Scheduler(backend, parallel=2, reuse_prefixes=True)
    scheduler.add(request(backend, PROMPTS[0], 20))
    scheduler.run(second := request(backend, PROMPTS[0]))
    assert second.prefix.reused == 192
    assert_identical(second, alone(backend, PROMPTS[0]))


@pytest.mark.parametrize(("spec", "exact"), [(None, 89), ("int4:step=4", 0)])
def test_only_a_request_that_need_not_repeat_reuses_inexact_states(spec, exact, model):
    backend = engine_of(model).backend(spec and compress.make_cache(model, spec).factory)
    scheduler = Scheduler(backend, parallel=2, reuse_prefixes=True)
    scheduler.run(first := request(backend, PROMPTS[4]))
    turn = first.sequences[0].tokens + PROMPTS[2]
    loose, strict = request(backend, turn), request(backend, turn)
    loose.is_repeatable = False
    scheduler.run(loose)
    scheduler.run(strict)
    assert (loose.prefix.reused, strict.prefix.reused) == (95, exact)
    assert_identical(strict, alone(backend, turn))


@pytest.mark.parametrize("kind", ["native", "eager", "int4:step=4"])
def test_requests_wait_for_memory_and_a_preempted_one_loses_nothing(kind, model):
    engine = engine_of(model)
    backend = {"native": engine.backend(), "eager": EagerBackend(model)}.get(kind)
    backend = backend or engine.backend(compress.make_cache(model, kind).factory)
    scheduler = Scheduler(backend, parallel=4, reuse_prefixes=True, capacity=150)
    prompts = [PROMPTS[4], PROMPTS[2], PROMPTS[0][:50]]
    requests = [request(backend, prompt, 24) for prompt in prompts]
    for each in requests:
        scheduler.add(each)
    scheduler.step()
    assert list(scheduler.waiting) == requests[2:]
    while scheduler.running or scheduler.waiting:
        scheduler.step()
        assert scheduler.held_tokens <= 150 + len(scheduler.running)
    assert requests[1].was_preempted
    for found, prompt in zip(requests, prompts, strict=True):
        assert_identical(found, alone(backend, prompt, 24))


def test_a_scorer_gets_the_logits_of_the_whole_prompt(model):
    backend, pieces = engine_of(model).backend(), {}
    scored = request(backend, PROMPTS[0], 3)
    scored.scorer = pieces.__setitem__
    Scheduler(backend).run(scored)
    assert list(pieces) == [0, 192]
    expected = tiny.logits(model, torch.tensor(PROMPTS[:1]))[0]
    assert tiny.relative_error(torch.cat(list(pieces.values())), expected) < 1e-4


def test_long_rope_rotates_a_text_afresh_as_it_grows_long(native_model):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = native_model("phi3", rope_parameters=rope, original_max_position_embeddings=40)
    found = alone(engine_of(model).backend(), PROMPTS[2], 8)
    expected = tiny.logits(model, torch.tensor([found.sequences[0].tokens[:-1]]))[0, -1]
    assert tiny.relative_error(found.sampler.logits[-1][0], expected) < 1e-4


def test_native_code_checks_what_it_is_given(packed, native_model):
    backend, other = engine_of(packed).backend(), engine_of(native_model("qwen3")).backend()
    with pytest.raises(ValueError, match="wrong shape"):
        backend.step([Entry(other.new_sequences([[]])[0], [1, 2])])
    (sequence,) = backend.new_sequences([[]])
    sequence.reserve(2)
    sequence.expect = sequence.reserve = lambda *tokens: None
    with pytest.raises(ValueError, match="no room"):
        backend.step([Entry(sequence, [1] * 9)])
