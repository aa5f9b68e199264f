"""NPY and Zarr."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

from circlet.io.signal_file import FileFormatError, ReadOptions


@pytest.fixture(name="zarr")
def import_zarr():
    pytest.importorskip("dask.array")
    return pytest.importorskip("zarr")


def create_image(group, volume):
    """Store `volume` in `group` as an OME-Zarr 0.4 image with two resolutions and labels."""
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    datasets = [
        {
            "path": str(level),
            "coordinateTransformations": [
                {"type": "scale", "scale": [2000, 500 << level, 500 << level]},
                {"type": "translation", "translation": [0, 1000, 0]},
            ],
        }
        for level in range(2)
    ]
    group.attrs["multiscales"] = [{"version": "0.4", "axes": axes, "datasets": datasets}]
    group.create_array("0", data=volume, chunks=(4, 8, 8))
    group.create_array("1", data=volume[:, ::2, ::2])
    group.create_group("labels").create_array("cells", data=volume > 100)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "f2", "f8", "c8"])
def test_npy_round_trip_keeps_samples_and_dtype(copy_file, rng, dtype):
    expected = np.asfortranarray(rng.integers(0, 100, (6, 7, 8)).astype(dtype))
    np.save("a.npy", expected)
    assert not copy_file("a.npy", "b.npy")
    np.testing.assert_array_equal(np.load("b.npy"), expected, strict=True)


def test_npy_rejects_pickled_objects(read_file):
    np.save("a.npy", np.array([{}, {}]))
    with pytest.raises(FileFormatError, match="objects"):
        read_file("a.npy")


def test_npy_with_ambiguous_axes_requires_option(read_file):
    np.save("a.npy", np.zeros((8, 8, 8, 8)))
    with pytest.raises(FileFormatError, match="--axes"):
        read_file("a.npy")
    assert read_file("a.npy", ReadOptions(axes="TZYX")).batch_axes == (0,)


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_round_trip_keeps_samples_storage_and_nodata(zarr, copy_file, read_file, rng, version):
    expected = rng.integers(-1, 9, (6, 10, 12), np.int16)
    source = zarr.create_array(
        "a.zarr", data=expected, chunks=(3, 5, 4), zarr_format=version, attributes={"nodata": -1}
    )
    np.testing.assert_array_equal(np.isnan(read_file("a.zarr").samples), expected == -1)
    assert not copy_file("a.zarr", "b.zarr")
    actual = zarr.open_array("b.zarr")
    assert actual.metadata.to_dict() == source.metadata.to_dict()
    np.testing.assert_array_equal(actual[:], expected)
    copy_file("a.zarr", "b.zarr", transform=lambda samples: samples / 2, dtype="float32")
    np.testing.assert_array_equal(zarr.open_array("b.zarr")[:], np.where(expected == -1, -1, expected / 2))


@pytest.mark.filterwarnings("ignore:Object at")
def test_zarr_collection_keeps_hierarchy_and_removes_pyramids(zarr, copy_file, rng):
    volumes = [rng.integers(0, 200, shape, np.uint16) for shape in ((6, 10, 12), (5, 8, 8))]
    root = zarr.create_group("a.zarr", zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for index, volume in enumerate(volumes):
        create_image(root.create_group(str(index)), volume)
    root.create_group("OME")
    Path("a.zarr/OME/METADATA.ome.xml").write_text("<OME/>")
    zarr.consolidate_metadata("a.zarr")
    assert "lower resolutions" in copy_file("a.zarr", "b.zarr", transform=lambda samples: samples + 1)
    actual = zarr.open_group("b.zarr", mode="r")
    assert dict(actual.attrs) == {"bioformats2raw.layout": 3}
    assert Path("b.zarr/OME/METADATA.ome.xml").read_text() == "<OME/>"
    for index, volume in enumerate(volumes):
        assert sorted(actual[str(index)]) == ["0", "labels"]
        assert len(actual[str(index)].attrs["multiscales"][0]["datasets"]) == 1
        np.testing.assert_array_equal(actual[f"{index}/0"][:], volume + 1)
        np.testing.assert_array_equal(actual[f"{index}/labels/cells"][:], volume > 100)


def test_zarr_upscale_keeps_extent(zarr, copy_file, rng):
    create_image(zarr.create_group("a.zarr", zarr_format=2), rng.integers(0, 200, (6, 10, 12), np.uint16))
    assert "labels" in copy_file("a.zarr", "b.zarr", scale_factor=2)
    (dataset,) = zarr.open_group("b.zarr").attrs["multiscales"][0]["datasets"]
    scale, translation = dataset["coordinateTransformations"]
    assert (scale["scale"], translation["translation"]) == ([1000, 250, 250], [-500, 875, -125])


def test_conversion_between_ome_zarr_and_tiff_keeps_voxel_size(zarr, copy_file, read_file, rng):
    create_image(zarr.create_group("a.zarr", zarr_format=2), rng.integers(0, 200, (6, 10, 12), np.uint16))
    assert "voxel size" not in copy_file("a.zarr", "b.tif") + copy_file("b.tif", "c.ome.zarr")
    with tifffile.TiffFile("b.tif") as file:
        assert 'PhysicalSizeZ="2.0"' in file.ome_metadata
    assert read_file("c.ome.zarr").get_voxel_size() == {"X": 0.5, "Y": 0.5, "Z": 2}
    assert "voxel size" in copy_file("b.tif", "d.zarr")
    assert "voxel size" in copy_file("a.zarr", "d.npy")
