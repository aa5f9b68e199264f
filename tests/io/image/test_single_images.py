"""PNG, JPEG, WebP, BMP, AVIF, JPEG XL, JPEG 2000 and PNM."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import png
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from circlet.io.signal_file import FileFormatError


def insert_png_chunks(name, chunks):
    header, *rest = png.Reader(bytes=Path(name).read_bytes()).chunks()
    with Path(name).open("wb") as file:
        png.write_chunks(file, [header, *chunks, *rest])


def read_png_chunks(name):
    return dict(png.Reader(bytes=Path(name).read_bytes()).chunks())


@pytest.mark.parametrize(("bits", "planes"), [(1, 1), (2, 1), (4, 1), (8, 2), (16, 1), (16, 2), (16, 3), (16, 4)])
def test_png_round_trip_keeps_samples_and_bit_depth(copy_file, rng, bits, planes):
    rows = rng.integers(0, 2**bits, (9, 13 * planes)).tolist()
    with Path("a.png").open("wb") as file:
        png.Writer(13, 9, greyscale=planes < 3, alpha=planes % 2 == 0, bitdepth=bits, gamma=0.5).write(file, rows)
    assert not copy_file("a.png", "b.png")
    *_, actual, info = png.Reader(bytes=Path("b.png").read_bytes()).read()
    assert [list(row) for row in actual] == rows
    assert (info["bitdepth"], info["planes"], info["gamma"]) == (bits, planes, 0.5)


def test_png_round_trip_keeps_known_chunks_and_reports_others(copy_file, pixels):
    expected = {b"pHYs": struct.pack(">IIB", 2, 1, 0), b"sCAL": b"\x011e-6\x002e-6", b"cICP": bytes([9, 16, 0, 1])}
    Image.fromarray(pixels).save("a.png")
    insert_png_chunks("a.png", [*expected.items(), (b"mkBT", b"layers")])
    assert copy_file("a.png", "b.png") == "not kept in .png: PNG chunk mkBT"
    assert expected.items() <= read_png_chunks("b.png").items()
    copy_file("a.png", "large.png", scale_factor=2)
    assert read_png_chunks("large.png")[b"sCAL"] == b"\x015e-07\x001e-06"
    assert all(name in copy_file("a.png", "b.jpg") for name in ("pHYs", "sCAL", "CICP"))


def test_png_keeps_text_beyond_pillow_limit(copy_file, pixels):
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", "a" * 9_000_000, zip=True)
    Image.fromarray(pixels).save("a.png", pnginfo=text)
    assert not copy_file("a.png", "b.png")
    assert read_png_chunks("b.png")[b"zTXt"] == read_png_chunks("a.png")[b"zTXt"]


def test_jpeg_round_trip_keeps_segments(copy_file, pixels):
    iptc = b"8BIM\x04\x04\0\0\0\0\0\x0a\x1c\x02\x78\0\x05hello"
    segments = [(b"\xff\xed", b"Photoshop 3.0\0" + iptc), (b"\xff\xfe", b"one"), (b"\xff\xfe", b"two")]
    encoded = [marker + (len(body) + 2).to_bytes(2) + body for marker, body in [*segments, (b"\xff\xeb", b"JP\0")]]
    Image.fromarray(pixels[..., :3]).save("a.jpg", extra=b"".join(encoded), dpi=(300, 150), progressive=True)
    assert copy_file("a.jpg", "b.jpg") == "not kept in .jpg: APP11 segment JP"
    assert all(segment in Path("b.jpg").read_bytes() for segment in encoded[:3])
    with Image.open("a.jpg") as before, Image.open("b.jpg") as after:
        assert (after.info["dpi"], after.info["progressive"]) == ((300, 150), 1)
        assert np.abs(np.asarray(after, float) - np.asarray(before)).mean() < 4


@pytest.mark.parametrize("suffix", ["png", "webp", "bmp", "tif", "avif", "jp2", "j2k"])
def test_round_trip_keeps_alpha(copy_file, pixels, suffix):
    Image.fromarray(pixels).save("a.png")
    copy_file("a.png", f"b.{suffix}")
    copy_file(f"b.{suffix}", f"c.{suffix}")
    np.testing.assert_array_equal(Image.open(f"c.{suffix}"), pixels)


@pytest.mark.parametrize("channel_shape", [(), (2,), (3,), (4,)])
@pytest.mark.parametrize(
    ("suffix", "bits"), [("avif", 8), ("avif", 10), ("avif", 12), ("jxl", 8), ("jxl", 12), ("jxl", 16), ("jp2", 12)]
)
def test_round_trip_keeps_samples_and_bit_depth(copy_file, read_file, rng, suffix, bits, channel_shape):
    expected = rng.integers(0, 2**bits, (11, 14, *channel_shape), np.uint8 if bits == 8 else np.uint16)
    encode, decode, options = {
        "avif": (imagecodecs.avif_encode, imagecodecs.avif_decode, {"level": 100, "speed": 10}),
        "jxl": (imagecodecs.jpegxl_encode, imagecodecs.jpegxl_decode, {"lossless": True, "effort": 1}),
        "jp2": (imagecodecs.jpeg2k_encode, imagecodecs.jpeg2k_decode, {"reversible": True}),
    }[suffix]
    Path(f"a.{suffix}").write_bytes(encode(expected, bitspersample=bits, **options))
    assert not copy_file(f"a.{suffix}", f"b.{suffix}")
    np.testing.assert_array_equal(decode(Path(f"b.{suffix}").read_bytes()), expected, strict=True)
    assert read_file(f"b.{suffix}").white_level == 2**bits - 1


def test_jpeg_xl_keeps_floats(copy_file, rng):
    expected = rng.uniform(0, 4, (11, 14, 3)).astype(np.float32)
    Path("a.jxl").write_bytes(imagecodecs.jpegxl_encode(expected, lossless=True, effort=1))
    assert not copy_file("a.jxl", "b.jxl")
    np.testing.assert_array_equal(imagecodecs.jpegxl_decode(Path("b.jxl").read_bytes()), expected)


@pytest.mark.parametrize("suffix", ["avif", "jxl"])
@pytest.mark.parametrize("cicp", [None, bytes([9, 16, 0, 1]), bytes([12, 13, 0, 1])])
def test_conversion_keeps_color_space_of_deep_image(copy_file, rng, suffix, cicp):
    Path("a.png").write_bytes(imagecodecs.png_encode(rng.integers(0, 2**16, (9, 12, 3), np.uint16)))
    insert_png_chunks("a.png", [(b"cICP", cicp)] if cicp else [])
    assert "not kept" not in copy_file("a.png", f"b.{suffix}")
    copy_file(f"b.{suffix}", "c.png")
    assert read_png_chunks("c.png").get(b"cICP") == cicp


def test_jpeg2000_keeps_signed_bands(copy_file, rng):
    expected = rng.integers(-2000, 2000, (11, 14, 6), np.int16)
    Path("a.jp2").write_bytes(imagecodecs.jpeg2k_encode(expected, reversible=True, planar=False))
    assert not copy_file("a.jp2", "b.jp2")
    np.testing.assert_array_equal(imagecodecs.jpeg2k_decode(Path("b.jp2").read_bytes()), expected, strict=True)


@pytest.mark.parametrize(
    ("name", "header", "dtype", "shape"),
    [
        ("a.pgm", b"P5\n# camera 1\n7 5\n1023\n", ">u2", (5, 7)),
        ("a.ppm", b"P6\n7 5\n100\n", "u1", (5, 7, 3)),
        ("a.pnm", b"P6\n7 5\n65535\n", ">u2", (5, 7, 3)),
        ("a.pbm", b"P4\n8 5\n", "u1", (5, 1)),
        ("a.pfm", b"PF\n7 5\n-1.0\n", "<f4", (5, 7, 3)),
    ],
)
def test_pnm_round_trip_is_identical(copy_file, rng, name, header, dtype, shape):
    Path(name).write_bytes(header + rng.integers(0, 100, shape).astype(dtype).tobytes())
    assert not copy_file(name, f"b{name}")
    assert Path(f"b{name}").read_bytes() == Path(name).read_bytes()


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"P1\n3 2\n010\n1 1 0", [[1, 0, 1], [0, 0, 1]]),
        (b"P2 # comment\n3 2 300\n1 2 3 # row\n4 5 300\n", [[1, 2, 3], [4, 5, 300]]),
        (b"Pf\n1 2\n1\n" + struct.pack(">2f", 1.5, 2.5), [[2.5], [1.5]]),
    ],
)
def test_pnm_reads_plain_and_float_variants(read_file, data, expected):
    Path("a.pnm").write_bytes(data)
    assert read_file("a.pnm").samples.tolist() == expected


def test_bmp_round_trip_keeps_bilevel_image(copy_file, pixels):
    Image.fromarray(pixels[..., 0] > 99).save("a.bmp")
    assert not copy_file("a.bmp", "b.bmp")
    assert Path("b.bmp").read_bytes() == Path("a.bmp").read_bytes()


def test_jpeg_output_reports_alpha_and_text(copy_file):
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", "someone")
    Image.new("RGBA", (16, 16), (200, 0, 0, 0)).save("a.png", pnginfo=text)
    notes = copy_file("a.png", "b.jpg")
    assert "alpha" in notes
    assert "text" in notes
    assert np.asarray(Image.open("b.jpg")).min() > 250
    copy_file("a.png", "b.png")
    assert Image.open("b.png").text == {"Author": "someone"}


def test_conversion_scales_bit_depth_and_converts_cmyk(copy_file):
    tifffile.imwrite("a.tif", np.full((16, 16), 100 * 257, np.uint16))
    assert "8-bit" in copy_file("a.tif", "b.bmp")
    assert (np.asarray(Image.open("b.bmp")) == 100).all()
    Image.new("CMYK", (16, 16), (255, 0, 0, 0)).save("a.jpg")
    assert "CMYK" in copy_file("a.jpg", "b.png")
    assert Image.open("b.png").getpixel((3, 3)) == (0, 255, 255)


@pytest.mark.parametrize("suffix", ["png", "bmp"])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("f4", 0, 1),
        ("f8", 0, 500),
        ("i2", -1000, 1000),
        ("f4", 0, 3),
        ("f4", 0, 1e-5),
        ("f4", 0, 1e9),
        ("f4", -9, -1),
        ("i2", -1024, 6000),
    ],
)
def test_conversion_of_ramp_neither_saturates_nor_posterizes(copy_file, suffix, dtype, low, high):
    ramp = np.linspace(low, high, 64 * 64).reshape(64, 64)
    np.save("a.npy", ramp.astype(dtype))
    assert "were written as" in copy_file("a.npy", f"b.{suffix}")
    actual = np.asarray(Image.open(f"b.{suffix}"), float)
    assert np.corrcoef(actual.ravel(), ramp.ravel())[0, 1] > 0.9999


@pytest.mark.parametrize(("white", "expected"), [(1, 65535), (255, 255), (65535, 65535)])
def test_conversion_keeps_standard_white_level(copy_file, white, expected):
    np.save("a.npy", np.linspace(-0.005, 0.8, 400).reshape(20, 20) * white)
    assert "saturated" in copy_file("a.npy", "b.png")
    assert np.asarray(Image.open("b.png")).max() == round(0.8 * expected)


def test_conversion_makes_missing_samples_transparent(copy_file, rng):
    values = rng.uniform(0, 255, (20, 20))
    values[:3] = np.nan
    np.save("a.npy", values)
    assert "60 missing" in copy_file("a.npy", "b.png")
    np.testing.assert_array_equal(np.asarray(Image.open("b.png"))[..., 1] == 0, np.isnan(values))


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "avif", "jxl", "jp2", "ppm"])
def test_integer_format_rejects_float_dtype(copy_file, pixels, suffix):
    Image.fromarray(pixels).save("a.png")
    with pytest.raises(FileFormatError, match="float32"):
        copy_file("a.png", f"b.{suffix}", dtype="float32")


@pytest.mark.parametrize("name", ["PNG", "JPEG", "PPM"])
def test_read_rejects_concatenated_images(read_file, pixels, name):
    file = io.BytesIO()
    Image.fromarray(pixels[..., :3]).save(file, name)
    Path("stream").write_bytes(2 * file.getvalue())
    with pytest.raises(FileFormatError, match="concatenated"):
        read_file("stream")


@pytest.mark.parametrize("suffix", ["png", "webp", "avif"])
def test_read_rejects_animation(read_file, pixels, suffix):
    Image.fromarray(pixels).save(f"a.{suffix}", save_all=True, append_images=[Image.fromarray(pixels[::-1])])
    with pytest.raises(FileFormatError, match="animation"):
        read_file(f"a.{suffix}")


@pytest.mark.parametrize("suffix", ["jpg", "bmp", "webp", "png"])
def test_read_is_independent_of_pillow_pixel_limit(read_file, pixels, monkeypatch, suffix):
    Image.fromarray(pixels[..., :3]).save(f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_file(f"a.{suffix}").samples.shape == (18, 25, 3)
    assert Image.MAX_IMAGE_PIXELS == 10
