from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from circlet.io.signal_file import FileFormatError


@pytest.mark.parametrize("kind", ["imagej", "ome"])
@pytest.mark.parametrize("axes", ["ZYX", "TYX", "CYX", "ZCYX", "TZCYX"])
def test_stack_round_trip_keeps_axes(copy_file, read_file, rng, kind, axes):
    stack = rng.integers(0, 4000, (5, 6, 7, 8, 9)[-len(axes) :], np.uint16)
    tifffile.imwrite("a.tif", stack, metadata={"axes": axes}, **{kind: True})
    assert read_file("a.tif").axes == axes
    assert not copy_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert (file.series[0].kind, file.series[0].axes) == (kind, axes)
        np.testing.assert_array_equal(file.asarray(), stack, strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((3, 20, 21), "u2", {"photometric": "rgb", "planarconfig": "separate"}),
        ((20, 21), "u1", {"photometric": "miniswhite"}),
        ((20, 21), "?", {"photometric": "miniswhite"}),
        ((20, 21), "u2", {"bitspersample": 12}),
        ((20, 21), "c8", {}),
        ((20, 21, 4), "u1", {"photometric": "separated"}),
        ((20, 21, 5), "i2", {"photometric": "minisblack", "planarconfig": "contig", "compression": "zstd"}),
        ((20, 21, 2), "u1", {"photometric": "minisblack", "extrasamples": ["assocalpha"]}),
        ((6, 20, 21), "f4", {"compression": "lzw", "predictor": True, "byteorder": ">", "tile": (16, 16)}),
        ((6, 20, 21, 3), "u1", {"imagej": True}),
        ((6, 20, 21), "u1", {"imagej": True, "colormap": np.outer([0, 257, 0], range(256)).astype("u2")}),
        ((6, 20, 21), "u2", {"imagej": True, "metadata": {"axes": "ZYX", "Labels": list("abcdef"), "Info": "µ"}}),
        ((6, 20, 21), "u1", {"metadata": None, "description": "a note", "bigtiff": True}),
        ((12, 20, 21), "u1", {"metadata": None, "description": "a note"}),
        ((6, 20, 21), "u1", {"metadata": {"exposure": 3}, "description": "a note", "resolution": (1 / 3, 7)}),
        ((6, 3, 20, 21), "u2", {"ome": True, "photometric": "minisblack", "metadata": {"axes": "ZAYX"}}),
        ((5, 3, 20, 21), "u1", {"ome": True, "photometric": "rgb", "metadata": {"axes": "ZSYX"}}),
    ],
)
def test_round_trip_keeps_samples_axes_and_tags(copy_file, rng, shape, dtype, options):
    values = rng.integers(0, 2 if dtype == "?" else 200, shape).astype(dtype)
    extra_tags = [(315, 2, 0, "Zoë".encode(), False), (286, 5, 1, (3, 2), False), (65001, 12, 2, (0.1, 0.2), False)]
    tifffile.imwrite("a.tif", values, extratags=extra_tags, **options)
    assert not copy_file("a.tif", "b.tif")
    with tifffile.TiffFile("a.tif") as before, tifffile.TiffFile("b.tif") as after:
        np.testing.assert_array_equal(after.asarray(), values, strict=True)
        assert after.series[0].axes == before.series[0].axes
        assert (after.byteorder, after.is_bigtiff) == (before.byteorder, before.is_bigtiff)
        assert after.shaped_metadata == before.shaped_metadata
        for index in (0, -1):
            for tag in before.pages[index].aspage().tags:
                if tag.code not in (273, 279, 324, 325) and not (tag.code == 270 and before.is_ome):
                    actual = [item.value for item in after.pages[index].aspage().tags.getall(tag.code)]
                    assert any(np.array_equal(value, tag.value) for value in actual), tag


@pytest.mark.parametrize("factor", [1, 2])
def test_upscale_divides_voxel_size(copy_file, rng, factor):
    stack = rng.integers(0, 4000, (6, 8, 9), np.uint16)
    imagej = {"axes": "ZYX", "spacing": 0.5, "unit": "um"}
    tifffile.imwrite("a.tif", stack, imagej=True, resolution=(4, 4), metadata=imagej)
    ome = {"axes": "ZYX", "PhysicalSizeX": 0.25, "PhysicalSizeZ": 0.5, "Channel": {"Name": "DAPI"}}
    tifffile.imwrite("a.ome.tif", stack, metadata=ome)
    copy_file("a.tif", "b.tif", scale_factor=factor)
    with tifffile.TiffFile("b.tif") as file:
        assert (file.imagej_metadata["spacing"], file.imagej_metadata["unit"]) == (0.5 / factor, "um")
        assert file.pages[0].resolution == (4 * factor, 4 * factor)
        assert file.series[0].shape == (6 * factor, 8 * factor, 9 * factor)
    for source in ("a.tif", "a.ome.tif"):
        copy_file(source, "b.ome.tif", scale_factor=factor)
        with tifffile.TiffFile("b.ome.tif") as file:
            fields = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            assert (fields["PhysicalSizeX"], fields["PhysicalSizeZ"]) == (0.25 / factor, 0.5 / factor)
            np.testing.assert_array_equal(file.asarray(), np.kron(stack, np.ones((factor,) * 3)))
    assert fields["Channel"]["Name"] == "DAPI"


def test_upscale_imagej_keeps_latin1_unit_and_removes_labels(copy_file, rng):
    metadata = {"axes": "ZYX", "unit": "um", "Labels": list("abcde"), "Info": "scan 7"}
    tifffile.imwrite("a.tif", rng.integers(0, 99, (5, 8, 9), np.uint8), imagej=True, metadata=metadata)
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(b"unit=um", b"unit=\xb5m"))
    assert "labels" in copy_file("a.tif", "b.tif", scale_factor=2)
    with tifffile.TiffFile("b.tif") as file:
        assert {"unit": "µm", "spacing": 0.5, "Info": "scan 7", "slices": 10}.items() <= file.imagej_metadata.items()
        assert "Labels" not in file.imagej_metadata


def test_ome_positions_are_independent(copy_file, read_file, rng):
    stacks = [*rng.integers(0, 200, (2, 5, 8, 9), np.uint8), rng.integers(0, 200, (6, 12, 7), np.uint16)]
    with tifffile.TiffWriter("a.ome.tif") as file:
        for stack in stacks:
            file.write(stack, metadata={"axes": "ZYX"})
    assert read_file("a.ome.tif").axes == "TZYX"
    copy_file("a.ome.tif", "b.ome.tif")
    for index, stack in enumerate(stacks):
        np.testing.assert_array_equal(tifffile.imread("b.ome.tif", series=index), stack, strict=True)


def write_ome_pages(name, planes, images):
    """Write `planes` with one two-channel, two-slice Image per item of `images`, a list of TiffData elements."""
    pixels = 'DimensionOrder="XYZCT" Type="uint8" SizeX="9" SizeY="8" SizeZ="2" SizeC="2" SizeT="1"'
    xml = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
    for index, elements in enumerate(images):
        xml += f'<Image ID="Image:{index}"><Pixels ID="Pixels:{index}" {pixels}>{"".join(elements)}</Pixels></Image>'
    tifffile.imwrite(name, planes, description=xml + "</OME>", metadata=None, photometric="minisblack")


def build_tiff_data(name, index):
    uuid = f'<UUID FileName="{name}">urn:uuid:{name}</UUID>'
    return f'<TiffData FirstC="{index % 2}" FirstZ="{index // 2}" IFD="{index}" PlaneCount="1">{uuid}</TiffData>'


def test_ome_keeps_plane_order_and_only_its_own_position(copy_file, rng):
    planes = rng.integers(0, 200, (2, 2, 8, 9), np.uint8)
    images = [[build_tiff_data(name, index) for index in range(4)] for name in ("other.ome.tif", "a.ome.tif")]
    write_ome_pages("a.ome.tif", planes, images)
    copy_file("a.ome.tif", "b.ome.tif")
    with tifffile.TiffFile("b.ome.tif") as file:
        (series,) = file.series
        assert series.axes == "CZYX"
        np.testing.assert_array_equal(series.asarray(), planes.swapaxes(0, 1))


@pytest.mark.parametrize(("names", "message"), [("aabb", "several files"), ("aaa", "truncated")])
def test_ome_rejects_incomplete_image(read_file, names, message):
    elements = [build_tiff_data(f"{name}.ome.tif", index) for index, name in enumerate(names)]
    write_ome_pages("a.ome.tif", np.ones((4, 8, 9), np.uint8), [elements])
    with pytest.raises(FileFormatError, match=message):
        read_file("a.ome.tif")


@pytest.mark.parametrize("metadata", [None, {}])
def test_document_keeps_page_order_sizes_and_tags(copy_file, rng, metadata):
    pages = [rng.integers(0, 255, shape, np.uint8) for shape in [(20, 30)] * 6 + [(10, 15), (20, 30)]]
    with tifffile.TiffWriter("a.tif") as file:
        for index, page in enumerate(pages):
            tags = [(297, "H", 2, (index, len(pages)), False)]
            file.write(page, compression=["lzw", None][index % 2], extratags=tags, metadata=metadata)
    copy_file("a.tif", "b.tif", scale_factor=2)
    with tifffile.TiffFile("b.tif") as file:
        assert [page.tags[297].value[0] for page in file.pages] == list(range(len(pages)))
        for actual, page in zip(file.pages, pages, strict=True):
            np.testing.assert_array_equal(actual.asarray(), np.kron(page, np.ones((2, 2))))
    assert "all but the first" in copy_file("a.tif", "b.npy")


@pytest.mark.parametrize(("dpi", "expected"), [(72, "ZYX"), (100, "TYX")])
def test_read_takes_scanned_sheets_for_document(read_file, dpi, expected):
    page = Image.new("L", (10, 600))
    page.save("a.tif", save_all=True, append_images=[page] * 5, dpi=(dpi, dpi))
    assert read_file("a.tif").axes == expected


def test_round_trip_keeps_map_coordinates_and_reports_opaque_tags(copy_file, pixels):
    tags = [(33550, "d", 3, (30.0, 30.0, 0.0), True), (65000, "B", 7, b"private", True)]
    tifffile.imwrite("a.tif", pixels[..., 0], extratags=tags, byteorder=">")
    assert "65000" in copy_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert file.pages[0].tags[33550].value == (30, 30, 0)


@pytest.mark.parametrize(("raster_type", "expected"), [(1, 0), (2, 0.5)])
def test_upscale_keeps_map_extent(copy_file, pixels, raster_type, expected):
    keys = (1, 1, 0, 1, 1025, 0, 1, raster_type)
    tags = [(33550, "d", 3, (30, 30, 0)), (33922, "d", 6, (0, 0, 0, 500, 900, 0)), (34735, "H", 8, keys)]
    tifffile.imwrite("a.tif", pixels[..., 0], extratags=tags)
    assert not copy_file("a.tif", "b.tif", scale_factor=2)
    with tifffile.TiffFile("b.tif") as file:
        assert file.pages[0].tags[33550].value == (15, 15, 0)
        assert file.pages[0].tags[33922].value == (expected, expected, 0, 500, 900, 0)


@pytest.mark.parametrize(
    ("dtype", "text", "nodata"),
    [("u1", "0", 0), ("i2", "-9999", -9999), ("f4", "-9999.9", -9999.9), ("f4", "-3.40282e+38", np.finfo("f4").min)],
)
def test_nodata_is_nan_and_never_results_from_valid_samples(copy_file, read_file, rng, dtype, text, nodata):
    is_missing = rng.random((8, 9)) < 0.3
    tifffile.imwrite("a.tif", np.where(is_missing, nodata, 7).astype(dtype), extratags=[(42113, "s", 0, text)])
    np.testing.assert_array_equal(np.isnan(read_file("a.tif").samples), is_missing)
    copy_file("a.tif", "b.tif", transform=lambda samples: 0 * samples + np.float32(nodata))
    actual = tifffile.imread("b.tif")
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual == np.dtype(dtype).type(nodata), is_missing)


def test_bigtiff_keeps_exif(copy_file, pixels):
    Image.fromarray(pixels).save("a.tif", big_tiff=True, tiffinfo={34665: {36867: "2020:01:02 03:04:05"}})
    assert not copy_file("a.tif", "b.tif")
    copy_file("a.tif", "b.png")
    with tifffile.TiffFile("b.tif") as file:
        assert file.pages[0].tags.valueof(34665) == {"DateTimeOriginal": "2020:01:02 03:04:05"}
    assert Image.open("b.png").getexif().get_ifd(34665) == {36867: "2020:01:02 03:04:05"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ome": True},
        {"photometric": "miniswhite", "compression": "lzw", "predictor": True},
        {"imagej": True, "colormap": np.outer([0, 257, 0], range(256)).astype("u2")},
    ],
)
def test_float_dtype_keeps_unrounded_values(copy_file, read_file, rng, options):
    tifffile.imwrite("a.tif", rng.integers(0, 200, (6, 8, 9), np.uint8), metadata={"axes": "ZYX"}, **options)
    copy_file("a.tif", "b.tif", transform=lambda samples: samples / 3, dtype="float32")
    expected = read_file("a.tif").samples.astype(np.float32) / 3
    np.testing.assert_array_equal(tifffile.imread("b.tif"), expected, strict=True)


@pytest.mark.parametrize("name", ["b.tif", "b.ome.tif"])
@pytest.mark.parametrize("shape", [(40, 41), (40, 41, 3), (40, 41, 2), (3, 40, 41), (40, 41, 1), (2, 9, 40, 41)])
def test_array_is_written_with_its_axes(copy_file, read_file, rng, shape, name):
    np.save("a.npy", rng.integers(0, 4000, shape, np.uint16))
    assert not copy_file("a.npy", name)
    source = read_file("a.npy")
    actual = read_file(name)
    order = [source.axes.index(letter) for letter in actual.axes + ("C" if shape[-1] == 1 else "")]
    np.testing.assert_array_equal(actual.samples, source.samples.transpose(order).squeeze())


def test_round_trip_keeps_tag_of_one_page(copy_file):
    with tifffile.TiffWriter("a.tif") as file:
        for index in range(12):
            file.write(np.full((8, 9), index, np.uint8), description="flash" if index == 4 else "dark", metadata=None)
    assert not copy_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert [index for index, page in enumerate(file.pages) if page.description != "dark"] == [4]


def test_redact_removes_imagej_overlay(copy_file, pixels):
    overlay = b"Iout" + pixels.tobytes()
    tifffile.imwrite("a.tif", pixels[..., 0], imagej=True, metadata={"Overlays": [overlay], "Info": "scan 7"})
    assert "overlays" in copy_file("a.tif", "b.tif", redact=True)
    assert overlay not in Path("b.tif").read_bytes()
    with tifffile.TiffFile("b.tif") as file:
        assert file.imagej_metadata["Info"] == "scan 7"


def test_vendor_format_drops_label_image(copy_file, rng):
    slide = rng.integers(0, 255, (64, 48, 3), np.uint8)
    with tifffile.TiffWriter("a.tif") as file:
        file.write(slide, tile=(16, 16), description="Aperio Image Library\n48x64|MPP = 0.5", metadata=None)
        file.write(slide[::4, ::4], description="Aperio Image Library\n48x64 -> 12x16", metadata=None)
    assert "previews" in copy_file("a.tif", "b.tif")
    with tifffile.TiffFile("b.tif") as file:
        assert len(file.pages) == 1
        assert "MPP = 0.5" in file.pages[0].description
        np.testing.assert_array_equal(file.asarray(), slide)
