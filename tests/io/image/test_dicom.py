from pathlib import Path

import imagecodecs
import numpy as np
import pytest

from circlet.io import registry
from circlet.io.signal_file import FileFormatError

pydicom = pytest.importorskip("pydicom")


def build_dataset(stored, **attributes):
    dataset = pydicom.Dataset()
    dataset.update({"SOPClassUID": pydicom.uid.CTImageStorage, "SeriesInstanceUID": "1.2.3", "StudyInstanceUID": "1.2"})
    dataset.update(
        {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Zoë^日本", "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"]}
    )
    dataset.set_pixel_data(stored, "RGB" if stored.shape[-1] == 3 else "MONOCHROME2", min(12, 8 * stored.itemsize))
    dataset.update(attributes)
    return dataset


def save_dataset(name, dataset):
    dataset.preamble = b"II*\0".ljust(128, b"\0")
    dataset.save_as(name, enforce_file_format=True)


def write_series(volume, rng, depths=None):
    """Write the slices in random order, without suffixes, each with its own slope; return the rescaled volume."""
    Path("series").mkdir()
    slopes = 1 + np.arange(len(volume)) / 2
    for index, number in enumerate(rng.permutation(len(volume))):
        dataset = build_dataset(volume[index], RescaleSlope=slopes[index], RescaleIntercept=-1024, InstanceNumber=index)
        dataset.ImageOrientationPatient = [0, 1, 0, 0, 0, -1]
        dataset.ImagePositionPatient = [-2.0 * (depths[index] if depths else index), 7, 9]
        dataset.PixelSpacing = [0.5, 0.25]
        save_dataset(f"series/IM{number}", dataset)
    return volume * slopes[:, None, None] - 1024


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"), [((8, 9), "i2", "YX"), ((7, 9, 3), "u1", "YXC"), ((6, 8, 9), "u2", "TYX")]
)
def test_round_trip_keeps_samples_and_attributes_as_derived_image(copy_file, read_file, rng, shape, dtype, axes):
    source = build_dataset(rng.integers(0, 200, shape).astype(dtype))
    source.private_block(0x0029, "VENDOR", create=True).add_new(1, "OB", b"header")
    save_dataset("a.dcm", source)
    assert read_file("a.dcm").axes == axes
    assert not copy_file("a.dcm", "b.dcm")
    actual = pydicom.dcmread("b.dcm")
    changed = {element.keyword for element in source if actual[element.tag].value != element.value}
    assert changed == {"ImageType", "SOPInstanceUID", "SeriesInstanceUID"}
    assert actual.ImageType == ["DERIVED", "SECONDARY", "AXIAL"]
    assert actual.file_meta.MediaStorageSOPInstanceUID == actual.SOPInstanceUID
    assert actual.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID


def test_padding_is_nan_and_icon_is_removed(copy_file, read_file, rng):
    stored = rng.integers(0, 2000, (8, 9), np.int16)
    stored[0] = -2000
    source = build_dataset(stored, RescaleSlope=1, RescaleIntercept=-1024)
    source.add_new("PixelPaddingValue", "SS", -2000)
    source.IconImageSequence = [build_dataset(stored[::2, ::2])]
    save_dataset("a.dcm", source)
    np.testing.assert_array_equal(read_file("a.dcm").samples, np.where(stored < 0, np.nan, stored - 1024))
    assert "icon" in copy_file("a.dcm", "b.dcm")
    assert "IconImageSequence" not in pydicom.dcmread("b.dcm")
    np.testing.assert_array_equal(pydicom.dcmread("b.dcm").pixel_array, stored)


@pytest.mark.parametrize("name", ["JPEGLosslessSV1", "JPEGLSLossless"])
def test_read_decodes_signed_lossless_jpeg(copy_file, rng, name):
    stored = rng.integers(-2000, 2000, (8, 9), np.int16)
    bits = stored.view(np.uint16) & 4095
    is_jpeg_ls = name == "JPEGLSLossless"
    encoded = imagecodecs.jpegls_encode(bits) if is_jpeg_ls else imagecodecs.ljpeg_encode(bits, bitspersample=12)
    source = build_dataset(stored, PixelData=pydicom.encaps.encapsulate([bytes(encoded)]))
    source.file_meta.TransferSyntaxUID = getattr(pydicom.uid, name)
    save_dataset("a.dcm", source)
    assert "compression" in copy_file("a.dcm", "b.dcm")
    np.testing.assert_array_equal(pydicom.dcmread("b.dcm").pixel_array, stored)


def test_series_is_sorted_rescaled_and_written_as_one_new_series(copy_file, read_file, rng):
    expected = write_series(rng.integers(0, 2000, (6, 8, 9), np.uint16), rng, depths=[5, 4, 3, 2, 1, 0])
    assert registry.is_signal_directory(Path("series"))
    assert read_file("series").axes == "ZYX"
    np.testing.assert_array_equal(read_file("series").samples, expected[::-1])
    for _ in range(2):
        assert not copy_file("series", "output")
    pairs = [(pydicom.dcmread(path), pydicom.dcmread(Path("output", path.name))) for path in Path("series").iterdir()]
    assert all(after.PixelData == before.PixelData for before, after in pairs)
    assert len({after.SOPInstanceUID for _, after in pairs}) == 6
    assert len({after.SeriesInstanceUID for _, after in pairs} - {"1.2.3"}) == 1


@pytest.mark.parametrize(("depths", "expected"), [([0, 1, 2, 3, 4] * 2, "TZYX"), ([0, 1, 2, 3, 4, 9], "TYX")])
def test_series_axes_follow_slice_positions(read_file, rng, depths, expected):
    volume = write_series(rng.integers(0, 2000, (len(depths), 8, 9), np.uint16), rng, depths)
    assert read_file("series").axes == expected
    np.testing.assert_array_equal(read_file("series").samples.reshape(volume.shape), volume)


def test_directory_with_two_series_is_not_one_signal(rng):
    write_series(np.ones((2, 8, 9), np.uint16), rng)
    save_dataset("series/other", build_dataset(np.ones((8, 9), np.uint16), SeriesInstanceUID="1.2.4"))
    assert not registry.is_signal_directory(Path("series"))
    assert registry.is_signal_file(Path("series/other"))


def test_write_does_not_replace_directory_with_other_files(copy_file, rng):
    write_series(np.ones((2, 8, 9), np.uint16), rng)
    Path("output").mkdir()
    Path("output/report.pdf").touch()
    with pytest.raises(FileFormatError, match="not replaced"):
        copy_file("series", "output")
    assert sorted(path.name for path in Path().rglob("*") if "series" not in path.parts) == ["output", "report.pdf"]


def test_upscale_and_nifti_conversion_keep_patient_coordinates(copy_file, read_file, rng):
    nibabel = pytest.importorskip("nibabel")
    volume = write_series(rng.integers(0, 2000, (6, 8, 9), np.uint16), rng)
    copy_file("series", "large", scale_factor=3)
    assert read_file("large").samples.shape == (18, 24, 27)
    expected = [2 * 4, -(7 + 0.25 * 2), 9 - 0.5 * 3, 1]  # column 2, row 3 and slice 4, in RAS
    for name, index in (("series", (2, 3, 4)), ("large", (7, 10, 13))):
        copy_file(name, f"{name}.nii")
        image = nibabel.load(f"{name}.nii")
        np.testing.assert_allclose(image.affine @ [*index, 1], expected, atol=1e-4)
        assert image.get_fdata()[index] == volume[4, 3, 2]


def test_write_rejects_input_of_another_format(copy_file):
    np.save("a.npy", np.ones((8, 9)))
    with pytest.raises(FileFormatError, match="DICOM input"):
        copy_file("a.npy", "b.dcm")


@pytest.mark.parametrize("size", [0, 140, 700])
def test_series_with_truncated_slice_is_rejected(read_file, rng, size):
    write_series(np.ones((6, 16, 16), np.uint16), rng)
    path = Path("series/IM3").rename("series/IM3.dcm")
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(FileFormatError, match="truncated"):
        read_file("series")


def test_series_skips_object_without_image(copy_file, rng):
    write_series(np.ones((6, 8, 9), np.uint16), rng)
    report = build_dataset(np.ones((8, 9), np.uint16), SeriesInstanceUID="1.2.4")
    del report[0x00280000:]
    save_dataset("series/A_REPORT", report)
    assert "A_REPORT" in copy_file("series", "output")
    assert len(list(Path("output").iterdir())) == 6


def test_enhanced_image_uses_geometry_and_rescaling_of_each_frame(copy_file, read_file, rng):
    def build_groups(**sequences):
        groups = pydicom.Dataset()
        for keyword, attributes in sequences.items():
            setattr(groups, keyword, [pydicom.Dataset()])
            groups.get(keyword)[0].update(attributes)
        return groups

    stored = rng.integers(0, 2000, (6, 8, 9), np.uint16)
    shared = build_groups(
        PlaneOrientationSequence={"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]},
        PixelMeasuresSequence={"PixelSpacing": [0.5, 0.25]},
        CTImageFrameTypeSequence={"FrameType": ["ORIGINAL", "PRIMARY", "AXIAL", "NONE"]},
    )
    per_frame = [
        build_groups(
            PlanePositionSequence={"ImagePositionPatient": [0, 0, -3 * index]},
            PixelValueTransformationSequence={"RescaleSlope": index + 1, "RescaleIntercept": 0},
        )
        for index in range(6)
    ]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": per_frame}
    save_dataset("a.dcm", build_dataset(stored, **groups))
    signal = read_file("a.dcm")
    assert (signal.axes, signal.get_voxel_size()) == ("ZYX", {"X": 250, "Y": 500, "Z": 3000})
    np.testing.assert_array_equal(signal.samples, stored * np.arange(1, 7)[:, None, None])
    copy_file("a.dcm", "b.dcm")
    actual = pydicom.dcmread("b.dcm")
    np.testing.assert_array_equal(actual.pixel_array, stored)
    assert actual.SharedFunctionalGroupsSequence[0].CTImageFrameTypeSequence[0].FrameType[0] == "DERIVED"
    with pytest.raises(FileFormatError, match="--axes"):
        copy_file("a.dcm", "c.dcm", scale_factor=2)


def test_redact_removes_private_copy_of_pixels(copy_file, rng):
    source = build_dataset(rng.integers(0, 2000, (30, 30), np.uint16))
    source.private_block(0x0029, "VENDOR", create=True).add_new(1, "OB", source.PixelData)
    save_dataset("a.dcm", source)
    assert "private" in copy_file("a.dcm", "b.dcm", transform=np.zeros_like, redact=True)
    assert source.PixelData not in Path("b.dcm").read_bytes()


@pytest.mark.parametrize("syntax", ["ImplicitVRLittleEndian", "ExplicitVRLittleEndian"])
def test_round_trip_keeps_text_in_wrong_character_set_and_removes_private_icon(copy_file, syntax):
    source = build_dataset(np.ones((8, 9), np.uint16), InstitutionName="Zurich")
    icon = pydicom.Dataset()
    icon.add_new("PixelData", "OB", b"original")
    source.private_block(0x0009, "VENDOR", create=True).add_new(0x10, "SQ", [icon])
    source.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    save_dataset("a.dcm", source)
    Path("a.dcm").write_bytes(Path("a.dcm").read_bytes().replace(b"Zurich", b"Z\xfcrich"))
    assert "icon" in copy_file("a.dcm", "b.dcm")
    assert b"Z\xfcrich" in Path("b.dcm").read_bytes()
    assert b"original" not in Path("b.dcm").read_bytes()
