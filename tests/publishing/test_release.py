import json
from xml.etree import ElementTree

import gguf
import pytest
import tiny

import compress
from compress.exporters import EXPORTERS
from compress.publishing.scoring import Scorer, round_as_the_engine
from compress.publishing.variants import read_variants
from compress.recipe import RunOptions


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_gguf_files_score_has_llama_cpps_rounding_of_activations(family, out):
    original = tiny.model(family, intermediate_size=256)
    compress.run(original, out, scheme="Q6_K", effort="fast", tokenizer=tiny.tokenizer())

    def logits(format):
        model = compress.load(out, dtype="float32")
        round_as_the_engine(model, EXPORTERS[format])
        return tiny.logits(model)

    assert logits("mlx").equal(tiny.logits(compress.load(out, dtype="float32")))
    assert 1e-3 < tiny.relative_error(logits("gguf"), logits("mlx")) < 0.05


def test_the_folder_is_ready_for_the_hub(cli, small, out, tmp_path):
    calib, text = tmp_path / "secret-calibration.txt", tmp_path / "secret-text.txt"
    calib.write_text("\n\n".join(tiny.texts()))
    text.write_text("\n\n".join(tiny.texts(seed=1)))
    data = "--calib", calib, "--samples", 4, "--seq-len", 128, "--text", text, "--windows", 2
    status, printed, _ = cli(
        "release", small, "-o", out, "--schemes", "q8_0, Q4_0", *data, "--json"
    )
    low, high = json.loads(printed)["entries"]
    assert (status, low["path"], high["path"]) == (0, "Small-1B-Q4_0.gguf", "Small-1B-Q8_0.gguf")
    common = {"README.md", "size-against-kl.svg", "release.json", "LICENSE"}
    assert names_in(out) == {low["path"], high["path"], "Modelfile", "template", "params", *common}
    assert names_in(tmp_path) == {"out", calib.name, text.name}

    measured = compress.evaluate(out / low["path"], baseline=small, text=text, windows=2).models[0]
    assert low["accuracy"]["kl"] == pytest.approx(measured.kl, rel=0.02)
    # Half of Q8_0's loss is that of its activations, which have as many bits.
    assert high["accuracy"]["kl"] < measured.kl / 25
    card = (out / "README.md").read_text()
    assert "license: mit" in card
    assert f"| {low['accuracy']['kl']:.3g} ± " in card
    assert "llama-server -m Small-1B-Q8_0.gguf" in card
    assert "Q4_0" in ElementTree.parse(out / "size-against-kl.svg").getroot().itertext()
    published = b"".join(tiny.contents(out).values())
    assert b"secret" not in published
    assert str(tmp_path.parent).encode() not in published


@pytest.mark.parametrize(
    ("format", "schemes", "folders"),
    [
        ("mlx", "4bit 6 bpw", {"M-4bit", "M-6bpw"}),
        ("compressed_tensors", "fp8_dynamic", {"M-FP8-dynamic"}),
    ],
)
def test_other_formats_get_a_folder_for_each_variant(format, schemes, folders, small, out, quick):
    made = compress.release(small, out, format=format, schemes=schemes, name="M", **quick)
    assert {entry.path for entry in made.entries} == folders
    assert all("config.json" in names_in(out / folder) for folder in folders)


def test_a_large_file_is_split(small, out, quick):
    (entry,) = compress.release(small, out, schemes="Q8_0", split_size="60kB", **quick).entries
    parts = [f"Small-1B-Q8_0/Small-1B-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert (entry.path, list(entry.files)) == (parts[0], parts)
    assert sum(len(gguf.GGUFReader(out / part).tensors) for part in parts) == 20
    assert "ollama" not in (out / "README.md").read_text()


def test_a_small_file_stays_whole_without_a_warning(small, out, quick, caplog):
    (entry,) = compress.release(small, out, schemes="Q8_0", **quick).entries
    assert len(entry.files) == 1
    assert not [record for record in caplog.records if record.name.startswith("gguf")]


def test_it_resumes_and_grows_and_keeps_the_users_edits(small, out, quick, monkeypatch):
    score, scored = Scorer.score, []

    def interrupted_once(self, checkpoint, label, exporter):
        scored.append(label)
        if len(scored) == 2:
            raise KeyboardInterrupt
        return score(self, checkpoint, label, exporter)

    monkeypatch.setattr(Scorer, "score", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        compress.release(small, out, schemes=["Q4_0", "Q8_0"], **quick)
    with monkeypatch.context() as patch:
        patch.setattr("compress.publishing.checkpoints.crews", None)
        compress.release(small, out, schemes=["Q4_0", "Q8_0"], **quick)
    (out / "README.md").write_text("My own words.")
    grown = compress.release(small, out, schemes="Q5_0", **quick)
    assert scored == ["Q4_0", "Q8_0", "Q8_0", "Q5_0"]
    assert [entry.label for entry in grown.entries] == ["Q4_0", "Q5_0", "Q8_0"]
    assert "Q5_0" in (out / "size-against-kl.svg").read_text()

    with pytest.raises(compress.CompressError, match="pass --overwrite"):
        compress.release(small, out, schemes="Q4_0", name="Other", **quick)
    (out / "mine.gguf").write_text("Not of the release.")
    compress.release(small, out, schemes="Q4_0", name="Other", overwrite=True, **quick)
    assert {path.name for path in out.glob("*.gguf")} == {"Other-Q4_0.gguf", "mine.gguf"}
    assert (out / "README.md").read_text() == "My own words."


def test_a_dry_run_gives_the_default_files_and_writes_nothing(small, out):
    planned = compress.release(small, out, dry_run=True)
    assert {entry.label for entry in planned.entries} == set(EXPORTERS["gguf"].released)
    assert "Small-1B-Q4_K_M.gguf" in str(planned)
    assert not list(out.parent.iterdir())


def test_schemes_are_read_as_users_type_them():
    typed = ["q4-k-m;Q8_0,", " 4.5 gib 3.50BPW Q4_K_M"]
    variants = read_variants(typed, EXPORTERS["gguf"], RunOptions())
    assert [variant.label for variant in variants] == ["Q4_K_M", "Q8_0", "4.5GiB", "3.5bpw"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schemes": "Q8_0,NF4"}, "can't hold"),
        ({"schemes": "Q4_KM"}, "did you mean Q4_K_M"),
        ({"schemes": "3,5GB"}, "with a point"),
        ({"schemes": ","}, "is empty"),
        ({"format": "dense"}, "Choose from"),
        ({"name": "../up"}, "won't do in a file's name"),
        ({"text": ["Too short."]}, "fewer than one window"),
        ({"public": True}, "add --push"),
    ],
)
def test_mistakes_are_refused_before_any_work(options, message, small, out, quick):
    with pytest.raises(compress.CompressError, match=message):
        compress.release(small, out, **{"schemes": "Q8_0"} | quick | options)
    assert not list(out.parent.iterdir())
