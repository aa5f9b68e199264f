from pathlib import Path

import numpy as np
import pytest

from circlet.io.signal_file import FileFormatError

fits = pytest.importorskip("astropy.io.fits")
wcs = pytest.importorskip("astropy.wcs")


@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz"])
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", "i4", "u4", "f4", "f8"])
def test_round_trip_keeps_samples_and_cards(copy_file, read_file, rng, dtype, name):
    expected = rng.integers(0, 120, (6, 8, 9)).astype(dtype)
    fits.PrimaryHDU(expected, fits.Header([("OBJECT", "M 31", "target")])).writeto(name, checksum=True)
    assert (read_file(name).axes, read_file(name).samples.dtype) == ("ZYX", dtype)
    assert not copy_file(name, f"b{name}")
    with fits.open(f"b{name}", checksum=True) as hdus:
        assert hdus[0].verify_checksum() == 1
        assert hdus[0].header.cards["OBJECT"].comment == "target"
        assert "circlet" in hdus[0].header["HISTORY"][0]
        assert hdus[0].data.dtype.name == expected.dtype.name
        np.testing.assert_array_equal(hdus[0].data, expected)


def write_scaled_image(stored, hdu_type=None):
    hdu = (hdu_type or fits.ImageHDU)(stored)
    hdu.header.update(BSCALE=0.25, BZERO=100.0, BLANK=-32768)
    fits.HDUList([fits.PrimaryHDU(), hdu]).writeto("a.fits")


@pytest.mark.parametrize("hdu_type", [fits.ImageHDU, fits.CompImageHDU])
def test_round_trip_keeps_scaling_and_blank(copy_file, read_file, rng, hdu_type):
    stored = rng.integers(-30000, 30000, (8, 9), np.int16)
    stored[2, 3] = -32768
    write_scaled_image(stored, hdu_type)
    expected = np.where(stored == -32768, np.nan, 0.25 * stored + 100)
    np.testing.assert_array_equal(read_file("a.fits").samples, expected)
    assert not copy_file("a.fits", "b.fits")
    copy_file("a.fits", "c.fits", dtype="float32")
    np.testing.assert_array_equal(fits.getdata("b.fits", do_not_scale_image_data=True), stored)
    for name in ("b.fits", "c.fits"):
        np.testing.assert_array_equal(fits.getdata(name), expected)
    assert fits.getheader("c.fits", 1)["BITPIX"] == -32


def test_write_widens_scaling_instead_of_saturating(copy_file, rng):
    write_scaled_image(rng.integers(-30000, 30000, (8, 9), np.int16))
    copy_file("a.fits", "b.fits", transform=lambda samples: 3 * samples)
    np.testing.assert_allclose(fits.getdata("b.fits"), 3 * fits.getdata("a.fits"), atol=1)


def test_science_images_are_processed_and_other_hdus_copied(copy_file, rng):
    table = fits.BinTableHDU.from_columns([fits.Column("flux", "E", array=rng.random(4))], name="CATALOG")
    names = {"SCI": (8, 9), "ERR": (8, 9), "CCD2": (12, 7), "DQ": (8, 9), "THUMBNAIL": (4, 4)}
    images = [fits.ImageHDU(rng.random(shape), name=name) for name, shape in names.items()]
    fits.HDUList([fits.PrimaryHDU(), *images, table]).writeto("a.fits")
    notes = copy_file("a.fits", "b.fits", transform=lambda samples: samples + 1)
    assert "ERR, DQ, CATALOG" in notes
    assert "THUMBNAIL" in notes
    with fits.open("b.fits") as hdus:
        assert [hdu.name for hdu in hdus] == ["PRIMARY", "SCI", "ERR", "CCD2", "DQ", "CATALOG"]
        for image in images[:-1]:
            np.testing.assert_array_equal(hdus[image.name].data, image.data + (image.name in ("SCI", "CCD2")))
        assert (hdus["CATALOG"].data == table.data).all()


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4"])
def test_tile_compression_is_lossless(copy_file, rng, dtype):
    expected = (1000 * rng.random((20, 30))).astype(dtype)
    np.save("a.npy", expected)
    copy_file("a.npy", "b.fits.fz")
    assert not copy_file("b.fits.fz", "c.fits.fz")
    with fits.open("c.fits.fz") as hdus:
        assert [type(hdu) for hdu in hdus] == [fits.PrimaryHDU, fits.CompImageHDU]
        np.testing.assert_array_equal(hdus[1].data, expected)


@pytest.mark.parametrize(
    "cards",
    [
        {"CDELT1": -0.01, "CDELT2": 0.01, "CROTA2": 30.0},
        {"CD1_1": -0.01, "CD1_2": 0.002, "CD2_1": 0.003, "CD2_2": 0.01},
        {"PC1_1": -0.01, "PC1_2": 0.002, "PC2_2": 0.01},
        {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "A_ORDER": 2, "B_ORDER": 2, "A_2_0": 0.01, "B_1_1": 0.02},
    ],
)
def test_upscale_keeps_world_coordinates(copy_file, rng, cards):
    common = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 10.0, "CRVAL2": 40.0, "CRPIX1": 3.0, "CRPIX2": 5.5}
    fits.PrimaryHDU(rng.random((8, 9)), fits.Header(common | cards)).writeto("a.fits")
    copy_file("a.fits", "b.fits", scale_factor=3)
    indices = rng.uniform(0, 8, (5, 2))
    expected = wcs.WCS(fits.getheader("a.fits")).all_pix2world(indices, 0)
    np.testing.assert_allclose(wcs.WCS(fits.getheader("b.fits")).all_pix2world(3 * indices + 1, 0), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "axis_type", "expected"),
    [((50,), "", "X"), ((3, 8, 9), "", "CYX"), ((6, 8, 9), "TIME", "TYX"), ((1, 6, 8, 9), "FREQ", "TZYX")],
)
def test_read_labels_cube_axes(read_file, shape, axis_type, expected):
    fits.PrimaryHDU(np.ones(shape), fits.Header({"CTYPE3": axis_type})).writeto("a.fits")
    assert read_file("a.fits").axes == expected


def test_read_rejects_oversized_image_from_header(read_file):
    header = fits.PrimaryHDU(np.ones((2, 2))).header
    header.update(NAXIS1=10**5, NAXIS2=10**5)
    Path("a.fits").write_text(header.tostring())
    with pytest.raises(FileFormatError, match="exceeds the limit"):
        read_file("a.fits")
