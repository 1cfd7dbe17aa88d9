from pathlib import Path

import nbformat
import tiny
from nbclient import NotebookClient

EXAMPLES = Path(__file__).parents[2] / "examples"


def shown_by(name, source, folder):
    """Runs a notebook on a tiny model, and returns the results that it shows."""
    notebook, text = nbformat.read(EXAMPLES / name, 4), folder / "text.txt"
    text.write_text("".join(tiny.texts(seed=5)))
    [settings] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    settings.source += f"\nMODEL, TEXT, SAMPLES, SEQ_LEN = {str(source)!r}, {str(text)!r}, 4, 64"
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [output.data for output in outputs if output.output_type == "execute_result"]


def test_comparing(source, tmp_path):
    shown = shown_by("compare.ipynb", source, tmp_path)
    assert any("Top-1 agreement</th>" in data.get("text/html", "") for data in shown)
    assert "assistant" in shown[-1]["text/plain"]
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_fitting_a_size(source, tmp_path):
    size, _, report = shown_by("fit.ipynb", source, tmp_path)
    shards = (tmp_path / "smol-fit").glob("*.safetensors")
    assert 0.9 < sum(path.stat().st_size for path in shards) / int(size["text/plain"]) <= 1
    assert "smol-fit" in report["text/html"]
