"""Speculative decoding, on a clock that only steps move."""

import copy
import json

import pytest
import tiny
import torch
from generating import alone, assert_identical, request
from safetensors.torch import load_file, save_file
from transformers import DynamicCache
from transformers.modeling_layers import MtpModel

import compress
from compress.checkpoint.draft_head import load_draft_head
from compress.models.source import hub
from compress.runtime import speculative
from compress.runtime.batch import Entry
from compress.runtime.drafters import DraftModel, PromptLookup
from compress.runtime.eager import EagerBackend
from compress.runtime.hf import engine_of
from compress.runtime.scheduler import Scheduler
from compress.runtime.speculative import Speculation

PROMPT = tiny.ids(1, 37)[0].tolist()


class Clock:
    def __init__(self, monkeypatch):
        self.now, self._patch = 0.0, monkeypatch.setattr
        self._patch(speculative, "perf_counter", lambda: self.now)

    def charge(self, backend, step, token):
        """A step costs `step`, and `token` more for each token after its first."""
        run = backend.step

        def charged(batch):
            self.now += step + token * (len(batch[0].tokens) - 1) * bool(batch[0].sequence.length)
            return run(batch)

        self._patch(backend, "step", charged)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def speculated(backend, draft, tokens):
    made = request(backend, PROMPT, tokens)
    made.proposer = Speculation(backend, draft).proposer(made.sequences[0])
    Scheduler(backend).run(made)
    return made


def sure_of_itself(model):
    model.model.norm.weight.data.mul_(20).add_(20 + 0.5 * torch.randn(64))
    return model


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        *(("gemma3_text", kind) for kind in ("native", "eager", "int8:step=8")),
        ("qwen3_5_text", "native"),
    ],
)
def test_a_good_draft_saves_time_and_changes_no_token(family, kind, native_model, clock):
    model, small = native_model(family), sure_of_itself(native_model(family))
    engine, draft = engine_of(model), engine_of(small).backend()
    backend = {"native": engine.backend(), "eager": EagerBackend(model, True)}.get(kind)
    backend = backend or engine.backend(compress.make_cache(model, kind).factory)
    expected = alone(backend, PROMPT, 60)
    clock.charge(backend, 1, 0.1), clock.charge(draft, 0.1, 0.02)
    found = speculated(backend, DraftModel(draft), 60)
    assert_identical(found, expected, 0 if kind == "native" else 1e-3)
    assert clock.now < 45


@pytest.mark.parametrize(
    ("seed", "guess", "check"), [(1, 0.1, 0.1), (0, 1.5, 0.1), (0, 0.1, 1.5)], ids=str
)
def test_a_wrong_or_dear_draft_costs_little(seed, guess, check, model, native_model, clock):
    small = sure_of_itself(native_model(seed=seed, tie_word_embeddings=False))
    backend, draft = engine_of(model).backend(), engine_of(small).backend()
    clock.charge(backend, 1, check), clock.charge(draft, guess, 0.02)
    speculated(backend, DraftModel(draft), 400)
    assert clock.now < 400 / 0.97


def test_a_look_up_goes_on_from_the_latest_match_and_trusts_a_longer_one():
    lookup, text = PromptLookup(), [1, 2, 3, 4, 5, 9, 3, 6]
    assert not list(lookup(text))
    weak = list(lookup([*text, 3]))
    strong = list(lookup([*text, 3, 1, 2, 3]))
    assert ([guess.token for guess in weak], strong[0].token) == ([6, 3], 4)
    assert weak[0].confidence < strong[0].confidence < strong[1].confidence


@pytest.mark.parametrize("way", ["greedy", "sampled", "looked up"])
def test_generate_saves_time_and_leaves_the_same_tokens_and_cache(way, packed, clock):
    packed.model.norm.weight.data.mul_(20)  # A drafter guesses further when it is sure.
    drafting = {"assistant_model": copy.deepcopy(packed)}
    drafting = {"prompt_lookup_num_tokens": 4} if way == "looked up" else drafting
    options = {"max_new_tokens": 150, "eos_token_id": None, "return_dict_in_generate": True}
    clock.charge(engine_of(packed).native(), 1, 0.1)
    outputs = []
    for more in ({}, drafting):
        torch.manual_seed(0)
        clock.now = 0
        outputs.append(packed.generate(tiny.ids(1), do_sample=way == "sampled", **options, **more))
    assert clock.now < 100
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert torch.equal(*(output["cache"].layers[1].keys for output in outputs))


def with_head(folder, family, names):
    """Saves a model of two blocks, whose head is the third block of a deeper one."""
    kinds = {"layer_types": ["linear_attention", *2 * ["full_attention"]]}
    deeper = tiny.model(family, num_hidden_layers=3, **(kinds if "qwen" in family else {}))
    tensors = load_file(tiny.save(folder / "deeper", deeper) / "model.safetensors")
    *own, block = names
    head = {block + name[15:]: x for name, x in tensors.items() if "layers.2." in name}
    head |= {f"{name}.weight": 1 + 0.1 * torch.randn(64) for name in own[:3]}
    head[f"{own[3]}.weight"] = 0.1 * torch.randn(64, 128)
    file = tiny.save(folder / "model", tiny.model(family)) / "model.safetensors"
    save_file(load_file(file) | head, file, {"format": "pt"})
    return file.parent


AFTER_THE_LAST = [
    f"model.layers.2.{x}" for x in ("enorm", "hnorm", "shared_head.norm", "eh_proj", "")
]
NAMED = [
    f"mtp.{x}" for x in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc", "layers.0.")
]


@torch.no_grad()
def test_a_draft_head_guesses_what_transformers_own_does(tmp_path, monkeypatch):
    folder = with_head(tmp_path, "glm4_moe", AFTER_THE_LAST)
    model = type(tiny.model("glm4_moe")).from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = {r"model\.layers\.2.*"}
    theirs, backend = MtpModel.from_pretrained(model).eval(), engine_of(model).backend()
    (sequence,) = backend.new_sequences([[]])
    drafter = load_draft_head(hub.locate(folder), model).drafter(backend, sequence)
    for length in (30, 33):  # The second time, it has its own wrong guesses to take back.
        backend.step([Entry(sequence, [*PROMPT[sequence.length : length - 1], 5], guesses=1)])
        sequence.rewind(length - 1)
        guesses = drafter(PROMPT[:length])
        found, _ = next(guesses), next(guesses)
        ids = torch.tensor([PROMPT[:length]])
        hidden, positions = model.model(ids[:, :-1])[0], torch.arange(length - 1)[None]
        last = theirs.forward_layer(0, hidden, positions, DynamicCache(), input_ids=ids[:, 1:])
        chance, token = model.lm_head(last[0, -1]).softmax(0).max(0)
        assert found == (int(token), pytest.approx(float(chance), rel=1e-4))


def test_the_command_drafts_with_a_checkpoints_head_or_by_look_up(cli, tmp_path, out, checkpoint):
    compress.run(with_head(tmp_path, "qwen3_5_text", NAMED), out, effort="fast")
    command = ["generate", out, "Hello", "--max-new-tokens", 20, "--temperature", 0, "--json"]
    expected = json.loads(cli(*command)[1])
    for draft in (["mtp"], ["Lookup"], [out, "--draft-device", "cpu"]):
        assert json.loads(cli(*command, "--draft", *draft)[1]) == expected
    assert (
        "no multi-token-prediction head" in cli("generate", checkpoint, "Hi", "--draft", "mtp")[2]
    )
    assert "name one with --draft" in cli(*command, "--draft-device", "cpu")[2]
