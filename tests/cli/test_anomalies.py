from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import circlet


@pytest.fixture(name="fabric")
def write_fabric(rng):
    """Write two samples of a weave: good.png in 16 bits, and the returned bad.png with a spot at row 40, column 90."""
    rows, columns = np.mgrid[:128, :128]
    good, bad = 120 + 40 * np.sin(rows * 0.9) * np.sin(columns * 0.7) + rng.normal(0, 3, (2, 128, 128))
    bad[38:43, 88:93] = 220
    Image.fromarray((257 * good).astype(np.uint16)).save("good.png")
    Image.fromarray(bad.astype(np.uint8)).save("bad.png")
    return bad.astype(np.uint8)


@pytest.mark.parametrize("reference", ["", "--good good.png"])
def test_anomalies_heat_map_marks_defect(run_cli, fabric, reference):
    fields = run_cli(f"anomalies bad.png -o out/ {reference} --json").fields
    assert fields["max_index"] == pytest.approx([40, 90], abs=6)
    assert 0 < fields["anomalous_fraction"] < 0.1
    saturation = np.ptp(np.asarray(Image.open("out/bad.png")), axis=-1)
    assert saturation[40, 90] > 50
    assert np.median(saturation) == 0


def test_anomalies_scores_match_library(run_cli, fabric):
    run_cli("anomalies bad.png -o scores.tif --patch 6")
    np.testing.assert_array_equal(tifffile.imread("scores.tif"), circlet.score_anomalies(fabric, patch_shape=(6, 6)))


def test_anomalies_table_gets_one_score_per_row(run_cli, rng):
    values = np.sin(np.arange(3000) / 5)[:, None] + 0.05 * rng.normal(size=(3000, 2))
    values[2000:2004, 1] += 2
    np.savetxt("in.csv", np.column_stack([np.arange(3000) / 10, values]), "%.4f", ",", header="time,a,b", comments="")
    assert "at time" in run_cli("anomalies in.csv -o scores.csv").stdout
    assert len(Path("scores.csv").read_text().splitlines()) == 3000
    assert np.loadtxt("scores.csv").argmax() == pytest.approx(2000, abs=40)
    run_cli("anomalies in.csv -o plot.png")
    assert np.asarray(Image.open("plot.png")).std() > 5
