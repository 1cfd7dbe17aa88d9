import pytest
import tiny


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The folder of a tiny Llama with a licence, which every format takes."""
    folder = tmp_path_factory.mktemp("sources") / "Small 1B"
    tiny.model().save_pretrained(folder)
    tiny.tokenizer_with_merges().save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    (folder / "LICENSE").write_text("The terms.")
    return folder


@pytest.fixture(scope="session")
def quick():
    """Options for a release without calibration."""
    return {"effort": "fast", "text": tiny.texts(seed=1), "windows": 2}
