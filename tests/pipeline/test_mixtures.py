"""What calibration does for experts and routers."""

import pytest
import tiny
import torch
from weights import random_matrix

import compress
from compress.pipeline.layerwise.driver import Compressor
from compress.pipeline.layerwise.experts import RoutedInputs, share_tokens
from compress.pipeline.layerwise.sinks import emphasis_of, openings
from compress.solve import InputProcessing, Statistics
from compress.text.samples import draw_samples

TOKENS, COLUMNS = 512, 32
pytestmark = pytest.mark.usefixtures("exact_matmuls")


def routed(x, gates, lacking=None, emphasis=None):
    """The statistics of three experts, of which every token goes to the first two."""
    statistics = [Statistics(COLUMNS, x.device) for _ in range(3)]
    inputs = RoutedInputs({f"up.{e}": (InputProcessing(), s) for e, s in enumerate(statistics)})
    chosen = torch.tensor([0, 1]).expand(len(x), -1)
    inputs.note_routing(None, (x, chosen, torch.tensor(gates).expand(len(x), -1)), {})
    inputs.see("up.0", x)
    inputs.see("up.1", x)
    inputs.add(lacking, torch.ones(len(x), 1) if emphasis is None else emphasis)
    return statistics


def corrections(statistics):
    for each in statistics:
        each.finish()
    return [each.problem(torch.zeros(8, COLUMNS), 1.0).weight for each in statistics]


def test_a_token_counts_by_its_gate():
    heavy, light, unused = routed(random_matrix(TOKENS, COLUMNS), [0.75, 0.25])
    assert heavy.median() == pytest.approx(9 * light.median(), rel=1e-3)
    assert (heavy.tokens, light.tokens, unused.tokens) == (TOKENS, TOKENS, 0)


def test_each_samples_first_token_counts_for_several():
    hidden = torch.zeros(4, TOKENS // 4, COLUMNS)
    hidden[:, 0, 0] = hidden[:, 1, 1] = 1
    expert, *_ = routed(hidden.flatten(0, 1), [0.5, 0.5], emphasis=emphasis_of(hidden))
    first, second = expert.sums()[0].diagonal()[:2]
    assert first > 4 * second > 0


def test_openings_bring_many_first_tokens_unless_every_text_starts_alike():
    batches = list(torch.arange(64 * 512).view(-1, 2, 512))
    (batch,) = openings(batches)
    assert len(batch[:, 0].unique()) == 512
    assert batch.numel() <= 64 * 512 / 4
    assert batch[-1, 0] > 63 * 512
    assert openings([each.index_fill(1, torch.tensor(0), 7) for each in batches]) == []


@pytest.mark.parametrize(("family", "has_openings"), [("mixtral", True), ("llama", False)])
def test_only_a_mixture_is_calibrated_on_openings(family, has_openings, monkeypatch, tmp_path):
    real, lengths = Compressor.__init__, set()

    def note(self, model, plan, batches, *args):
        lengths.update(batch.shape[1] for batch in batches)
        real(self, model, plan, batches, *args)

    monkeypatch.setattr(Compressor, "__init__", note)
    options = {"tokenizer": tiny.tokenizer(), **tiny.calibration()}
    compress.run(tiny.model(family, num_hidden_layers=1), tmp_path / "out", **options)
    assert (4 in lengths) == has_openings


def test_experts_make_up_for_the_drift_once_and_a_sink_does_not_spoil_them():
    x, wanted = random_matrix(8 * TOKENS, COLUMNS), random_matrix(8, COLUMNS, 2)
    lacking = x @ wanted.T
    lacking[0] *= 1e4
    heavy, light, unused = corrections(routed(x, [0.75, 0.25], lacking))
    assert tiny.relative_error(0.75 * heavy + 0.25 * light, wanted) < 0.1
    assert not unused.any()


def test_an_expert_without_tokens_learns_from_the_others():
    x = random_matrix(TOKENS, COLUMNS) * torch.logspace(0, 2, COLUMNS)
    used, _, unused = experts = routed(x, [0.5, 0.5])
    share_tokens(experts, TOKENS)
    found, expected = (each.sums()[0].triu() / each.tokens for each in (unused, used))
    assert tiny.relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(("earlier", "side"), [("self_attn", "up"), ("experts.up.*", "down")])
def test_experts_and_routers_are_corrected_for_earlier_errors(earlier, side, tmp_path):
    original = tiny.model("mixtral", num_hidden_layers=1)
    ids = torch.stack(draw_samples(tiny.texts(), tiny.tokenizer(), 8, 128, 0))

    def error(correction):
        corrected = {"scheme": "W8A16", "error_correction": correction, "channel_scaling": 0}
        steps = [
            {"scheme": "W2A16", "method": "rtn", "targets": earlier},
            corrected | {"targets": f"experts.{side}.*"},
        ]
        options = {"recipe": {"steps": steps}, "tokenizer": tiny.tokenizer(), **tiny.calibration()}
        model = compress.load(compress.run(original, tmp_path / str(correction), **options).path)
        router = model.model.layers[0].mlp.gate.weight
        is_changed = not router.equal(original.model.layers[0].mlp.gate.weight)
        assert is_changed == (side == "up" and correction > 0)
        return tiny.relative_error(tiny.logits(model, ids), tiny.logits(original, ids))

    assert error(1) < 0.7 * error(0)
