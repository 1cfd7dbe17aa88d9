"""What holds for every registered method."""

import copy
from functools import cache

import pytest
import tiny
import torch
from generating import padded

import compress
from compress.formats.cache import Store
from compress.kernels.attention import Attention, Scoring
from compress.kernels.cpu.attention import NativeAttention
from compress.kv import CACHE_METHODS, CachePolicy
from compress.kv.methods.rotated import Int4
from compress.kv.pages import new_pages
from compress.runtime.hf import accelerate_generate, why_not_native

METHODS = [method for method in CACHE_METHODS.usable()[0] if "compress." in method.__module__]
POLICIES = [method.name for method in METHODS if issubclass(method, CachePolicy)]
QUANTIZERS = [method.name for method in METHODS if method.name not in POLICIES]
SPECS = [*QUANTIZERS, *(f"int4:window=8+{name}:budget=0.5,window=8" for name in POLICIES)]
# Of the logits, by the bits that a value has. Random weights make attention far from robust.
ERRORS = {"16bit": 0.002, "int8": 0.01, "fp8": 0.04, "int4": 0.12, "turboquant": 0.12}

pytestmark = pytest.mark.usefixtures("_no_gradients")


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


@cache
def model():
    made = tiny.model(hidden_size=128, head_dim=32)
    accelerate_generate(made)
    return made


@cache
def factory(spec):
    return compress.make_cache(
        model(), spec, calib=tiny.texts(), tokenizer=tiny.tokenizer()
    ).factory


def decode(ids, past, prompt, mask=None):
    """The logits after each token from the prompt's last on."""
    mask = torch.ones_like(ids) if mask is None else mask
    positions, start, logits = (mask.cumsum(1) - 1).clamp(min=0), past.get_seq_length(), []
    for stop in range(prompt, ids.shape[1] + 1):
        given = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop]}
        logits.append(model()(ids[:, start:stop], cache=past, **given).logits[:, -1])
        start = stop
    return torch.stack(logits, dim=1)


@pytest.mark.parametrize("spec", QUANTIZERS)
def test_decoding_reads_the_packed_cache(spec):
    ids = tiny.ids(2, 140)
    found, exact = decode(ids, factory(spec).new_cache(), 100), tiny.logits(model(), ids)[:, 99:]
    assert tiny.relative_error(found[:, 0], exact[:, 0]) < 0.002  # A prompt attends exactly.
    assert 1e-5 < tiny.relative_error(found[:, 1:], exact[:, 1:]) < ERRORS.get(spec, 0.6)


@pytest.mark.parametrize("spec", [spec for spec in SPECS if "xquant" not in spec])
def test_the_kernel_is_the_reference(spec, isa, monkeypatch):
    past = factory(spec).new_cache()
    ids = tiny.ids(2, 210)
    model()(ids[:, :180], cache=past)
    for tokens in (1, 30):
        found = model()(ids[:, -tokens:], cache=copy.deepcopy(past)).logits
        with monkeypatch.context() as patch:
            patch.setattr("compress.kv.state.prepare_attention", Attention)
            expected = model()(ids[:, -tokens:], cache=copy.deepcopy(past)).logits
        assert tiny.relative_error(found, expected) < 1e-3


@pytest.mark.parametrize(("width", "tokens"), [(64, 1), (128, 1), (64, 20)])
def test_four_bit_rows_of_whole_vectors_are_read_as_the_reference_reads_them(width, tokens, isa):
    draw = torch.Generator().manual_seed(0)
    rows, quantizer = torch.randn(2, 2, 203, width, generator=draw).half(), Int4()
    exact, pages = rows.new_zeros(2, 2, tokens, width), new_pages(rows, 0, quantizer, {})
    q, k, v = 3 * torch.randn(3, tokens, 2, width, generator=draw)
    found, expected = (
        kernel(Store(exact.clone(), pages, 203))(q, k / 9, v, 203, Scoring(width**-0.5))
        for kernel in (NativeAttention, Attention)
    )
    assert tiny.relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("spec", SPECS)
def test_a_padded_batch_is_its_single_runs(spec):
    ids, mask = padded([3 + 40, 80 + 40])
    together = decode(ids, factory(spec).new_cache(), 80, mask)
    for row, prompt in enumerate((3, 80)):
        alone = decode(ids[row : row + 1, 80 - prompt :], factory(spec).new_cache(), prompt)
        assert tiny.relative_error(together[row], alone[0]) < 0.02


@pytest.mark.parametrize("spec", SPECS)
def test_the_native_step_is_the_modules(spec):
    ids, mask = padded([30, 90])
    options = {"attention_mask": mask, "max_new_tokens": 30, "min_new_tokens": 30}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    found = model().generate(ids, cache=factory(spec).new_cache(), **options)
    mask = torch.nn.functional.pad(mask, (0, 29), value=1)
    expected = decode(found.sequences[:, :-1], factory(spec).new_cache(), 90, mask)
    assert why_not_native(model()) is None
    assert tiny.relative_error(torch.stack(found.logits, dim=1), expected) < 0.02


@pytest.mark.parametrize("spec", SPECS)
def test_beams_and_a_crop_across_the_packed_edge(spec):
    ids, past = tiny.ids(3, 130), factory(spec).new_cache()
    decode(ids[:, :120], past, 118)
    alone = copy.deepcopy(past)
    past.reorder_cache(torch.tensor([2, 2, 0]))
    alone.batch_select_indices(torch.tensor([2]))
    for each in (past, alone):
        each.crop(0)
        each.crop(-45)
    assert past.get_seq_length() == 75
    found, expected = decode(ids[[2, 2, 0], :85], past, 76), decode(ids[2:, :85], alone, 76)
    assert tiny.relative_error(found[1], expected[0]) < 0.02
    if spec in ERRORS:
        exact = tiny.logits(model(), ids[[2, 2, 0], :85])[:, 75:]
        assert tiny.relative_error(found, exact) < 1.5 * ERRORS[spec]


@pytest.mark.parametrize("spec", QUANTIZERS)
def test_the_window_stays_bounded_and_every_byte_is_counted(spec):
    past = factory(f"{spec}:window=32").new_cache()
    model().generate(tiny.ids(1, 5), min_new_tokens=300, max_new_tokens=300, cache=past)
    stores = [state.store for state in past.rows[0].layers]
    assert {store.exact.shape[2] for store in stores} == {32 + 32}
    assert all(304 - 64 < store.packed <= 304 - 32 for store in stores)
    pages = [page for store in stores for page in store.pages]
    rows = [rows for page in pages for rows in (page.keys, page.values)]
    packed = sum(x.nbytes for r in rows for name, x in r.tensors().items() if name != "levels")
    others = [*(page.places for page in pages), *(store.queries for store in stores)]
    packed += sum(x.nbytes for x in others if x is not None)
    tables = sum(x.nbytes for layer in past.layers for x in layer.plan.tables.values())
    assert 0 <= past.nbytes - packed - sum(store.exact.nbytes for store in stores) <= tables + 1024


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("quantizer", ["16bit", "kivi"])
def test_a_budget_is_kept_with_the_true_positions(policy, quantizer):
    past = factory(f"{quantizer}+{policy}:budget=60").new_cache()
    model()(tiny.ids(1, 400), cache=past)
    assert past.get_seq_length() == 400
    for layer in past.rows[0].layers:
        pages = layer.store.pages
        assert 55 <= sum(page.starts[-1] for page in pages) / 2 + layer.exact_rows.shape[2] <= 60
        if policy != "gemfilter":
            tokens = torch.cat([page.tokens()[page.heads() == 0] for page in pages]).tolist()
            assert len(set(tokens)) == len(tokens)
            assert {0, 1, 2, 3, *range(368, layer.store.packed)} <= set(tokens)


@pytest.mark.parametrize("spec", QUANTIZERS)
def test_the_estimate_of_a_tokens_bytes_is_close_and_not_low(spec):
    def nbytes(tokens):
        cache = factory(spec).new_cache()
        model()(tiny.ids(1, tokens), cache=cache)
        return cache.nbytes

    found, estimate = (nbytes(404) - nbytes(148)) / 256, factory(spec).bytes_per_token()
    assert found <= estimate
    assert estimate < 1.5 * found or "xquant" in spec
