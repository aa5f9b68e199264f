"""EXIF, XMP, ICC profiles, orientation and embedded previews."""

import base64
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from circlet.io.signal_file import FileFormatError

COPYRIGHT = "© Société 日本".encode()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF>'
XMP += b'<rdf:Description xmp:Label="label-7" %s>%s</rdf:Description></rdf:RDF></x:xmpmeta>'


def build_exif_block(byte_order, thumbnail=b""):
    """Return EXIF with UTF-8 text, uncommon field types, and a MakerNote that points to its value by offset."""

    def pack_directory(entries, next_offset=0):
        rows = [struct.pack(byte_order + "HHII", *entry) for entry in entries]
        return struct.pack(byte_order + "H", len(rows)) + b"".join(rows) + struct.pack(byte_order + "I", next_offset)

    parts = {
        0: (b"II*\0" if byte_order == "<" else b"MM\0*") + struct.pack(byte_order + "I", 8),
        8: pack_directory([(33432, 2, len(COPYRIGHT) + 1, 60), (34665, 4, 1, 100)], 300 if thumbnail else 0),
        60: COPYRIGHT + b"\0",
        100: pack_directory([(0x9204, 10, 1, 160), (37500, 7, 32, 200)]),
        160: struct.pack(byte_order + "ii", 0, 3),
        200: pack_directory([(0x95, 2, 14, 218)]) + b"EF50mm f/1.8\0\0",
    }
    if thumbnail:
        parts |= {300: pack_directory([(513, 4, 1, 330), (514, 4, 1, len(thumbnail))]), 330: thumbnail}
    block = b""
    for offset, part in parts.items():
        block = block.ljust(offset, b"\0") + part
    return block


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "avif", "jxl", "jp2"])
@pytest.mark.parametrize("byte_order", "<>")
def test_exif_is_copied_byte_for_byte_without_thumbnail(copy_file, pixels, thumbnail, byte_order, suffix):
    Image.fromarray(pixels[..., :3]).save("a.jpg", exif=b"Exif\0\0" + build_exif_block(byte_order, thumbnail))
    assert "EXIF thumbnail" in copy_file("a.jpg", f"b.{suffix}")
    assert not copy_file(f"b.{suffix}", "c.jpg")
    assert thumbnail not in Path(f"b.{suffix}").read_bytes()
    assert Image.open("c.jpg").info["exif"] == b"Exif\0\0" + build_exif_block(byte_order)


@pytest.mark.parametrize("byte_order", "<>")
def test_exif_in_tiff_keeps_values_and_reports_maker_note(copy_file, pixels, byte_order):
    Image.fromarray(pixels[..., :3]).save("a.jpg", exif=b"Exif\0\0" + build_exif_block(byte_order))
    assert copy_file("a.jpg", "b.tif") == "not kept in .tif: MakerNote"
    assert not copy_file("b.tif", "c.tif")
    with tifffile.TiffFile("c.tif") as file:
        assert file.pages[0].tags.valueof(33432) == COPYRIGHT.decode()
        assert file.pages[0].tags.valueof(34665) == {"ExposureBiasValue": (0, 3)}


@pytest.mark.parametrize("target", ["png", "jpg", "webp", "tif", "avif"])
@pytest.mark.parametrize("source", ["png", "jpg", "webp", "tif", "avif"])
def test_conversion_keeps_exif_and_profile(copy_file, pixels, build_camera_exif, icc_profile, source, target):
    Image.fromarray(pixels[..., :3]).save(f"a.{source}", exif=build_camera_exif(), icc_profile=icc_profile)
    copy_file(f"a.{source}", f"b.{target}")
    with Image.open(f"b.{target}") as image:
        exif = image.getexif()
        assert image.info["icc_profile"] == icc_profile
        assert exif[ExifTags.Base.Make] == "Maker"
        assert exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.ISOSpeedRatings] == 6400
        assert exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitudeRef] == "N"


def test_jpeg2000_keeps_profile_and_resolution(copy_file, pixels, icc_profile):
    Image.fromarray(pixels).save("a.png", icc_profile=icc_profile, dpi=(300, 150))
    assert not copy_file("a.png", "b.jp2") + copy_file("b.jp2", "c.png")
    assert Image.open("b.jp2").info["dpi"] == pytest.approx((300, 150), rel=1e-3)
    assert Image.open("c.png").info["icc_profile"] == icc_profile


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(copy_file, read_file, pixels, build_camera_exif, orientation, suffix):
    Image.fromarray(pixels).save("expected.png", exif=build_camera_exif(orientation))
    Image.fromarray(pixels).save(f"a.{suffix}", exif=build_camera_exif(orientation), dpi=(200, 100))
    expected = np.asarray(ImageOps.exif_transpose(Image.open("expected.png")))
    np.testing.assert_array_equal(read_file(f"a.{suffix}").samples, expected[..., :3])
    copy_file(f"a.{suffix}", f"b.{suffix}")
    with Image.open(f"b.{suffix}") as image:
        np.testing.assert_array_equal(ImageOps.exif_transpose(image), expected)
        assert list(map(round, image.info["dpi"])) == ([100, 200] if orientation > 4 else [200, 100])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_orientation_matches_pillow(read_file, pixels, build_camera_exif, orientation):
    Image.fromarray(pixels[..., 0]).save("a.avif", exif=build_camera_exif(orientation), quality=100, speed=10)
    expected = ImageOps.exif_transpose(Image.open("a.avif")).convert("L")
    np.testing.assert_array_equal(read_file("a.avif").samples, expected)


def test_upscale_updates_exif_size_and_resolution(copy_file, pixels):
    exif = Image.Exif()
    exif.update({282: 300.0, 283: 300.0, ExifTags.IFD.Exif: {40962: 25, 40963: 18}})
    Image.fromarray(pixels[..., :3]).save("a.jpg", exif=exif.tobytes())
    copy_file("a.jpg", "b.jpg", scale_factor=2)
    actual = Image.open("b.jpg").getexif()
    assert (actual[282], actual.get_ifd(ExifTags.IFD.Exif)) == (600, {40962: 50, 40963: 36})


def test_invalid_exif_is_reported_and_image_is_kept(copy_file, pixels):
    Image.fromarray(pixels).save("a.png", exif=b"II*\0\xff\xff\0\0")
    assert "invalid EXIF" in copy_file("a.png", "b.png")
    np.testing.assert_array_equal(Image.open("b.png"), pixels)


@pytest.mark.parametrize("suffix", ["jpg", "webp", "tif", "avif"])
@pytest.mark.parametrize(
    ("attribute", "element"),
    [
        (
            b"",
            b"<xmp:Thumbnails><rdf:Alt><rdf:li><xmpGImg:image>%s</xmpGImg:image></rdf:li></rdf:Alt></xmp:Thumbnails>",
        ),
        (b'GImage:Data="%s"', b""),
        (b"", b"<vendor:Original>%s</vendor:Original>"),
    ],
)
def test_xmp_preview_is_removed(copy_file, pixels, thumbnail, suffix, attribute, element):
    encoded = base64.encodebytes(thumbnail).replace(b"\n", b"&#xA;")
    xmp = XMP % (attribute, element) % encoded
    options = {"tiffinfo": {700: xmp}} if suffix == "tif" else {"xmp": xmp}
    Image.fromarray(pixels[..., :3]).save(f"a.{suffix}", **options)
    assert "XMP thumbnail" in copy_file(f"a.{suffix}", f"b.{suffix}")
    actual = Image.open(f"b.{suffix}").info["xmp"]
    assert b"label-7" in actual
    assert len(actual) < 250


def test_png_text_previews_are_removed(copy_file, pixels, thumbnail):
    resources = b"8BIM\x04\x0c\0\0" + len(thumbnail).to_bytes(4) + thumbnail
    text = PngImagePlugin.PngInfo()
    for name, profile in (("exif", b"Exif\0\0" + build_exif_block("<", thumbnail)), ("8bim", resources)):
        text.add_text(f"Raw profile type {name}", f"\n{name}\n{len(profile):8}\n{profile.hex()}\n", zip=True)
    text.add_itxt(
        "workflow", f'{{"seed": 7, "image": "data:image/jpeg;base64,{base64.b64encode(thumbnail).decode()}"}}'
    )
    Image.fromarray(pixels).save("a.png", pnginfo=text)
    copy_file("a.png", "b.png")
    actual = Image.open("b.png").text
    assert actual["workflow"] == '{"seed": 7, "image": "data:image/jpeg;base64,"}'
    assert COPYRIGHT.hex() in actual["Raw profile type exif"].replace("\n", "")
    assert "ffd8ff" not in "".join(actual.values()).replace("\n", "")


def test_maker_note_preview_is_erased_in_place(copy_file, pixels, thumbnail, build_camera_exif):
    Image.fromarray(pixels[..., :3]).save("a.jpg", exif=build_camera_exif(maker_note=b"head" + thumbnail + b"lens"))
    assert "preview in MakerNote" in copy_file("a.jpg", "b.jpg")
    actual = Image.open("b.jpg").getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.MakerNote]
    assert actual == b"head" + bytes(len(thumbnail)) + b"lens"


def test_redact_removes_maker_note_with_uncompressed_preview(copy_file, pixels, build_camera_exif):
    Image.fromarray(pixels[..., :3]).save("a.jpg", exif=build_camera_exif(maker_note=pixels.tobytes()))
    assert "MakerNote" in copy_file("a.jpg", "b.jpg", redact=True)
    assert pixels[0].tobytes() not in Path("b.jpg").read_bytes()
    assert Image.open("b.jpg").getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.LensModel] == "50 mm"


def test_redact_rejects_unmarked_reduced_page(copy_file, rng):
    with tifffile.TiffWriter("a.tif") as file:
        for shape in ((40, 60), (8, 12)):
            file.write(rng.integers(0, 255, shape, np.uint8), metadata=None)
    with pytest.raises(FileFormatError, match="preview"):
        copy_file("a.tif", "b.tif", redact=True)


def test_jpeg_trailer_and_photoshop_thumbnail_are_removed(copy_file, pixels, thumbnail, build_camera_exif):
    iptc = b"8BIM\x04\x04\0\0\0\0\0\x0a\x1c\x02\x78\0\x05hello"
    body = b"Photoshop 3.0\0" + iptc + b"8BIM\x04\x0c\0\0" + len(thumbnail).to_bytes(4) + thumbnail
    segment = b"\xff\xed" + (len(body) + 2).to_bytes(2) + body
    Image.fromarray(pixels[..., 0]).save("a.jpg", extra=segment, exif=build_camera_exif())
    Path("a.jpg").write_bytes(Path("a.jpg").read_bytes() + thumbnail)
    notes = copy_file("a.jpg", "b.jpg")
    assert "Photoshop thumbnail" in notes
    assert "after the main image" in notes
    assert iptc in Path("b.jpg").read_bytes()
    assert thumbnail not in Path("b.jpg").read_bytes()


def test_maker_note_that_resembles_jpeg_by_chance_is_unchanged(copy_file, pixels, build_camera_exif, rng):
    expected = rng.bytes(500) + b"\xff\xd8\xff\xe1" + rng.bytes(500) + b"\xff\xd9"
    Image.fromarray(pixels[..., :3]).save("a.jpg", exif=build_camera_exif(maker_note=expected))
    assert not copy_file("a.jpg", "b.jpg")
    assert expected in Path("b.jpg").read_bytes()
