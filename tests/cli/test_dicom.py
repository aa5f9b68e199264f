"""The commands on DICOM series and files, whose names have no suffix."""

from pathlib import Path

import numpy as np
import pytest

from tests.io.image import test_dicom


def read_series(directory):
    return np.array([test_dicom.pydicom.dcmread(path).pixel_array for path in sorted(Path(directory).iterdir())])


@pytest.mark.parametrize("output", ["out", "out/", "empty", "1.2.840.9"])
def test_dicom_series_is_written_into_output_directory(run_cli, rng, output):
    test_dicom.write_series(rng.integers(0, 2000, (6, 8, 9), np.uint16), rng)
    Path("empty").mkdir()
    assert run_cli(f"denoise series -o {output} --sigma 0 --json").fields["axes"] == "ZYX"
    np.testing.assert_array_equal(read_series(output), read_series("series"))
    assert "--force" in run_cli(f"denoise series -o {output} --sigma 0", status=1).stderr
    assert run_cli(f"denoise series -o {output} --skip-existing --json").fields["skipped"]
    run_cli(f"denoise series -o {output} --sigma 0 --force")


def test_dicom_residual_needs_float_format(run_cli, rng):
    test_dicom.write_series(rng.integers(0, 2000, (6, 8, 9), np.uint16), rng)
    assert "--residual" in run_cli("denoise series -o out --residual removed", status=1).stderr
    run_cli("denoise series -o out --sigma 0 --residual removed.npy")
    np.testing.assert_array_equal(np.load("removed.npy"), np.zeros((6, 8, 9)))


def test_dicom_names_are_kept_in_batch(run_cli, rng):
    volume = test_dicom.write_series(rng.integers(0, 2000, (6, 8, 9), np.uint16), rng)
    Path("study").mkdir()
    Path("series").rename("study/1.2.3")
    Path("study/1.2.4").write_bytes(Path("study/1.2.3/IM0").read_bytes())
    run_cli("denoise study -o out --sigma 0")
    np.testing.assert_array_equal(read_series("out/1.2.3"), read_series("study/1.2.3"))
    assert Path("out/1.2.4").is_file()
    run_cli("denoise study -o arrays --sigma 0 --format npy")
    np.testing.assert_array_equal(np.load("arrays/1.2.3.npy"), volume)
    assert "other files" in run_cli("denoise study/1.2.3 -o arrays --force", status=1).stderr
