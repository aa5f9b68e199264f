import io
import warnings
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from circlet.io import registry
from circlet.io.signal_file import WriteOptions


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read_file(tmp_path):
    """Return a function that reads a file of the test's directory."""
    return lambda name, *options: registry.read_signal(tmp_path / name, *options)


@pytest.fixture
def copy_file(tmp_path):
    """Return a function that reads a file, writes its samples as floats as a task would, and returns the notes.

    `scale_factor` repeats the samples along each signal axis, and `transform` is then applied to them.
    """

    def copy_through_signal(source, target, *, transform=None, scale_factor=1, dtype=None, redact=False):
        def process_signal(signal):
            samples = signal.samples.astype(np.result_type(signal.samples.dtype, np.float32))
            for axis, letter in enumerate(signal.axes):
                if letter in "XYZ" and scale_factor != 1:
                    samples = np.repeat(samples, scale_factor, axis)
            return replace(
                signal,
                samples=transform(samples) if transform else samples,
                scale_factor=scale_factor,
                extra_signals=tuple(map(process_signal, signal.extra_signals)),
            )

        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            signal = process_signal(registry.read_signal(tmp_path / source))
            options = WriteOptions(dtype and np.dtype(dtype))
            registry.write_signal(tmp_path / target, signal.redact_metadata() if redact else signal, options)
        return " ".join(str(note.message) for note in notes if note.category is UserWarning)

    return copy_through_signal


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (18, 25, 4), np.uint8)


@pytest.fixture
def thumbnail(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels[..., :3]).save(file, "JPEG")
    return file.getvalue()


@pytest.fixture(scope="session")
def icc_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture
def build_camera_exif():
    def build_exif(orientation=1, maker_note=None):
        exif = Image.Exif()
        exif.update({ExifTags.Base.Make: "Maker", ExifTags.Base.Orientation: orientation})
        camera_fields = {ExifTags.Base.ISOSpeedRatings: 6400, ExifTags.Base.LensModel: "50 mm"}
        exif[ExifTags.IFD.Exif] = camera_fields | ({ExifTags.Base.MakerNote: maker_note} if maker_note else {})
        exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
        return exif.tobytes()

    return build_exif
