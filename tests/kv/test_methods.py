"""What each method's paper, or our departure from it, promises."""

import pytest
import tiny
import torch
from weights import random_matrix

import compress
from compress.kv import Spec
from compress.kv.methods import turboquant
from compress.kv.pages import new_pages
from compress.kv.registry import CachedTokens

WIDTH = 64


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def decoded_keys(spec, keys, tables=None):
    rows, _ = Spec.parse(spec).quantizer.encode(keys[None], keys[None], tables or {})
    return rows.decode(torch.zeros(len(keys), dtype=torch.long))


def through(model, spec, ids, steps=8):
    """The logits of the last few tokens, each decoded through the cache, and that cache."""
    past = compress.make_cache(model, spec, calib=tiny.texts(), tokenizer=tiny.tokenizer())
    model(ids[:, :-steps], cache=past)
    return torch.cat([model(x, cache=past).logits for x in ids[:, -steps:].split(1, 1)], 1), past


@pytest.mark.parametrize(
    ("options", "slope"), [("unbiased=false", 0.89), ("sketch=true", 1), ("unbiased=true", 1)]
)
def test_turboquants_scores_are_unbiased_unless_it_minimises_the_error(options, slope):
    keys = random_matrix(8192, WIDTH)
    queries = keys + random_matrix(8192, WIDTH, seed=1)
    found = (decoded_keys(f"turboquant:bits=2,{options}", keys) * queries).sum(1)
    assert float(found.mean() / (keys * queries).sum(1).mean()) == pytest.approx(slope, abs=0.015)


def test_a_sketched_key_is_right_in_the_mean_over_projections(monkeypatch):
    key, draws = random_matrix(1, WIDTH), []
    for seed in range(400):
        matrix = random_matrix(WIDTH, WIDTH, seed + 1)
        monkeypatch.setattr(turboquant, "projection", lambda *_, matrix=matrix: matrix)
        draws.append(decoded_keys("turboquant:bits=2,sketch=true", key))
    assert tiny.relative_error(draws[0], key) > 0.5
    assert tiny.relative_error(torch.stack(draws).mean(0), key) < 0.06


def test_the_sketch_is_counted_and_survives_eviction():
    model, ids = tiny.model(head_dim=32), tiny.ids(1, 200)
    found, past = through(model, "turboquant:sketch=true+window:100", ids)
    expected, plain = through(model, "turboquant+window:100", ids)
    assert tiny.relative_error(found, expected) < 0.3
    assert plain.nbytes < past.nbytes < 1.05 * plain.nbytes


def test_turboesm_follows_keys_that_drift_from_their_calibration():
    sizes = torch.logspace(-1, 1, WIDTH)
    seen, later = (random_matrix(256, WIDTH, seed) * sizes + 4 * seed for seed in (0, 1))
    sample = CachedTokens(torch.arange(256)[None], seen[None], lambda: seen[None], seen, 256, 1.0)

    def error(spec):
        tables = Spec.parse(spec).quantizer.prepare([sample])
        turned = later @ tables["bases"][0, 0]
        return tiny.relative_error(decoded_keys(spec, turned, tables), turned)

    assert error("turboesm") < 0.7 * error("turboesm:stretch=false")


def test_zipvl_with_all_the_mass_is_the_four_bit_cache():
    model, ids = tiny.model(head_dim=32), tiny.ids(2, 200)
    assert torch.equal(through(model, "zipvl:1", ids)[0], through(model, "int4", ids)[0])


def test_zipvl_keeps_every_token_once_and_the_attended_ones_in_four_bits():
    _, past = through(tiny.model(head_dim=32), "zipvl:0.5", tiny.ids(1, 200), steps=1)
    state = past.rows[0].layers[0]
    attention = state.cached_tokens()[1].attention(32).sum(0)
    tokens = {bits: [] for bits in (0, 2, 4)}
    for page in state.store.pages:
        tokens[page.keys.bits] += page.tokens()[page.heads() == 0].tolist()
    assert sorted(tokens[0] + tokens[2] + tokens[4]) == list(range(state.store.packed))
    assert attention[tokens[4]].mean() > 1.05 * attention[tokens[2]].mean()


def test_keys_of_full_rank_are_exact_and_a_tolerance_saves_bytes():
    model, ids = tiny.model(head_dim=32), tiny.ids(1, 200)
    (exact, whole), (_, cut) = (through(model, f"lowrank:{bound}", ids) for bound in (0, 6))
    assert tiny.relative_error(exact, tiny.logits(model, ids)[:, -8:]) < 0.002
    assert cut.nbytes < 0.9 * whole.nbytes


def test_each_page_takes_the_least_rank_within_the_bound():
    method, keys = Spec.parse("lowrank:tolerance=1,sinks=0").quantizer, random_matrix(256, WIDTH)
    keys[:128, 5:] *= 0.01
    keys[128:, 20:] *= 0.01
    x = keys.expand(2, 1, -1, -1).half()
    pages = new_pages(x, 0, method, {"queries": torch.tensor([2.0])})
    assert [(page.keys.codes.shape[1] - WIDTH // 8) // 2 for page in pages] == [5, 20]


def test_a_policy_that_reads_queries_waits_for_the_end_of_the_prompt(monkeypatch):
    model, ids = tiny.model(num_hidden_layers=1), tiny.ids(1, 256)

    def kept():
        past = compress.make_cache(model, "snapkv:60")
        model(ids, cache=past)
        return torch.cat([page.tokens() for page in past.rows[0].layers[0].store.pages]).sort()[0]

    at_once = kept()
    monkeypatch.setattr("compress.kv.forward.CHUNK_TOKENS", 64)
    assert kept().equal(at_once)


@pytest.mark.parametrize(("reach", "is_whole"), [(0, False), (3, True)])
def test_merging_spares_the_neighbours_of_an_attended_token(reach, is_whole):
    keys = random_matrix(400, WIDTH)[None]
    keys[0, 198:203, 0] = torch.tensor([-5.0, -5, 5, -5, -5])
    queries = torch.eye(WIDTH)[0].expand(1, 1, 32, -1)  # They look at the first channel alone.
    cached = CachedTokens(torch.arange(400)[None], keys, lambda: keys, queries, 400, 1.0)
    policy = Spec.parse(f"kvmerger:budget=50,reach={reach}").policy
    assert bool(policy.select(cached, 50, {}).kept[0, 198:203].all()) == is_whole
