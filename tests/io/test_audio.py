import itertools
import json
import os
import shutil
import struct
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

from circlet.io import registry
from circlet.io.audio.source import iter_blocks
from circlet.io.signal_file import FileFormatError, WriteOptions

TAGS = {"title": "Été à Kyōto, a title of more than thirty letters", "artist": "Someone", "comment": "take 2"}
SUFFIXES = ["wav", "rf64", "w64", "aiff", "caf", "au", "flac", "ogg", "opus", "mp3"]
requires_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")


def copy_audio(source, target, gain=1, fit_peak=False, **options):
    """Read and write a file, and return the notes."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        signal = registry.read_signal(source)
        blocks = (block * gain for block in iter_blocks(signal.samples))
        result = replace(signal, samples=blocks, metadata=replace(signal.metadata, fit_peak=fit_peak))
        registry.write_signal(target, result, WriteOptions(**options))
    return " ".join(str(note.message) for note in notes)


def run_ffmpeg(*arguments):
    return subprocess.run(["ffmpeg", "-v", "error", *arguments], check=True, capture_output=True)


def write_audio(path, samples, sample_rate=16000, subtype=None):
    container, subtype = ("OGG", "OPUS") if path.suffix == ".opus" else (None, subtype)
    soundfile.write(path, samples, sample_rate, subtype, format=container)


def probe_file(path):
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_format", "-show_streams", path]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.fixture(name="tone")
def create_tone(rng):
    return 0.8 * np.sin(np.arange(20001)[:, None] * [0.05, 0.11]) + 0.01 * rng.normal(size=(20001, 2))


@pytest.mark.parametrize(
    ("suffix", "container", "subtype"),
    [("wav", "WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")]
    + [("wav", "RF64", "PCM_24"), ("WAV", "WAVEX", "FLOAT"), ("flac", "FLAC", "PCM_24"), ("aif", "AIFF", "PCM_16")],
)
def test_lossless_round_trip_is_bit_exact(tmp_path, tone, suffix, container, subtype):
    source, target = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    with soundfile.SoundFile(source, "w", 22050, 2, subtype, format=container) as file:
        file.title = TAGS["artist"]
        file.write(np.clip(1.3 * tone, -1, 0.9999))
    assert not copy_audio(source, target)
    with soundfile.SoundFile(target) as file:
        assert (file.format, file.subtype, file.samplerate, file.title) == (container, subtype, 22050, TAGS["artist"])
        np.testing.assert_array_equal(file.read(), soundfile.read(source)[0])


@pytest.mark.parametrize("suffix", ["flac", "ogg", "opus", "mp3"])
def test_conversion_preserves_length_and_tags(tmp_path, tone, suffix):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", 48000, 2) as file:
        for name, text in TAGS.items():
            setattr(file, name, text)
        file.write(tone)
    copy_audio(tmp_path / "a.wav", tmp_path / f"b.{suffix}")
    assert not copy_audio(tmp_path / f"b.{suffix}", tmp_path / f"c.{suffix}")
    with soundfile.SoundFile(tmp_path / f"c.{suffix}") as file:
        assert TAGS.items() <= file.copy_metadata().items()
        assert np.std(file.read() - tone) < 0.05


@requires_ffmpeg
@pytest.mark.parametrize("suffix", ["flac", "ogg", "opus", "mp3", "aiff"])
def test_write_preserves_or_reports_uncommon_tags(tmp_path, tone, suffix):
    soundfile.write(tmp_path / "a.wav", tone, 48000)
    source, target = tmp_path / f"b.{suffix}", tmp_path / f"c.{suffix}"
    long_text = "x" * 70000  # spans Ogg pages
    run_ffmpeg(
        "-i",
        tmp_path / "a.wav",
        "-metadata",
        "composer=Danzi",
        "-metadata",
        f"notes={long_text}",
        "-write_id3v2",
        "1",
        source,
    )
    assert not copy_audio(source, target)
    probe = subprocess.run(["ffprobe", "-show_format", "-show_streams", target], capture_output=True, text=True).stdout
    assert "composer=Danzi" in probe
    assert long_text in probe
    assert not run_ffmpeg("-i", target, "-f", "null", "-").stderr
    assert "not kept in .wav" in copy_audio(source, tmp_path / "d.wav")


def test_write_preserves_unknown_chunk(tmp_path, tone):
    soundfile.write(tmp_path / "a.wav", tone, 48000)
    chunk = b"iXML" + (5).to_bytes(4, "little") + b"<a/> \0"
    plain = (tmp_path / "a.wav").read_bytes()
    size = (len(plain) + len(chunk) - 8).to_bytes(4, "little")
    (tmp_path / "a.wav").write_bytes(b"RIFF" + size + plain[8:36] + chunk + plain[36:])
    assert not copy_audio(tmp_path / "a.wav", tmp_path / "b.wav")
    assert (tmp_path / "b.wav").read_bytes() == b"RIFF" + size + plain[8:] + chunk
    assert "iXML" in copy_audio(tmp_path / "a.wav", tmp_path / "b.flac")


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_source_slices_match_full_decode(tmp_path, tone, rng, suffix):
    soundfile.write(tmp_path / f"a.{suffix}", tone, 16000)
    expected, source = (
        soundfile.read(tmp_path / f"a.{suffix}")[0],
        registry.read_signal(tmp_path / f"a.{suffix}").samples,
    )
    for start, length in zip(rng.integers(0, 21000, 40), rng.integers(0, 6000, 40), strict=True):
        for span in (slice(start, start + length), slice(start + length // 2, start + 2 * length)):
            np.testing.assert_allclose(source[span], expected[span], atol=1e-6)


def test_write_saturates_or_attenuates_overload(tmp_path, tone):
    soundfile.write(tmp_path / "a.wav", tone, 16000)
    assert "saturated" in copy_audio(tmp_path / "a.wav", tmp_path / "b.wav", gain=2)
    np.testing.assert_allclose(soundfile.read(tmp_path / "b.wav")[0], np.clip(2 * tone, -1, 1), atol=1e-4)
    assert "lowered" in copy_audio(tmp_path / "a.wav", tmp_path / "c.wav", gain=2, fit_peak=True)
    np.testing.assert_allclose(soundfile.read(tmp_path / "c.wav")[0], 0.99 * tone / np.abs(tone).max(), atol=1e-4)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_rejects_truncated_file(tmp_path, tone, suffix):
    path = tmp_path / f"a.{suffix}"
    write_audio(path, np.tile(tone, (4, 1)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(FileFormatError, match="truncated"):
        copy_audio(path, tmp_path / "b.wav")
    assert list(tmp_path.iterdir()) == [path]


@requires_ffmpeg
@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "opus", "au", "aiff", "w64"])
def test_read_accepts_unknown_length(tmp_path, tone, rng, suffix):
    soundfile.write(tmp_path / "a.wav", np.concatenate([rng.uniform(-1, 1, (9000, 2)), 0 * tone, tone]), 16000)
    (tmp_path / f"b.{suffix}").write_bytes(run_ffmpeg("-i", tmp_path / "a.wav", "-f", suffix, "-").stdout)
    copy_audio(tmp_path / f"b.{suffix}", tmp_path / "c.wav")
    assert 0 <= soundfile.info(tmp_path / "c.wav").frames - 49002 < 2400


@requires_ffmpeg
def test_read_rejects_mp3_with_underestimated_length(tmp_path, tone, rng):
    soundfile.write(tmp_path / "a.wav", np.concatenate([rng.uniform(-1, 1, (9000, 2)), 0 * tone, tone, tone]), 16000)
    (tmp_path / "b.mp3").write_bytes(run_ffmpeg("-i", tmp_path / "a.wav", "-q:a", "2", "-f", "mp3", "-").stdout)
    with pytest.raises(FileFormatError, match=r"true length.*ffmpeg"):
        registry.read_signal(tmp_path / "b.mp3")


@pytest.mark.parametrize(("suffix", "sample_rate"), [("mp3", 96000), ("opus", 44100), ("ogg", 384000)])
def test_check_writable_rejects_unsupported_sample_rate(tmp_path, tone, suffix, sample_rate):
    soundfile.write(tmp_path / "a.wav", tone, sample_rate)
    with pytest.raises(FileFormatError, match=f"{sample_rate} Hz"):
        registry.check_writable(registry.read_signal(tmp_path / "a.wav"), tmp_path / f"b.{suffix}")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_round_trip_preserves_samples_and_reports_lost_tags(tmp_path, suffix, seed):
    rng = np.random.default_rng([seed, SUFFIXES.index(suffix)])
    is_lossy = suffix in ("ogg", "opus", "mp3")
    channel_count = rng.integers(1, 3 if is_lossy else 9)
    samples = 0.5 * np.sin(np.arange(rng.integers(3000, 9000))[:, None] * rng.uniform(0.02, 0.2, channel_count))
    sample_rate = int(rng.choice([8000, 16000, 48000]))
    subtype = rng.choice(["PCM_16", "PCM_24"]).item()
    tags = {name: "".join(rng.choice([*"abé語=;"], rng.integers(1, 99))) for name in ("title", "comment", "album")}
    paths = [tmp_path / name for name in ("a.flac", f"b.{suffix}", f"c.{suffix}", "d.flac")]
    with soundfile.SoundFile(paths[0], "w", sample_rate, channel_count, subtype) as file:
        for name, text in tags.items():
            setattr(file, name, text)
        file.write(samples)
    notes = copy_audio(paths[0], paths[1])
    assert "not kept" not in copy_audio(paths[1], paths[2])
    copy_audio(paths[2], paths[3])
    with soundfile.SoundFile(paths[3]) as file:
        assert file.samplerate == sample_rate
        assert all(getattr(file, name) == text or name in notes for name, text in tags.items())
        error = file.read(always_2d=True) - soundfile.read(paths[0], always_2d=True)[0]
    assert error.std() <= (0.03 if is_lossy else 0)


@requires_ffmpeg
@pytest.mark.parametrize("layout", ["3.0", "5.1", "7.1"])
def test_conversion_preserves_speakers(tmp_path, layout):
    channel_count = sum(map(int, layout.split(".")))
    frequencies = [400, 600, 1000, 60, 1400, 1800, 2200, 2600][:channel_count]
    tones = "|".join(f"0.2*sin(2*PI*{frequency}*t)" for frequency in frequencies)
    paths = [tmp_path / f"a.{suffix}" for suffix in ("ogg", "caf", "opus", "flac", "aiff", "oga", "wav")]
    run_ffmpeg("-f", "lavfi", "-i", f"aevalsrc={tones}:c={layout}:s=8000:d=0.25", paths[0])
    for source, target in itertools.pairwise(paths):
        assert "layout" not in copy_audio(source, target)
        if target.suffix in (".opus", ".aiff", ".wav"):
            decoded = np.frombuffer(run_ffmpeg("-i", target, "-ar", "8000", "-f", "f32le", "-").stdout, "<f4")
            spectra = np.fft.rfft(decoded.reshape(-1, channel_count), 400, axis=0)
            assert (20 * np.abs(spectra).argmax(axis=0)).tolist() == frequencies
    assert probe_file(paths[-1])["streams"][0]["channel_layout"] == layout


def test_write_preserves_or_reports_uncommon_layout(tmp_path, rng):
    soundfile.write(tmp_path / "plain.wav", rng.normal(0, 0.1, (999, 4)), 48000, format="WAVEX")
    data = (tmp_path / "plain.wav").read_bytes()
    mask = struct.pack("<I", 0x107)  # FL FR FC BC
    (tmp_path / "a.wav").write_bytes(data[:40] + mask + data[44:])
    copy_audio(tmp_path / "a.wav", tmp_path / "b.flac")
    copy_audio(tmp_path / "b.flac", tmp_path / "c.wav")
    assert (tmp_path / "c.wav").read_bytes()[40:44] == mask
    assert "FL FR BL BR" in copy_audio(tmp_path / "a.wav", tmp_path / "b.ogg")
    assert "channel layout" in copy_audio(tmp_path / "a.wav", tmp_path / "b.au")
    ambisonic_format = bytes(4) + bytes.fromhex("010000002107d3118644c8c1ca000000")
    (tmp_path / "a.wav").write_bytes(data[:40] + ambisonic_format + data[60:])
    assert not copy_audio(tmp_path / "a.wav", tmp_path / "b.wav")
    assert (tmp_path / "b.wav").read_bytes()[40:60] == ambisonic_format
    assert "ambisonic" in copy_audio(tmp_path / "a.wav", tmp_path / "b.flac")


@pytest.mark.parametrize("suffix", ["ogg", "opus"])
def test_read_joins_chained_ogg(tmp_path, tone, suffix):
    paths = [tmp_path / f"{name}.{suffix}" for name in ("a", "b", "c", "chain")]
    write_audio(paths[0], tone)
    write_audio(paths[1], tone[:7000, ::-1])
    write_audio(paths[2], tone[:, 0])
    paths[3].write_bytes(paths[0].read_bytes() + paths[1].read_bytes())
    assert "2 chained" in copy_audio(paths[3], tmp_path / "out.wav", dtype=np.dtype("float32"))
    expected = np.concatenate([soundfile.read(path)[0] for path in paths[:2]])
    np.testing.assert_allclose(soundfile.read(tmp_path / "out.wav")[0], expected, atol=1e-6)
    paths[3].write_bytes(paths[0].read_bytes() + paths[2].read_bytes())
    with pytest.raises(FileFormatError, match="channel count"):
        registry.read_signal(paths[3])
    paths[3].write_bytes(paths[0].read_bytes() + paths[1].read_bytes()[:20])
    with pytest.raises(FileFormatError, match="truncated"):
        registry.read_signal(paths[3])


def test_read_rejects_concatenated_mp3(tmp_path, tone):
    write_audio(tmp_path / "a.mp3", tone)
    (tmp_path / "b.mp3").write_bytes(2 * (tmp_path / "a.mp3").read_bytes())
    with pytest.raises(FileFormatError, match="true length"):
        registry.read_signal(tmp_path / "b.mp3")


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_read_accepts_placeholder_wav_size(tmp_path, tone, size):
    soundfile.write(tmp_path / "a.wav", tone, 16000)
    data = (tmp_path / "a.wav").read_bytes()
    (tmp_path / "b.wav").write_bytes(
        b"RIFF" + struct.pack("<I", size) + data[8:40] + struct.pack("<I", size) + data[44:]
    )
    assert not copy_audio(tmp_path / "b.wav", tmp_path / "c.wav")
    assert (tmp_path / "c.wav").read_bytes() == data


@pytest.mark.parametrize("suffix", ["mp3", "flac"])
def test_write_preserves_trailing_tags(tmp_path, tone, suffix):
    item = struct.pack("<II", 8, 0) + b"Catalog\0CAT-0042"
    trailer = item + b"APETAGEX" + struct.pack("<IIII8x", 2000, len(item) + 32, 1, 0) + b"TAGTitle".ljust(128, b"\0")
    source = tmp_path / f"a.{suffix}"
    write_audio(source, tone)
    source.write_bytes(source.read_bytes() + trailer)
    assert not copy_audio(source, tmp_path / f"b.{suffix}")
    assert (tmp_path / f"b.{suffix}").read_bytes().endswith(trailer)
    assert "APEv2" in copy_audio(source, tmp_path / "b.wav")


def test_conversion_decodes_latin1_info_tags(tmp_path, tone):
    write_audio(tmp_path / "a.wav", tone)
    body = (tmp_path / "a.wav").read_bytes()[8:] + b"LIST\x1c\0\0\0INFOINAM\6\0\0\0\xc9tude\0IENG\2\0\0\0X\0"
    (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert not copy_audio(tmp_path / "a.wav", tmp_path / "b.flac")
    assert registry.read_signal(tmp_path / "b.flac").metadata.header.tags == [("title", "Étude"), ("ieng", "X")]
    assert "ieng" in copy_audio(tmp_path / "a.wav", tmp_path / "b.aiff")


@pytest.mark.parametrize(
    ("suffix", "bitrate"), [("mp3", 320_000), ("mp3", 64_000), ("opus", 300_000), ("ogg", 400_000)]
)
def test_write_applies_and_preserves_bitrate(tmp_path, rng, suffix, bitrate):
    soundfile.write(tmp_path / "a.wav", rng.normal(0, 0.1, (48000, 2)), 48000)
    copy_audio(tmp_path / "a.wav", tmp_path / f"b.{suffix}", bitrate=bitrate)
    assert not copy_audio(tmp_path / f"b.{suffix}", tmp_path / f"c.{suffix}")
    first, second = (8 * (tmp_path / f"{name}.{suffix}").stat().st_size for name in "bc")
    assert first == pytest.approx(bitrate, rel=0.3 if suffix == "ogg" else 0.1)
    assert second >= 0.9 * first
    assert soundfile.info(tmp_path / f"c.{suffix}").frames == 48000


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("wav", {"bitrate": 64_000}),
        ("mp3", {"bitrate": 100_000}),
        ("opus", {"bitrate": 900_000}),
        ("flac", {"dtype": np.dtype("float32")}),
    ],
)
def test_check_writable_rejects_unsupported_option(tmp_path, tone, suffix, options):
    write_audio(tmp_path / "a.wav", tone)
    with pytest.raises(FileFormatError, match=r"--bitrate|float32"):
        copy_audio(tmp_path / "a.wav", tmp_path / f"b.{suffix}", **options)


@pytest.mark.skipif(sys.platform != "linux", reason="requires /proc and file names that are arbitrary bytes")
def test_write_closes_input_with_non_utf8_name(tmp_path, tone):
    write_audio(tmp_path / "a.wav", tone)
    path = (tmp_path / "a.wav").rename(tmp_path / os.fsdecode(b"caf\xe9.wav"))
    signal = registry.read_signal(path)
    registry.write_signal(path, replace(signal, samples=signal.samples[:100]))
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().parent == tmp_path]
    assert registry.read_signal(path).samples.shape == (100, 2)


@requires_ffmpeg
def test_read_takes_first_stream_of_multiplexed_ogg(tmp_path, tone):
    write_audio(tmp_path / "a.wav", tone)
    run_ffmpeg("-i", tmp_path / "a.wav", "-map", "0", "-map", "0", tmp_path / "b.ogg")
    assert "multiplexed" in copy_audio(tmp_path / "b.ogg", tmp_path / "c.ogg")
    assert np.std(soundfile.read(tmp_path / "c.ogg")[0] - tone) < 0.05
