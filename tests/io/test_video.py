import json
import shutil
import subprocess
import warnings
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from circlet.io import registry
from circlet.io.signal_file import FileFormatError, WriteOptions
from circlet.pipeline import video

av = pytest.importorskip("av")
pytestmark = [
    pytest.mark.skipif(not shutil.which("ffmpeg"), reason="requires ffmpeg"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

FRAMES = "-f lavfi -i testsrc=s=64x48:r=10:d=0.8"
CHIRP = "-f lavfi -i aevalsrc=0.4*sin(2*PI*(200+900*t)*t):s=48000:d=0.8"


def run_ffmpeg(arguments, *paths):
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", *arguments.split(), *paths]
    process = subprocess.run(command, check=True, capture_output=True)
    assert not process.stderr
    return process.stdout


def probe_file(path):
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_format", "-show_streams", "-show_chapters", path]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def decode_video(path, pixel_format="yuv444p"):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        return np.array([frame.time for frame in frames]), np.array([f.to_ndarray(format=pixel_format) for f in frames])


def measure_audio_offset(path):
    """Return the time of the chirp's start, relative to the first frame if there is one."""
    with av.open(path) as container:
        frames = list(container.decode(audio=0))
        video_start = decode_video(path)[0][0] if container.streams.video else 0
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames]).astype(float)
    times = np.arange(38400) / 48000
    spectra = (
        np.fft.rfft(samples, 1 << 17) * np.fft.rfft(np.sin(2 * np.pi * (200 + 900 * times) * times), 1 << 17).conj()
    )
    return frames[0].time + (np.roll(np.fft.irfft(spectra), 9999).argmax() - 9999) / 48000 - video_start


def copy_video(source, target, frame_filter=lambda frames: frames, audio_task=lambda signal: signal, **keywords):
    """Re-encode a file, and return the notes."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        video.process_video(source, target, frame_filter=frame_filter, audio_task=audio_task, **keywords)
    return " ".join(str(note.message) for note in notes)


@pytest.mark.parametrize(
    ("suffix", "codecs"),
    [
        ("mp4", "-c:v libx264 -pix_fmt yuv420p"),
        ("mp4", "-c:v libx265 -x265-params log-level=none -pix_fmt yuv420p10le"),
        ("mov", "-c:v prores_ks -pix_fmt yuv422p10le -c:a pcm_s16le"),
        ("mkv", "-c:v ffv1 -pix_fmt yuv444p -c:a flac"),
        ("mkv", "-c:v libx264 -pix_fmt yuv420p -c:a aac"),
        ("webm", "-c:v libvpx-vp9 -pix_fmt yuv420p -c:a libopus"),
    ],
)
def test_round_trip_preserves_streams_timing_and_color(tmp_path, suffix, codecs):
    source = tmp_path / f"a.{suffix}"
    target = tmp_path / f"b.{suffix}"
    color = "-color_range tv -colorspace bt709 -color_primaries bt709 -color_trc bt709"
    variable_rate = r"-vf select=not(eq(n\,3)),setsar=4/3 -fps_mode vfr"
    tags = "-metadata title=Été -metadata:s:a language=fra"
    run_ffmpeg(f"{FRAMES} -itsoffset 0.25 {CHIRP} {variable_rate} {codecs} {color} {tags}", source)
    assert not copy_video(source, target)
    expected, actual = map(probe_file, (source, target))
    keys = ["codec_name", "pix_fmt", "width", "sample_aspect_ratio", "color_range", "color_space", "color_transfer"]
    for expected_stream, stream in zip(expected["streams"], actual["streams"], strict=True):
        assert [stream.get(key) for key in keys] == [expected_stream.get(key) for key in keys]
    assert actual["format"]["tags"]["title"] == "Été"
    assert actual["streams"][1]["tags"]["language"] == "fra"
    (expected_times, expected_frames), (times, frames) = map(decode_video, (source, target))
    np.testing.assert_allclose(times - times[0], expected_times - expected_times[0], atol=1e-3)
    assert np.std(frames - expected_frames.astype(float)) <= (0 if "ffv1" in codecs else 4)
    assert measure_audio_offset(target) == pytest.approx(measure_audio_offset(source), abs=0.002)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("mkv", "ffv1 -pix_fmt bgr0"),
        ("mkv", "ffv1 -pix_fmt gray16le"),
        ("mkv", "ffv1 -pix_fmt yuva420p -s 61x47"),
        ("mp4", "libx264 -qp 0 -pix_fmt yuvj420p"),
        ("mp4", "libx264rgb -qp 0"),
        ("avi", "rawvideo -pix_fmt bgr24"),
        ("avi", "huffyuv -pix_fmt yuv422p"),
        ("y4m", "wrapped_avframe -pix_fmt yuv420p"),
    ],
)
def test_lossless_round_trip_is_bit_exact(tmp_path, suffix, options):
    from circlet.io.video.frames import read_plane_groups, write_plane_groups

    paths = [tmp_path / f"{name}.{suffix}" for name in "abc"]
    run_ffmpeg(f"{FRAMES} -c:v {options}", paths[0])
    assert not copy_video(*paths[:2], lambda frames: (write_plane_groups(f, read_plane_groups(f)) for f in frames))
    assert not copy_video(*paths[1:], video.build_frame_filter(lambda signal: signal))
    assert run_ffmpeg(f"-i {paths[2]} -f md5 -") == run_ffmpeg(f"-i {paths[0]} -f md5 -")


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_write_copies_other_streams_and_chapters(tmp_path, suffix):
    (tmp_path / "a.srt").write_text("1\n00:00:00,200 --> 00:00:00,600\nHello\n")
    (tmp_path / "a.txt").write_text(";FFMETADATA1\nmake=X\n[CHAPTER]\nTIMEBASE=1/10\nSTART=0\nEND=5\ntitle=One\n")
    source = tmp_path / f"a.{suffix}"
    target = tmp_path / f"b.{suffix}"
    inputs = f"{FRAMES} {CHIRP} -i {tmp_path}/a.srt -i {tmp_path}/a.txt -map 0 -map 1 -map 1 -map 2 -map_metadata 3"
    options = {
        "mp4": "-c:s mov_text -movflags use_metadata_tags -timecode 01:00:00:00",
        "mkv": f"-attach {tmp_path}/a.txt -metadata:s:t mimetype=text/plain",
    }
    run_ffmpeg(f"{inputs} -pix_fmt yuv420p -c:a aac {options[suffix]}", source)
    assert copy_video(source, target, frame_filter=None) == "audio stream 2 was copied without restoration"
    for stream in ("v", "a:1", "s"):
        checksums = [run_ffmpeg(f"-i {path} -map 0:{stream} -c copy -f md5 -") for path in (source, target)]
        assert checksums[0] == checksums[1]
    expected, actual = map(probe_file, (source, target))
    assert sorted(s["codec_type"] for s in actual["streams"]) == sorted(s["codec_type"] for s in expected["streams"])
    assert [chapter["tags"]["title"] for chapter in actual["chapters"]] == ["One"]
    assert {name.lower(): text for name, text in actual["format"]["tags"].items()}["make"] == "X"
    assert "subtitle stream" in copy_video(source, tmp_path / "c.avi")
    with pytest.raises(FileFormatError, match="h264 video"):
        copy_video(source, tmp_path / "c.webm", frame_filter=None)


@pytest.mark.parametrize("codec", ["aac", "alac"])
def test_m4a_round_trip_preserves_length_tags_and_cover(tmp_path, codec):
    run_ffmpeg(f"{FRAMES} -frames 1", tmp_path / "cover.png")
    cover = f"-i {tmp_path}/cover.png -map 0 -map 1 -c:v copy -disposition:v attached_pic"
    run_ffmpeg(f"{CHIRP} {cover} -c:a {codec} -metadata title=Memo -metadata track=3", tmp_path / "a.m4a")
    signal = registry.read_signal(tmp_path / "a.m4a")
    assert (signal.samples.shape, signal.sample_rate) == ((38400, 1), 48000)
    expected = signal.samples[:]
    np.testing.assert_array_equal(signal.samples[9000:9100], expected[9000:9100])
    with warnings.catch_warnings(action="error"):
        registry.write_signal(tmp_path / "b.m4a", signal)
    assert np.std(registry.read_signal(tmp_path / "b.m4a").samples[:] - expected) <= (0.01 if codec == "aac" else 0)
    assert [stream["codec_name"] for stream in probe_file(tmp_path / "b.m4a")["streams"]] == [codec, "png"]
    with pytest.warns(UserWarning, match="cover art"):
        registry.write_signal(tmp_path / "c.flac", registry.read_signal(tmp_path / "b.m4a"))
    with soundfile.SoundFile(tmp_path / "c.flac") as file:
        assert (file.title, file.tracknumber, file.frames) == ("Memo", "3", 38400)


def test_write_applies_bitrate_dtype_and_speakers(tmp_path, rng):
    samples = rng.normal(0, 0.05, (48000, 6)) * [1, 2, 3, 0, 4, 5] / 2
    soundfile.write(tmp_path / "a.ogg", samples[:, [0, 2, 1, 4, 5, 3]], 48000)
    signal = registry.read_signal(tmp_path / "a.ogg")
    registry.write_signal(tmp_path / "b.m4a", signal, WriteOptions(bitrate=400_000))
    assert int(probe_file(tmp_path / "b.m4a")["streams"][0]["bit_rate"]) == pytest.approx(400_000, rel=0.2)
    registry.write_signal(tmp_path / "b.mka", signal, WriteOptions(dtype=np.dtype("float32")))
    for name in ("b.m4a", "b.mka"):
        assert registry.read_signal(tmp_path / name).samples[:].std(axis=0).argsort().tolist() == [3, 0, 1, 2, 4, 5]
    with pytest.raises(FileFormatError, match="float32"):
        registry.check_writable(signal, tmp_path / "b.m4a", WriteOptions(dtype=np.dtype("float32")))


def test_read_fills_gap_in_audio_timestamps(tmp_path):
    run_ffmpeg(rf"{CHIRP} -af aselect=not(between(t\,0.3\,0.5)) -c:a pcm_f32le", tmp_path / "a.mka")
    with pytest.warns(UserWarning, match="silence"):
        samples = registry.read_signal(tmp_path / "a.mka").samples[:]
    assert len(samples) == pytest.approx(38400, abs=48)
    assert not samples[17000:23000].any()


@pytest.mark.parametrize("options", ["mp4", "mp4 -movflags faststart", "matroska", "avi"])
def test_read_rejects_truncated_container(tmp_path, options):
    path = tmp_path / "a.mp4"
    run_ffmpeg(f"{FRAMES} {CHIRP} -f {options}", path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 8 // 10])
    with pytest.raises(FileFormatError, match="truncated"):
        copy_video(path, tmp_path / "b.mkv")
    assert list(tmp_path.iterdir()) == [path]


def test_read_accepts_matroska_from_pipe(tmp_path):
    (tmp_path / "a.mkv").write_bytes(run_ffmpeg(f"{FRAMES} {CHIRP} -f matroska -"))
    copy_video(tmp_path / "a.mkv", tmp_path / "b.mp4")
    assert len(decode_video(tmp_path / "b.mp4")[0]) == 8


def test_read_rejects_playlist(tmp_path):
    run_ffmpeg(CHIRP, tmp_path / "a.m4a")
    (tmp_path / "b.m4a").write_text("ffconcat version 1.0\nfile a.m4a\n")
    with pytest.raises(FileFormatError, match="not a valid"):
        registry.read_signal(tmp_path / "b.m4a")


def test_frame_filter_sees_upright_rgb_and_can_enlarge(tmp_path):
    run_ffmpeg(f"{FRAMES} -vf scale=out_color_matrix=bt709 -pix_fmt yuv444p -colorspace bt709", tmp_path / "plain.mp4")
    with av.open(tmp_path / "plain.mp4") as source, av.open(tmp_path / "a.mp4", "w") as rotated:
        stream = rotated.add_stream_from_template(source.streams[0])
        stream.set_display_rotation(90)
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            rotated.mux(packet)
    displayed = np.frombuffer(run_ffmpeg(f"-i {tmp_path}/a.mp4 -f rawvideo -pix_fmt rgb24 -"), np.uint8)
    displayed = displayed.reshape(8, 64, 48, 3)
    assert np.abs(video.read_video_frame(tmp_path / "a.mp4").samples - displayed[0]).mean() < 1
    enlarge = video.build_frame_filter(lambda frame: replace(frame, samples=frame.samples.repeat(2, 0).repeat(2, 1)))
    copy_video(tmp_path / "a.mp4", tmp_path / "b.mp4", enlarge)
    enlarged = np.frombuffer(run_ffmpeg(f"-i {tmp_path}/b.mp4 -f rawvideo -pix_fmt rgb24 -"), np.uint8)
    assert np.abs(enlarged.reshape(8, 128, 96, 3)[:, ::2, ::2] - displayed.astype(float)).mean() < 2
    run_ffmpeg(f"{FRAMES} -pix_fmt yuv420p", tmp_path / "subsampled.mp4")
    pad = video.build_frame_filter(
        lambda frame: replace(frame, samples=np.pad(frame.samples, [(0, 3), (0, 5), (0, 0)]))
    )
    copy_video(tmp_path / "subsampled.mp4", tmp_path / "padded.mp4", pad)
    assert decode_video(tmp_path / "padded.mp4")[1].shape == (8, 3, 50, 68)
    with pytest.raises(FileFormatError, match="limit"):
        copy_video(tmp_path / "a.mp4", tmp_path / "c.mp4", enlarge, scale_factor=1000)


@pytest.mark.parametrize("options", ["-pix_fmt yuv420p -s 95x71", "-pix_fmt yuv422p -vf setfield=tff -field_order tt"])
def test_temporal_filter_reduces_noise_of_file(tmp_path, options):
    run_ffmpeg(f"-f lavfi -i smptebars=s=128x96:r=10:d=0.6 -c:v ffv1 {options}", tmp_path / "clean.mkv")
    run_ffmpeg(f"-i {tmp_path}/clean.mkv -vf noise=alls=20:allf=t -c:v ffv1", tmp_path / "noisy.mkv")
    copy_video(tmp_path / "noisy.mkv", tmp_path / "full.mkv", video.build_temporal_filter())
    copy_video(tmp_path / "noisy.mkv", tmp_path / "none.mkv", video.build_temporal_filter(strength=0))
    clean, noisy, full, none = (
        decode_video(tmp_path / f"{name}.mkv")[1] for name in ("clean", "noisy", "full", "none")
    )
    assert np.std(full - clean.astype(float)) < 0.4 * np.std(noisy - clean.astype(float))
    np.testing.assert_array_equal(none, noisy)
    field_orders = [probe_file(tmp_path / f"{name}.mkv")["streams"][0]["field_order"] for name in ("noisy", "full")]
    assert field_orders[0] == field_orders[1]


def test_write_preserves_or_reports_hdr_metadata(tmp_path):
    display = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
    parameters = f"log-level=none:master-display={display}:max-cll=1000,400"
    run_ffmpeg(f"{FRAMES} -c:v libx265 -pix_fmt yuv420p10le -x265-params {parameters}", tmp_path / "a.mp4")
    assert not copy_video(tmp_path / "a.mp4", tmp_path / "b.mp4")
    assert f"master-display={display}".encode() in (tmp_path / "b.mp4").read_bytes()
    assert b"cll=1000,400" in (tmp_path / "b.mp4").read_bytes()
    assert "HDR" in copy_video(tmp_path / "a.mp4", tmp_path / "b.webm")
