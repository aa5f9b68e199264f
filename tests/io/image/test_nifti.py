from pathlib import Path

import numpy as np
import pytest
import tifffile

from circlet.io.masks import read_mask

nibabel = pytest.importorskip("nibabel")

AFFINE = np.array([[0, -0.5, 0, 10], [0.8, 0, 0, -20], [0, 0, 2, 5], [0, 0, 0, 1]])


def write_volume(name, stored, image_type=nibabel.Nifti1Image, scaling=None, endianness="<"):
    image = image_type(stored, AFFINE, image_type.header_class(endianness=endianness), dtype=stored.dtype)
    image.set_qform(AFFINE, "scanner")
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"session 3"))
    if scaling:
        image.header.set_slope_inter(*scaling)
    image.to_filename(name)


@pytest.mark.parametrize("image_type", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "scaling", "endianness"),
    [
        ((7, 8, 9), "XYZ", "i2", (0.3, -5), "<"),
        ((7, 8, 9, 2), "XYZT", "f4", None, ">"),
        ((7, 8, 1), "XYT", "c8", None, "<"),
        ((7, 8, 9), "XYZC", [("R", "u1"), ("G", "u1"), ("B", "u1")], None, "<"),
    ],
)
def test_round_trip_is_identical(copy_file, read_file, rng, image_type, shape, axes, dtype, scaling, endianness):
    write_volume("a.nii", rng.integers(0, 200, shape).astype(dtype), image_type, scaling, endianness)
    assert read_file("a.nii").axes == axes
    assert not copy_file("a.nii", "b.nii.gz") + copy_file("b.nii.gz", "c.nii")
    assert Path("c.nii").read_bytes() == Path("a.nii").read_bytes()


def test_scaled_samples_are_physical_and_do_not_saturate(copy_file, read_file, rng):
    write_volume("a.nii", rng.integers(-30000, 30000, (7, 8, 9), np.int16), scaling=(0.5, 20))
    expected = nibabel.load("a.nii").get_fdata()
    np.testing.assert_array_equal(read_file("a.nii").samples, expected)
    copy_file("a.nii", "b.nii", transform=lambda samples: 2 * samples)
    np.testing.assert_allclose(nibabel.load("b.nii").get_fdata(), 2 * expected, atol=1)
    copy_file("a.nii", "c.nii", transform=lambda samples: samples + 0.125, dtype="float32")
    np.testing.assert_array_equal(nibabel.load("c.nii").get_fdata(), expected + 0.125)


def test_upscale_keeps_world_coordinates(copy_file, rng):
    write_volume("a.nii", rng.random((7, 8, 9, 2)))
    copy_file("a.nii", "b.nii", scale_factor=3)
    image = nibabel.load("b.nii")
    assert image.shape == (21, 24, 27, 2)
    for affine in (image.get_qform(), image.get_sform()):
        np.testing.assert_allclose(affine @ [1, 4, 7, 1], AFFINE @ [0, 1, 2, 1], atol=1e-5)


def test_conversion_to_tiff_and_back_keeps_axes_and_voxel_size(copy_file, read_file, rng):
    expected = rng.integers(0, 2, (7, 7, 7), np.int16)
    write_volume("a.nii", expected)
    assert "orientation" in copy_file("a.nii", "b.tif")
    np.testing.assert_array_equal(tifffile.imread("b.tif"), expected.T)
    np.testing.assert_array_equal(read_mask(Path("b.tif"), read_file("a.nii")), expected != 0)
    copy_file("b.tif", "c.nii")
    np.testing.assert_array_equal(nibabel.load("c.nii").get_fdata(), expected)
    assert nibabel.load("c.nii").header.get_zooms() == pytest.approx((0.8, 0.5, 2))
