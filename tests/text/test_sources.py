import gzip
import io
import json
import os
from unittest.mock import Mock

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch

from compress import CompressError
from compress.text.documents import documents, sources_named
from compress.text.inputs import calibration_inputs
from compress.text.samples import draw_samples
from compress.text.written import write_samples

TEXTS = ["One, two; three.", 'A "café"']
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
JSON_LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS)


def read(source, **options):
    return list(documents(source, tiny.tokenizer(), **options))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSON_LINES),
        ("a.JSONL", "\ufeff\r\n" + JSON_LINES.replace("\n", "\r\n\r\n").replace("text", "Text")),
        ("a.json", JSON_LINES),
        ("a.json", json.dumps([{"text": text, "id": 1} for text in TEXTS], indent=2)),
        ("a.csv", 'id,text\n1,"One, two; three."\n2,"A ""café"""\n'),
        ("a.csv", '\ufeffMy data\r\n\r\nID; Text\r\n1;"One, two; three."\r\n;\r\n2;A "café"\r\n'),
        ("a.csv", 'text\nOne, two; three.\n\nA "café"'),
        ("a.tsv", 'text\tid\nOne, two; three.\t1\nA "café"\t2\n'),
        ("a.tsv", 'id\ttext\n1\tOne, two; three.\n2\t"A ""café"""\n'),
        ("a.csv", 'Text,,\nid,Content,type\n1,"One, two; three.",text\n2,A "café",text\n'),
        ("a.jsonlines", JSON_LINES),
        ("a.jsonl", json.dumps(TEXTS, indent=2)),
        ("shard-00", JSON_LINES),
        ("a.json", json.dumps({"version": 1, "data": TEXTS}, indent=2)),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name) == TEXTS


def test_text_parquet_and_python_objects(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"One\r\ntwo")
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    assert read(tmp_path / "a.txt") == ["One\ntwo"]
    for source in (tmp_path / "a.parquet", iter(TEXTS), dataset, dataset.to_pandas()):
        assert read(source) == TEXTS
    assert read(datasets.DatasetDict(train=dataset)) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_encodings_and_compression(encoding, name, tmp_path):
    text = "It’s a café near the station, and the crème brûlée is good"
    content = f'text\r\n"{text}"\r\n'.encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    assert read(tmp_path / name) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_encoding_is_found_from_whole_characters(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("compress.text.files.ENCODING_SAMPLE", 64)
    for length in range(28, 66):
        (tmp_path / "a.txt").write_text(text := "a" * length + "🙂’ b", encoding)
        assert read(tmp_path / "a.txt") == [text]


def test_quotes_in_a_tsv_file(tmp_path):
    (path := tmp_path / "a.tsv").write_text('sentence\tlabel\n"a\t0\nb 2"\t1\n" c " , d\t1\n')
    assert read(path) == ['"a', 'b 2"', '" c " , d']
    pandas.DataFrame({"id": [1, 2], "text": ["a\nb", 'c\t"d"']}).to_csv(path, sep="\t")
    assert read(path) == ["a\nb", 'c\t"d"']


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"instruction": "Hi", "input": "", "output": "Yes"},
        {"Question": "Hi", "Answer": "Yes"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": "Hi", "chosen": CHAT, "rejected": CHAT[:1]},
    ],
)
def test_layouts_of_a_conversation(row, monkeypatch):
    assert read([row]) == ["<user>Hi</s><assistant>Yes</s>"]
    monkeypatch.setattr(tiny.tokenizer(), "chat_template", None)
    assert read([row]) == ["Hi\n\nYes"]


def test_layouts_of_plain_text():
    rows = [{"content": "a"}, {"prompt": "b", "completion": " c"}, {"prompt": "", "completion": ""}]
    assert read(rows) == ["a", "b c"]
    assert read([{"instruction": "a", "input": "b", "output": "c"}])[0].startswith("<user>a\n\nb<")


def test_a_named_column(tmp_path):
    (path := tmp_path / "a.csv").write_text("Title;Body;text\na;b;c\n")
    assert read(path, column="body") == ["b"]
    assert read(path, column="Title, Body") == ["a\n\nb"]
    with pytest.raises(CompressError, match="no `bdoy`, only body"):
        read([{"body": "a"}], column="bdoy")


def test_a_dataframe_with_arrays_and_blanks(tmp_path):
    pandas.DataFrame({"messages": [CHAT, None]}).to_parquet(path := tmp_path / "a[1].parquet")
    assert read(pandas.read_parquet(path)) == read(path) == read([CHAT])
    frame = pandas.DataFrame({"text": ["a", float("nan")]})
    assert read(frame) == read(frame.text) == read(frame.convert_dtypes().text) == ["a"]


def test_folders_and_lists_of_paths(tmp_path):
    (tmp_path / "sub").mkdir()
    contents = {"a.txt": "a", "sub/b.jsonl": '{"text": "b"}', ".hidden": "c", "d.png": "\0\0"}
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    paths = [tmp_path / "a.txt", tmp_path / "sub"]
    for source in (tmp_path, paths, iter(paths), [str(p) for p in paths], f"{tmp_path}/**/?.[tj]*"):
        assert read(source) == ["a", "b"]
    for source in ([str(paths[0]), "typo.txt"], sources_named([str(paths[0]), "a typo"])):
        with pytest.raises(CompressError, match=r"typo.* does not exist"):
            read(source)


def test_a_folder_gives_the_preferred_split(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name, rows in splits.items():
        rows.to_json(tmp_path / "cloned" / f"{name}-00.jsonl")
    (tmp_path / "cloned" / "README.md").write_text("A card.")
    for folder in ("saved", "cloned"):
        assert [read(tmp_path / folder, split=name) for name in splits] == [["test"], ["train"]]


def test_pipes(monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, JSON_LINES.encode())
    os.close(writing)
    assert read(f"/dev/fd/{reading}") == TEXTS
    os.close(reading)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Plain text")))
    assert read("-") == ["Plain text"]
    monkeypatch.setattr("compress.text.files.LARGEST_PIPE", 4)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Plain text")))
    with pytest.raises(CompressError, match="shorten it"):
        read("-")


def test_a_large_file_does_not_crowd_out_the_next(tmp_path):
    for letter in "ab":
        (tmp_path / f"{letter}.txt").write_text(letter * 100_000)
    windows = draw_samples(documents(tmp_path, tiny.tokenizer()), tiny.tokenizer(), 64, 8, 0)
    assert 0.3 < tiny.tokenizer().decode(torch.cat(windows)).count("b") / 512 < 0.7
    inputs = calibration_inputs(tmp_path, tiny.model(), tiny.tokenizer(), 64, 8, 0)
    assert {tiny.tokenizer().decode(e.inputs["input_ids"][0]) for e in inputs} == {"a", "b"}


def test_a_hub_dataset(monkeypatch):
    load = Mock(return_value={"train": [], "extra": [{"text": "Hi"}]})
    monkeypatch.setattr(datasets, "load_dataset", load)
    assert read("some/data:en:extra") == ["Hi"]
    load.assert_called_once_with("some/data", "en", streaming=True)
    load.side_effect = ConnectionError("no route")
    with pytest.raises(CompressError, match=r"no route.*network"):
        read("some/data")


def test_messages_go_through_the_chat_template():
    assert read([{"messages": CHAT}, CHAT]) == ["<user>Hi</s><assistant>Yes</s>"] * 2


def test_padding_is_dropped_though_it_equals_eos():
    padded = tiny.tokenizer()(["abc</s>", "a</s>"], padding=True)
    assert read(padded) == tiny.tokenizer()(["abc</s>", "a</s>"]).input_ids


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no text"),
        ("a.txt", b" \n", "no text"),
        ("a.txt", b"\x89PNG\0\0\0\r", "not text"),
        pytest.param("a.txt", b"a\n" * 600_000 + b"caf\xe9", "one encoding", id="late"),
        ("a.txt.gz", gzip.compress(b"a" * 999, mtime=0)[:-9], "cannot read"),
        ("a.csv", b"id,body,type\n1,a,text\n2,b,text", "id,body,type.*--calib-column"),
        ("a.json", b'[\n{"text": "a"},\n]', "not valid JSON.*line 3"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", b'{"body": "a"}', "only body"),
        ("a.jsonl", b'{"messages": [{"from": "a"}]}', "`role`"),
        ("a.csv", b"id,body\n1,a", "no `text`"),
        ("a.csv", b"text,id\na, b,1", "line 2.*more cells"),
        ("a.parquet", b"no", "not a Parquet"),
        ("a.xlsx", b"PK", "give text"),
        ("a.txt", None, "does not exist"),
    ],
)
def test_bad_files_name_their_fault(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(CompressError, match=message):
        read(tmp_path / name)


def test_no_text_is_dropped_whatever_its_length():
    windows = draw_samples(["a" * 5, "b" * 40, "c" * 700], tiny.tokenizer(), 64, 128, 0)
    text = tiny.tokenizer().decode(torch.cat(windows))
    assert [text.count(piece) for piece in ("a", "b", "c", "</s>")] == [5, 40, 700, 3]
    assert max(map(len, windows)) == 128


def test_written_text_follows_its_seed():
    a, b, c = (write_samples(tiny.model(), tiny.tokenizer(), 3, 12, seed) for seed in (0, 0, 1))
    assert a.shape == (3, 12)
    assert torch.equal(a, b)
    assert not torch.equal(a, c)
