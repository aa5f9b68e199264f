"""Training mixtures for the speech network, drawn on the training device."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import torch
from scipy import signal
from torch import Tensor
from torch.nn import functional

from training.audio.synthesis import normalize_rms, read_mono, synthesize_music
from training.speech.network import HOP_SIZE, SAMPLE_RATE
from training.speech.synthesis import synthesize_event, synthesize_singing

BANK_RATE = 48_000
GATHER_RATIO = 1.25  # excerpts are interpolated at 20 kHz, then low-pass filtered to 16 kHz
MIN_SPEECH_POWER = 0.1  # of an excerpt, relative to its recording
HELD_OUT_NOISES = ("keyboard", "dog", "door", "wind", "ambience_wind", "car_horn")
VOCAL_NOISES = ("laughing", "breathing")  # a talker's own sounds are not noise
HELD_OUT_SPEAKERS = slice(7, None, 24)
MUSIC_PREFIXES = ("brahms", "tchaikovsky", "macleod", "hobbs")
MUSIC_START_SECONDS = 20  # the benchmarks use what comes before


def read_recording(path: Path, start_seconds: int = 0) -> np.ndarray:
    """Return a file as mono samples of unit RMS at `BANK_RATE`."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return convert_to_bank_format(samples[start_seconds * rate :].mean(axis=1), rate)


def convert_to_bank_format(samples: np.ndarray, rate: int) -> np.ndarray:
    """Resample to `BANK_RATE` and normalize the RMS."""
    return normalize_rms(signal.resample_poly(samples, BANK_RATE, rate, window=("kaiser", 7))).astype(np.float16)


def synthesize_recording(kind: str, seed: int, speech_path: Path) -> np.ndarray:
    """Return one synthetic recording of `kind`."""
    rng = np.random.default_rng([seed, len(kind)])
    if kind == "singing":
        samples = synthesize_singing(rng, read_mono(speech_path))
    else:
        samples = synthesize_music(rng) if kind == "music" else synthesize_event(rng)
    return convert_to_bank_format(np.nan_to_num(samples), SAMPLE_RATE)


def load_recordings(data_directory: Path, synthetic_fraction: float, job_count: int) -> dict[str, list[np.ndarray]]:
    """Return the recordings by kind, with this fraction of the synthetic ones."""
    audio = data_directory / "audio"
    speech = sorted((audio / "open_train/speech").iterdir())
    del speech[HELD_OUT_SPEAKERS]
    speech += sorted((audio / "speech/train").glob("*.flac"))
    excluded = HELD_OUT_NOISES + VOCAL_NOISES
    noise = [path for path in sorted((audio / "open_train/noise").iterdir()) if not path.name.startswith(excluded)]
    music = [path for path in sorted((audio / "music").iterdir()) if path.name.startswith(MUSIC_PREFIXES)]
    short_speech = [path for path in speech if not path.name.startswith("voicebank")]
    with ProcessPoolExecutor(job_count) as pool:
        futures = {
            "speech": [pool.submit(read_recording, path) for path in speech],
            "noise": [pool.submit(read_recording, path) for path in noise],
            "recorded_music": [pool.submit(read_recording, path, MUSIC_START_SECONDS) for path in music],
        }
        for kind, count in (("music", 256), ("singing", 128), ("events", 1024)):
            futures[kind] = [
                pool.submit(synthesize_recording, kind, seed, short_speech[seed % len(short_speech)])
                for seed in range(round(count * synthetic_fraction))
            ]
        return {kind: [future.result() for future in members] for kind, members in futures.items()}


@dataclass
class Batch:
    """Signals of shape (batch, n_samples), and labels of shape (batch,)."""

    noisy: Tensor
    speech: Tensor
    steady_noise: Tensor
    is_music: Tensor
    has_steady_noise: Tensor
    has_noise: Tensor


class MixtureSampler:
    """Draw augmented mixtures. Sources are combined as half spectra of `clip_size` samples, of unit power."""

    def __init__(self, recordings: dict[str, list[np.ndarray]], device: torch.device, clip_size: int) -> None:
        self.device = device
        self.clip_size = clip_size
        self.banks = {}
        for kind, members in recordings.items():
            lengths = torch.tensor([len(member) for member in members], device=device)
            self.banks[kind] = torch.from_numpy(np.concatenate(members)).to(device), lengths
        self.frequency = torch.fft.rfftfreq(self.clip_size, 1 / SAMPLE_RATE, device=device)
        self.time = torch.arange(self.clip_size, device=device) / SAMPLE_RATE

    def draw_uniform(self, count: int, low: float = 0, high: float = 1) -> Tensor:
        """Return a column of uniform variates."""
        return low + (high - low) * torch.rand(count, 1, device=self.device)

    def draw_log_uniform(self, count: int, low: float, high: float) -> Tensor:
        """Return a column of log-uniform variates."""
        return self.draw_uniform(count, np.log(low), np.log(high)).exp()

    def draw_mask(self, count: int, probability: float) -> Tensor:
        """Return a column of Bernoulli variates."""
        return self.draw_uniform(count) < probability

    def draw_gain(self, count: int, low_db: float, high_db: float, probability: float = 1) -> Tensor:
        """Return a column of gains, which are nonzero with `probability`."""
        return 10 ** (self.draw_uniform(count, low_db, high_db) / 20) * self.draw_mask(count, probability)

    def draw_curve(self, count: int, knot_count: int, size: int) -> Tensor:
        """Return polylines through standard normal knots."""
        knots = torch.randn(count, 1, knot_count, device=self.device)
        return functional.interpolate(knots, size, mode="linear", align_corners=True)[:, 0]

    def draw_excerpts(self, kind: str, count: int, speed_range: float, wobble: float = 0) -> Tensor:
        """Return excerpts of looped recordings, at a log speed within `speed_range` that varies by up to `wobble`."""
        samples, lengths = self.banks[kind]
        index = torch.multinomial(lengths.float().sqrt(), count, replacement=True)
        length = lengths[index, None]
        offset = (lengths.cumsum(0) - lengths)[index, None]
        log_speed = (self.draw_uniform(count) - self.draw_uniform(count)) * speed_range
        step = log_speed.exp().double() * (BANK_RATE / SAMPLE_RATE / GATHER_RATIO)
        position = torch.arange(GATHER_RATIO * self.clip_size, device=self.device, dtype=torch.float64)
        if wobble:
            rate = self.draw_uniform(count, 1e-4, 6e-4)
            position = position + self.draw_uniform(count, -wobble, wobble) / rate * torch.sin(rate * position)
        position = position * step + (self.draw_uniform(count, 1, 2) * length).double()
        below = position.long()
        left = samples[offset + below % length].float()
        right = samples[offset + (below + 1) % length].float()
        excerpts = torch.lerp(left, right, (position - below).float())
        return torch.fft.rfft(excerpts)[:, : len(self.frequency)] / GATHER_RATIO

    def draw_white_noise(self, count: int) -> Tensor:
        """Return Gaussian white noise."""
        return (
            torch.view_as_complex(torch.randn(count, len(self.frequency), 2, device=self.device))
            * (self.clip_size / 2) ** 0.5
        )

    def equalize(self, spectra: Tensor, ripple_db: float, slopes: tuple[float, float] = (0, 0)) -> Tensor:
        """Apply a smooth random response, times ``frequency ** slope``, and normalize."""
        count = len(spectra)
        position = ((self.frequency / 40 + 1).log() / np.log(201) * 1023).long()
        ripple = self.draw_curve(count, 7, 1024) + 0.5 * self.draw_curve(count, 24, 1024)
        log_gain = (ripple * self.draw_uniform(count, 0, ripple_db / 8.686))[:, position]
        tilt = ((self.frequency + self.draw_log_uniform(count, 8, 400)) / 500).log()
        return normalize_power(spectra * (log_gain + self.draw_uniform(count, *slopes) * tilt).exp())

    def reverberate(
        self, spectra: Tensor, probability: float, max_seconds: float, wet_db: tuple[float, float]
    ) -> Tensor:
        """Convolve with exponentially decaying noise, with `probability`, and normalize."""
        count = len(spectra)
        envelope = (-6.9 * self.time / self.draw_log_uniform(count, 0.08, max_seconds)).exp()
        tail = torch.randn_like(envelope) * envelope * (self.time > self.draw_uniform(count, 0.001, 0.015))
        tail = tail / tail.norm(dim=1, keepdim=True) * self.draw_gain(count, *wet_db, probability)
        return normalize_power(spectra * (1 + torch.fft.rfft(tail)))

    def modulate(self, spectra: Tensor, depth: Tensor, knot_count: int) -> Tensor:
        """Apply a random envelope with a deviation of `depth` nepers."""
        envelope = (depth * self.draw_curve(len(spectra), knot_count, self.clip_size)).exp()
        return normalize_power(torch.fft.rfft(torch.fft.irfft(spectra) * envelope))

    def draw_speech(self, count: int) -> Tensor:
        """Return speech, of which some starts late or ends early."""
        excerpts = self.draw_excerpts("speech", count, 0.22, 0.06)
        for _ in range(3):  # replace the excerpts that are pauses
            excerpts = torch.where(compute_mean_power(excerpts) > MIN_SPEECH_POWER, excerpts, excerpts.roll(1, 0))
        samples = torch.fft.irfft(excerpts)
        duration = self.clip_size / SAMPLE_RATE
        start = self.draw_uniform(count, 0, 0.54) * self.draw_mask(count, 0.25) * duration
        stop = (
            1 - self.draw_uniform(count, 0, 0.39) * (self.draw_mask(count, 0.2) & (start < duration / 4))
        ) * duration
        envelope = (torch.minimum(self.time - start, stop - self.time) * 40).clamp(0, 1)
        envelope = envelope * (self.draw_uniform(count, 0, 0.35) * self.draw_curve(count, 8, self.clip_size)).exp()
        speech = self.equalize(torch.fft.rfft(samples * envelope), 6, (-0.2, 0.25))
        return self.reverberate(speech, 0.2, 0.8, (-22, -3))

    def draw_steady_noise(self, count: int) -> Tensor:
        """Return colored noise, some with rumble or a slowly changing level."""
        noise = self.equalize(self.draw_white_noise(count), 8, (-1.4, 0.2))
        rumble = self.equalize(self.draw_white_noise(count), 8, (-3.5, -1.5))
        noise = noise + rumble * self.draw_gain(count, -5, 18, 0.3)
        return self.modulate(noise, self.draw_uniform(count, -0.3, 0.4).relu(), 5)

    def draw_events(self, count: int) -> Tensor:
        """Return sums of up to two recorded noises and a synthetic one."""
        is_synthetic = self.draw_mask(count, 0.3)
        first = self.equalize(self.draw_excerpts("noise", count, 0.6), 9, (-0.7, 0.3))
        second = self.equalize(self.draw_excerpts("noise", count // 4, 0.9).repeat(4, 1), 9, (-1, 0.2))
        synthetic = self.equalize(self.draw_excerpts("events", count // 2, 0.3).repeat(2, 1), 6)
        events = torch.where(is_synthetic, synthetic, first) + second * self.draw_gain(count, -18, 0, 0.35)
        return self.reverberate(events, 0.35, 1.2, (-12, 8))

    def draw_babble(self, speech: Tensor) -> Tensor:
        """Return reverberant sums of 4 to 20 other rows of `speech`."""
        count = len(speech)
        talker_count = self.draw_log_uniform(count, 4, 20)
        scores = torch.rand(count, count, device=self.device).fill_diagonal_(2)
        weights = (scores.argsort(1).argsort(1) < talker_count) * (0.4 + torch.rand_like(scores))
        babble = torch.fft.rfft((weights @ torch.fft.irfft(speech)).roll(self.clip_size // 3, 1))
        babble = self.modulate(babble, self.draw_uniform(count, 0, 0.2), 6)
        return self.reverberate(self.equalize(babble, 6, (-0.5, 0.1)), 0.85, 1.5, (-3, 15))

    def draw_music(self, count: int) -> Tensor:
        """Return synthetic and recorded music, alone or superimposed."""
        synthetic = normalize_power(self.draw_excerpts("music", count, 0.5))
        recorded = normalize_power(self.draw_excerpts("recorded_music", count, 0.5))
        is_recorded = self.draw_mask(count, 0.35)
        music = torch.where(is_recorded, recorded, synthetic)
        return self.equalize(music + music.roll(1, 0) * self.draw_gain(count, -12, 0, 0.25), 7, (-0.3, 0.4))

    def draw_speech_scenes(self, count: int) -> Batch:
        """Return speech in every kind of noise, and some clean speech."""
        speech = self.draw_speech(count)
        events = self.draw_events(count) * self.draw_gain(count, -8, 0, 0.62)
        events = events + self.draw_babble(speech) * self.draw_gain(count, -10, 0, 0.27)
        has_events = compute_mean_power(events) > 0
        steady = self.draw_steady_noise(count) * torch.where(has_events, self.draw_gain(count, -28, 2, 0.6), 1)
        is_white = self.draw_mask(count, 0.09)
        steady = torch.where(is_white, self.draw_white_noise(count), steady)
        events = events * ~is_white
        snr_db = torch.where(
            self.draw_mask(count, 0.93), self.draw_uniform(count, -5, 20), self.draw_uniform(count, 20, 40)
        )
        snr_db = snr_db - 3 * is_white
        gain = 10 ** (-snr_db / 20) * compute_mean_power(events + steady).rsqrt() * self.draw_mask(count, 0.93)
        distant_music = self.reverberate(self.draw_music(count // 8), 1, 1, (0, 12)).repeat(8, 1)
        distant_music = distant_music * self.draw_gain(count, -10, 0, 0.05)
        events = (events + distant_music * compute_mean_power(events + steady).sqrt() * (snr_db > 7)) * gain
        return self.assemble_batch(speech, events, steady * gain, torch.zeros_like(is_white))

    def draw_other_scenes(self, count: int) -> Batch:
        """Return music, songs and events without speech, half of them in steady noise."""
        is_music = self.draw_mask(count, 0.62)
        singing = self.equalize(self.draw_excerpts("singing", count, 0.2), 6) * self.draw_gain(count, -6, 14, 0.3)
        has_singing = compute_mean_power(singing) > 0
        speech = self.draw_speech(count) * self.draw_gain(count, -8, 7, 0.2) * (is_music & ~has_singing)
        foreground = torch.where(is_music, self.draw_music(count) + singing, self.draw_events(count))
        foreground = (
            foreground + self.draw_babble(self.draw_speech(count)) * self.draw_gain(count, -5, 15, 0.1) * ~is_music
        )
        steady = torch.where(self.draw_mask(count, 0.5), self.draw_white_noise(count), self.draw_steady_noise(count))
        gain = torch.where(self.draw_mask(count, 0.55), self.draw_gain(count, -24, 2), self.draw_gain(count, -70, -40))
        gain = gain + self.draw_gain(count, 20, 40, 0.12) * ~is_music
        scale = (compute_mean_power(foreground + speech) + 1e-4).rsqrt() / gain.clamp(min=1)
        return self.assemble_batch(speech * scale, foreground * scale, steady * gain.clamp(max=1), is_music)

    def assemble_batch(self, speech: Tensor, other: Tensor, steady: Tensor, is_music: Tensor) -> Batch:
        """Sum the sources, and limit the bandwidth of some as lower sample rates and codecs do."""
        count = len(speech)
        cutoff = torch.where(self.draw_mask(count, 0.5), 4000, self.draw_uniform(count, 3300, 7900))
        response = ((cutoff - self.frequency) / self.draw_log_uniform(count, 10, 400)).clamp(0, 1)
        response = torch.where(self.draw_mask(count, 0.13), response, 1)
        speech = speech * response
        response = torch.where(self.draw_mask(count, 0.8), response, 1)
        steady = steady * response
        other = other * response
        noisy = speech + other + steady
        signals = [torch.fft.irfft(part)[:, :-HOP_SIZE] for part in (noisy, speech, steady)]
        labels = [is_music, compute_mean_power(steady) > 1e-3, compute_mean_power(other + steady) > 5e-4]
        return Batch(*signals, *(label[:, 0].float() for label in labels))


def compute_mean_power(spectra: Tensor) -> Tensor:
    """Return a column with the power per sample of each half spectrum."""
    return torch.linalg.vector_norm(torch.view_as_real(spectra), dim=(1, 2))[:, None].square() * (
        0.5 / (spectra.shape[1] - 1) ** 2
    )


def normalize_power(spectra: Tensor) -> Tensor:
    """Scale to unit power; nearly silent rows stay nearly silent."""
    return spectra * (compute_mean_power(spectra) + 1e-4).rsqrt()
