import sys
from unittest.mock import patch

import measure
import pytest
import results
import tiny

import compress
from compress.pipeline.layerwise.statistics import BlockCalibration


@pytest.mark.usefixtures("exact_matmuls")
def test_rows_that_share_a_pass_lose_what_they_would_alone(source, tmp_path):
    text, path = tmp_path / "text.txt", tmp_path / "results.csv"
    text.write_text("\n\n".join(tiny.texts()), "utf-8")
    schemes = "W3A16", "W4A16", "W6A16"
    for scheme in schemes:
        flags = f"--scheme {scheme} --samples 8 --seq-len 128"
        results.record(results.Row("schemes", str(source), flags=flags), path)

    files = "--calib", text, "--text", text, "--results", path, "--folder", tmp_path
    original = BlockCalibration.run_original
    with (
        patch.object(sys, "argv", ["", "--together", *map(str, files)]),
        patch.object(BlockCalibration, "run_original", autospec=True, side_effect=original) as runs,
    ):
        measure.main()
    assert runs.call_count == tiny.COMMON["num_hidden_layers"]

    for scheme, row in zip(schemes, results.read(path), strict=True):
        compress.run(source, tmp_path / scheme, scheme=scheme, **tiny.calibration(calib=text))
        _, kl, _ = measure.evaluated(tmp_path / scheme, str(source), text)
        assert float(row.kl) == pytest.approx(kl, rel=0.1)
