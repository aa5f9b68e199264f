from pathlib import Path

import numpy as np
import pytest
import tifffile

from circlet.io import registry
from circlet.io.signal_file import FileFormatError
from circlet.pipeline import raw
from circlet.pipeline.backend import Backend

rawpy = pytest.importorskip("rawpy")

BAYER = [[1, 0], [2, 1]]
X_TRANS = [[1, 1, 0, 1, 1, 2], [1, 1, 2, 1, 1, 0], [2, 0, 1, 0, 2, 1]]
X_TRANS += [[2 - color for color in row] for row in X_TRANS]
XYZ_TO_CAMERA = [6722, -635, -963, -4287, 12460, 2028, -908, 2162, 5668]
BLACK_LEVEL = 512


@pytest.fixture(name="scene")
def create_scene():
    """Return smooth camera RGB values above the black level."""
    rows, columns = np.mgrid[:72, :96]
    luminance = 3000 + 1500 * np.sin(rows / 14) * np.cos(columns / 17)
    return luminance[..., None] * np.dstack([0.35 + columns / 400, np.ones(rows.shape), 0.5 + rows / 400])


def write_dng(name, scene, pattern, orientation=1):
    """Write `scene` through the filter `pattern`, or as linear RGB if that is None."""
    tags = [
        (271, "s", 0, "Maker"),
        (274, "H", 1, orientation),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50708, "s", 0, "Maker Model"),
        (50714, "H", 1, BLACK_LEVEL),
        (50717, "H", 1, 16383),
        (50721, "2i", 9, [term for value in XYZ_TO_CAMERA for term in (value, 10000)]),
        (50728, "2I", 3, (1, 2, 1, 1, 2, 3)),
        (50778, "H", 1, 21),
    ]
    if pattern is not None:
        colors = np.tile(pattern, np.array(scene.shape[:2]) // len(pattern))
        scene = np.take_along_axis(scene, colors[..., None], axis=-1)[..., 0]
        tags += [(33421, "H", 2, np.shape(pattern)), (33422, "B", np.size(pattern), bytes(np.ravel(pattern).tolist()))]
    options = {"photometric": "cfa"} if pattern else {"photometric": "linear_raw", "planarconfig": "contig"}
    tifffile.imwrite(name, np.rint(scene + BLACK_LEVEL).astype(np.uint16), extratags=tags, metadata=None, **options)


def develop_with_libraw(name):
    with rawpy.imread(name) as file:
        options = {"no_auto_bright": True, "adjust_maximum_thr": 0, "gamma": (1, 1), "output_bps": 16}
        linear = (
            file.postprocess(demosaic_algorithm=rawpy.DemosaicAlgorithm.LINEAR, use_camera_wb=True, **options) / 65535
        )
    return 65535 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize(
    ("pattern", "orientation"), [*((BAYER, code) for code in range(1, 9)), (X_TRANS, 6), (None, 1), (None, 8)]
)
def test_interpolate_raw_matches_libraw(read_file, scene, pattern, orientation):
    write_dng("a.dng", scene, pattern, orientation)
    signal = read_file("a.dng")
    assert raw.is_raw(signal)
    assert (signal.metadata.pattern is None) == (pattern is None)
    actual = raw.interpolate_raw(signal).samples
    np.testing.assert_allclose(actual[6:-6, 6:-6], develop_with_libraw("a.dng")[6:-6, 6:-6], atol=0.02 * 65535)


def test_develop_raw_removes_noise_and_writes_16_bit_tiff(read_file, scene, rng):
    write_dng("clean.dng", scene, BAYER)
    write_dng("noisy.dng", rng.poisson(scene / 20) * 20.0, BAYER)
    developed = raw.develop_raw(read_file("noisy.dng"), Backend(preset="fast"))
    assert not raw.is_raw(developed)
    with pytest.warns(UserWarning, match="RAW previews"):
        registry.write_signal(Path("b.tif"), developed)
    expected = develop_with_libraw("clean.dng")
    with tifffile.TiffFile("b.tif") as file:
        assert (file.pages[0].dtype, file.pages[0].tags.valueof("Make")) == (np.uint16, "Maker")
        assert file.pages[0].iccprofile
        assert (file.asarray() - expected).std() < 0.5 * (develop_with_libraw("noisy.dng") - expected).std()


def test_read_identifies_dng_under_tiff_suffix(read_file, scene):
    write_dng("a.tif", scene, BAYER)
    assert raw.is_raw(read_file("a.tif"))


def test_read_rejects_truncated_dng(read_file, scene):
    write_dng("a.dng", scene, BAYER)
    Path("a.dng").write_bytes(Path("a.dng").read_bytes()[:9000])
    with pytest.raises(FileFormatError, match="truncated"):
        read_file("a.dng")
