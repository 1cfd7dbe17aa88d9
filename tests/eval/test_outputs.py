"""Classifiers, scorers and embedders."""

import copy
import json

import pytest
import tiny
import torch
import transformers as hf

import compress
from compress.eval.labels import class_numbers
from compress.eval.output_metrics import agreement_of_scores, error_rates, top_ten_overlap
from compress.text.inputs import scoring_examples

SENTIMENT = {0: "NEGATIVE", 1: "POSITIVE"}


def bert(seed=0, bias=0.0, **changes):
    torch.manual_seed(seed)
    sizes = tiny.COMMON | {"num_hidden_layers": 1, "initializer_range": 0.3}
    model = hf.BertForSequenceClassification(hf.BertConfig(**sizes | changes)).eval()
    model.classifier.bias.data += torch.tensor(bias)
    return model


def scored(model, baseline, text, **options):
    options |= {"tokenizer": tiny.tokenizer(), "text": text}
    return compress.evaluate(model, baseline=baseline, **options)


@pytest.mark.parametrize(
    "labels",
    [[1, 0], [1.0, 0.0], ["1.0", " 0,0"], ["+1", -1], ["Positive", "neg"], [True, "false"]],
)
def test_labels_as_people_write_them(labels):
    assert class_numbers([*labels, None, "", "N/A"], SENTIMENT) == [1, 0, None, None, None]


@pytest.mark.parametrize("labels", [[1, 2], [-1, 0, 1], ["positive", "mixed"], [1, 0.5]])
def test_a_label_that_is_no_class_is_named(labels):
    with pytest.raises(compress.CompressError, match="none of the model's classes"):
        class_numbers(labels, SENTIMENT)


def test_the_accuracy_says_what_it_leaves_out():
    model = bert(bias=[0.0, 99.0], id2label=SENTIMENT)
    rows = [{"body": "a film", "label": label} for label in (1, -1, -1, -1, None)]
    report = scored(model, model, rows, text_column="body")
    assert report.baseline.accuracy == 0.25
    assert "the 1 examples without a label" in str(report)
    assert "no label is a class" in str(scored(model, model, [{"text": "a", "label": "spam"}]))
    with pytest.raises(compress.CompressError, match=r"for 2 points, give 0\.02"):
        scored(model, model, rows, max_drop=2)


def test_one_logit_is_compared_as_a_score():
    models, texts = [bert(seed, 50.0, num_labels=1) for seed in (0, 1)], tiny.texts(12, 20)
    ids = tiny.tokenizer()(texts, return_tensors="pt").input_ids
    both = torch.stack([tiny.logits(model, ids)[:, 0] for model in models])
    (score,) = scored(*models, texts).models
    assert score.cosine is None
    assert score.correlation == pytest.approx(float(both.corrcoef()[0, 1]), abs=1e-3)
    ranks = both.argsort().argsort().float()
    assert score.rank_correlation == pytest.approx(float(ranks.corrcoef()[0, 1]), abs=1e-3)
    assert score.mean_absolute_error == pytest.approx(float(both.diff(dim=0).abs().mean()), 1e-3)


def test_a_shift_of_independent_tags_is_seen():
    tags = {"num_labels": 3, "problem_type": "multi_label_classification"}
    (score,) = scored(bert(0, 30.0, **tags), bert(0, -30.0, **tags), tiny.texts(2, 20)).models
    assert score.top1_agreement == 0


def test_an_embedder_is_pooled_as_its_modules_say(tmp_path, out):
    source, texts = tiny.save(tmp_path / "source", bert().bert), tiny.texts(24, 12)
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (source / "modules.json").write_text(json.dumps([{"path": "1_Pooling", "type": "Pooling"}]))
    compress.run(source, out, scheme="W3A16")
    ids = tiny.tokenizer()(texts, return_tensors="pt").input_ids
    with torch.no_grad():
        firsts = [hf.AutoModel.from_pretrained(each)(ids)[0][:, 0] for each in (source, out)]

    report = compress.evaluate(out, text=texts, min_cosine=0.999, min_overlap=0.1, card=True)
    (score,) = report.models
    cosine = float(torch.cosine_similarity(*firsts).mean())
    assert score.pooled_cosine == pytest.approx(cosine, abs=2e-3)
    assert report.baseline.top10_overlap == 1 > score.top10_overlap
    assert ["--min-cosine" in failure for failure in report.failed_gates] == [True]
    assert "against 16 bits" in report.tables()[0].rows[1][1]
    assert texts[0] in str(report)
    card = (out / "README.md").read_text()
    assert "Pooled cosine" in card
    assert not any(private in card for private in (texts[0], str(tmp_path)))


def test_the_overlap_counts_lost_neighbours():
    angles = torch.arange(30) / 20
    ring = torch.stack([angles.cos(), angles.sin()], 1)
    assert top_ten_overlap(ring.flip(1), ring) == 1
    assert top_ten_overlap(ring[torch.arange(30) * 7 % 30], ring) < 0.5
    assert top_ten_overlap(ring[:15].repeat(2, 1), ring[:15].repeat(2, 1)) is None


def test_a_ranking_is_compared_within_each_query():
    expected, found = torch.tensor([[1.0, 2, 3, 11, 12, 13], [3, 2, 1, 13, 12, 11]])
    figures = agreement_of_scores(list(found), list(expected), list("aaabbb"))
    assert figures["rank_correlation"] > 0.5
    assert figures["query_rank_correlation"] == pytest.approx(-1)


def test_the_word_error_rate_ignores_case_and_punctuation():
    wer, _ = error_rates(["Well-known, WORDS!", "one too"], ["well known words", "one two"])
    assert wer == 1 / 5


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        ([("q", "a"), ["q", "b"]], None),
        ([{"Query": "q", "Passage": "a"}, {"question": "q", "answer": "b"}], None),
        ([{"query": "q", "positive": ["a"], "negative": "b"}], None),
        ([{"x": "q", "y": ["a", "b"]}], "x, y"),
        ("Title\n\nPremise;Hypothesis\nq;a\n\nq;b\n", None),
    ],
)
def test_pairs_as_people_write_them(rows, column, tmp_path):
    if isinstance(rows, str):
        (tmp_path / "rows.csv").write_text(rows)
        rows = tmp_path / "rows.csv"
    tokenizer = tiny.tokenizer()
    examples = scoring_examples(rows, bert(num_labels=1), _plain(), 9, 99, column=column)
    assert [example.query for example in examples] == ["q", "q"]
    ids = [example.inputs["input_ids"].tolist() for example in examples]
    assert ids == [tokenizer("q", text).input_ids for text in "ab"]


def _plain():
    """A tokenizer that has no chat template, and that numbers the texts of a pair."""
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template, tokenizer.model_input_names = None, ["input_ids", "token_type_ids"]
    return tokenizer


def test_a_pair_has_token_types_and_an_embedder_takes_its_texts_apart():
    rows = [{"sentence1": "q", "sentence2": "ab"}]
    (pair,) = scoring_examples(rows, bert(), _plain(), 9, 99)
    assert pair.inputs["token_type_ids"].tolist() == [0, 1, 1]
    assert [each.text for each in scoring_examples(rows, bert().bert, _plain(), 9, 99)] == [
        "q",
        "ab",
    ]


@pytest.mark.parametrize(
    ("gate", "message"),
    [({"min_cosine": 0.9}, "needs an embedder"), ({"min_agreement": 95}, "a fraction from 0 to 1")],
)
def test_a_gate_that_could_not_work_is_refused(gate, message):
    with pytest.raises(compress.CompressError, match=message):
        scored(bert(), bert(), ["a"], **gate)
