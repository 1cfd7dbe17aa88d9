import copy
import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from generating import assert_same, both, by_modules, padded
from transformers import DynamicCache, StoppingCriteria, pipeline

from compress import CompressError
from compress.kernels.cpu import native
from compress.runtime.state import DenseKV


class EndsInAMultipleOfFive(StoppingCriteria):
    def __call__(self, ids, scores):
        return ids[:, -1] % 5 == 0


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


OPTIONS = {
    "sampling": {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9},
    "several samples": {"do_sample": True, "num_return_sequences": 3},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 5},
    "own processor": {"logits_processor": [lambda ids, scores: scores.roll(ids.shape[1], 1)]},
    "own criterion": {"stopping_criteria": [EndsInAMultipleOfFive()]},
    "many ends": {"eos_token_id": list(range(60))},
    "stop strings": {"stop_strings": list("abcdefgh"), "tokenizer": tiny.tokenizer()},
    "beams": {"num_beams": 3},
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static"},
    "hidden states": {"output_hidden_states": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_give_what_the_modules_give(model, name):
    ids, mask = padded([3, 24])
    found, expected = both(model, ids, attention_mask=mask, output_scores=True, **OPTIONS[name])
    assert_same(found, expected)
    assert found.keys() == expected.keys()
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text", "granitemoehybrid"])
def test_beams_reorder_every_kind_of_state(family, native_model):
    ids, mask = padded([3, 24])
    assert_same(*both(native_model(family), ids, attention_mask=mask, num_beams=3))


def without_blocks(call):
    def checked(module, *args, **kwargs):
        assert "DecoderLayer" not in type(module).__name__
        return call(module, *args, **kwargs)

    return checked


def test_no_module_runs(packed, checkpoint, monkeypatch):
    generate = pipeline("text-generation", checkpoint, max_new_tokens=3)
    packed.generate(tiny.ids(), max_new_tokens=1)
    monkeypatch.setattr(torch.nn.Module, "_call_impl", without_blocks(torch.nn.Module._call_impl))
    assert packed.generate(tiny.ids(), max_new_tokens=3, num_beams=2).shape == (2, 27)
    assert generate("Hello")[0]["generated_text"].startswith("Hello")


def test_streamers_and_embeddings(model):
    ours, theirs = Recorder(), Recorder()
    model.generate(tiny.ids(1), max_new_tokens=5, streamer=ours)
    by_modules(model, tiny.ids(1), max_new_tokens=5, streamer=theirs)
    assert ours == theirs
    assert_same(*both(model, None, inputs_embeds=model.model.embed_tokens(tiny.ids()).detach()))


@pytest.mark.parametrize(
    "family", ["llama", "gemma4_text", "qwen3_5_text", "nemotron_h", "deepseek_v3"]
)
def test_a_cache_passes_between_turns_and_paths(family, native_model):
    model = native_model(family)
    options = {"max_new_tokens": 6, "eos_token_id": None}
    cache, ids = DynamicCache(config=model.config), tiny.ids(1, 10)
    for turn, path in enumerate([by_modules, None, None, by_modules, None]):
        ids = torch.cat([ids, tiny.ids(1, 5, seed=turn)], dim=1)
        expected = by_modules(model, ids, **options)
        generate = (lambda *a, **k: by_modules(model, *a, **k)) if path else model.generate
        ids = generate(ids, past_key_values=cache, **options)
        assert torch.equal(ids, expected)
        assert cache.get_seq_length() == ids.shape[1] - 1


def test_copies_of_a_cache_are_apart(model):
    prefix, cache = tiny.ids(1, 10), DynamicCache()
    model.generate(prefix, past_key_values=cache, max_new_tokens=1)
    for seed in (2, 3):
        ids = torch.cat([prefix, tiny.ids(1, 4, seed)], dim=1)
        found = model.generate(ids, past_key_values=copy.deepcopy(cache), max_new_tokens=4)
        assert torch.equal(found, by_modules(model, ids, max_new_tokens=4))


@pytest.mark.parametrize("drafter", ["itself", "another", "lookup"])
def test_drafts_do_not_change_greedy_output(packed, native_model, drafter):
    options = {"max_new_tokens": 30, "eos_token_id": None}
    drafting = {
        "itself": {"assistant_model": copy.deepcopy(packed)},
        "another": {"assistant_model": native_model(seed=1)},
        "lookup": {"prompt_lookup_num_tokens": 4},
    }[drafter]
    expected = packed.generate(tiny.ids(1), **options)
    assert torch.equal(packed.generate(tiny.ids(1), **options, **drafting), expected)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_batch_with_padding_between_its_turns(family, native_model):
    model, (ids, mask) = native_model(family), padded([5, 12])
    options = {"max_new_tokens": 4, "eos_token_id": None}
    ids = model.generate(ids, attention_mask=mask, cache=(cache := DynamicCache()), **options)
    turn, turn_mask = padded([7, 2])
    ids = torch.cat([ids, turn], dim=1)
    options["attention_mask"] = torch.cat([mask, torch.ones(2, 4).long(), turn_mask], dim=1)
    expected = by_modules(model, ids, **options)
    assert torch.equal(model.generate(ids, cache=cache, **options), expected)
    assert cache.get_seq_length() == expected.shape[1] - 1


def test_threads_that_generate_at_once(packed):
    def generate(seed):
        return packed.generate(tiny.ids(1, 5 + 9 * seed, seed), max_new_tokens=20).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(generate, range(6))) == [generate(seed) for seed in range(6)]


@pytest.mark.parametrize("drafted", [False, True])
def test_the_cache_is_freed_as_generate_returns(packed, drafted):
    def count_caches():
        return sum(type(each) is DenseKV for each in gc.get_objects())

    gc.collect()
    before = count_caches()
    gc.disable()
    try:
        drafter = packed if drafted else None
        packed.generate(tiny.ids(1, 9), max_new_tokens=5, assistant_model=drafter)
        assert count_caches() == before
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_generating_after_a_fork(packed):
    torch.set_num_threads(torch.get_num_threads())  # Now torch shares out even small operators.
    expected = packed.generate(tiny.ids(1, 9), max_new_tokens=5).tolist()
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            os._exit(packed.generate(tiny.ids(1, 9), max_new_tokens=5).tolist() != expected)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_leaves_the_model_usable(packed):
    expected = packed.generate(tiny.ids(), max_new_tokens=4)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        packed.generate(tiny.ids(), max_new_tokens=100_000, eos_token_id=None)
    assert torch.equal(packed.generate(tiny.ids(), max_new_tokens=4), expected)


def test_threads_sleep_when_idle(packed):
    packed.generate(tiny.ids(), max_new_tokens=4)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 1 << 20),
    ],
)
def test_the_containers_quota(files, cpus, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert native.cpu_quota(str(tmp_path)) == cpus


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (torch.tensor([[5, tiny.VOCABULARY]]), IndexError, "out of range"),
        (torch.tensor([[-1, 5]]), IndexError, "out of range"),
        (torch.tensor([5, 6]), CompressError, "shape"),
        (torch.ones(1, 4), CompressError, "token ids"),
        (tiny.ids(1, 513), CompressError, "context 512"),
    ],
)
def test_a_bad_prompt_is_an_error(packed, ids, error, message):
    with pytest.raises(error, match=message):
        packed.generate(ids, max_new_tokens=2)
    strided = tiny.ids(2, 8).int()[:, ::2]
    assert_same(*both(packed, strided, max_new_tokens=2), tolerance=0.01)


def test_a_cache_of_another_batch_is_an_error(packed):
    packed.generate(tiny.ids(2, 4), max_new_tokens=1, past_key_values=(cache := DynamicCache()))
    with pytest.raises(CompressError, match="another model or batch"):
        packed.generate(tiny.ids(1, 9), max_new_tokens=1, past_key_values=cache)
