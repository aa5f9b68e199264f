"""The commands on video files: which streams each one restores."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

av = pytest.importorskip("av")


@pytest.fixture(autouse=True)
def _write_video(clean_image, melody, rng):
    """Write in.mkv: 6 lossless gray frames with noise of sigma 10, and the melody with noise."""
    with av.open("in.mkv", "w") as container:
        video = container.add_stream("ffv1", rate=3, width=64, height=48, pix_fmt="gray")
        audio = container.add_stream("flac", rate=16000, layout="mono")
        for _ in range(6):
            pixels = np.rint(clean_image[:48, :64] + rng.normal(0, 10, (48, 64))).clip(0, 255).astype(np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        samples = (2**15 * (melody + rng.normal(0, 0.03, len(melody)))).astype(np.int16)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate = 16000
        frame.pts = 0
        container.mux([*audio.encode(frame), *audio.encode(), *video.encode()])


def decode_streams(name):
    with av.open(name) as container:
        frames = np.array([frame.to_ndarray(format="gray") for frame in container.decode(video=0)], float)
    with av.open(name) as container:
        return frames, np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])


@pytest.mark.parametrize(
    ("command", "changes_frames", "changes_audio"),
    [
        ("denoise --sigma 10", True, True),
        ("denoise --model sound", True, True),
        ("denoise --streams audio", False, True),
        ("denoise --streams video", True, False),
        ("inpaint --range 1-1.01", False, True),
        ("inpaint --mask mask.png", True, False),
    ],
)
def test_command_restores_selected_streams(run_cli, clean_image, command, changes_frames, changes_audio):
    Image.fromarray(np.eye(48, 64, dtype=bool)).save("mask.png")
    run_cli(f"{command} in.mkv -o out.mkv --preset fast")
    input_frames, input_audio = decode_streams("in.mkv")
    frames, audio = decode_streams("out.mkv")
    assert (frames.shape, audio.shape) == (input_frames.shape, input_audio.shape)
    assert ((frames != input_frames).any(), (audio != input_audio).any()) == (changes_frames, changes_audio)
    if changes_frames and command.startswith("denoise"):
        assert np.std(frames - clean_image[:48, :64]) < 7


def test_preview_shows_frame_or_audio(run_cli):
    assert run_cli("denoise in.mkv --preview frame.png --json").fields["shape"] == [48, 64, 3]
    assert run_cli("denoise in.mkv --preview audio.png --streams audio --json").fields["sample_rate"] == 16000


def test_residual_of_frames_is_rejected(run_cli):
    assert "--residual" in run_cli("denoise in.mkv -o out.mkv --residual removed.mkv", status=1).stderr
    assert not Path("out.mkv").exists()
