"""Hum, clicks, clipping, gaps and separation. The peers need ffmpeg."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from scipy.linalg import solve_toeplitz
from scipy.optimize import brentq
from scipy.signal import resample_poly

import circlet
from benchmarks.audio import MUSIC_RATE, SPEECH_RATE, read_mono, read_speech, read_voicebank, scale_noise
from benchmarks.audio_peers import run_ffmpeg
from benchmarks.common import compute_snr, measure_process, measure_time, print_table
from circlet.tasks.audio.interference import InterferenceRemover

GAP_LENGTH = 441
# The frequency and its drift in Hz, the number of harmonics, and the SNR in dB.
HUMS = ((50.0, 0.0, 5, 15), (60.1, 0.2, 20, 10), (49.95, 0.03, 40, 25))
# The clicks per second, and the SNR in dB.
CLICKS = ((15, 15), (150, 20))


def read_music(data_directory: Path, start: int, stop: int, quick: bool) -> dict[str, np.ndarray]:
    """Return the seconds from `start` to `stop` of each piece, by composer."""
    paths = sorted((data_directory / "audio/music").iterdir())[: 1 if quick else None]
    return {path.name.split("_")[0].title(): read_mono(path)[start * MUSIC_RATE : stop * MUSIC_RATE] for path in paths}


def read_groups(data_directory: Path, seconds: int, quick: bool) -> list[tuple[str, int, list[np.ndarray]]]:
    """Return the name, the sample rate and excerpts of the speech and of the music."""
    speech = [signal[: seconds * SPEECH_RATE] for signal in read_speech(data_directory, quick)]
    music = list(read_music(data_directory, 5, 5 + seconds, quick).values())
    return [("speech", SPEECH_RATE, speech), ("music", MUSIC_RATE, music)]


def append_means(rows: list[list]) -> list[list]:
    """Return `rows`, and a row with the mean of each column but the first."""
    return [*rows, ["mean", *np.mean([row[1:] for row in rows], axis=0).tolist()]]


def synthesize_hum(n_samples: int, sample_rate: int, frequency: float, drift: float, n_harmonics: int) -> np.ndarray:
    """Return harmonics of amplitude 1/k, whose fundamental varies by `drift` with a period of 7 s."""
    frequencies = frequency + drift * np.sin(2 * np.pi * np.arange(n_samples) / (7 * sample_rate))
    phase = 2 * np.pi * np.cumsum(frequencies) / sample_rate
    return sum(np.sin(order * phase + order**2) / order for order in range(1, n_harmonics + 1))


def draw_clicks(n_samples: int, sample_rate: int, clicks_per_second: float, seed: int) -> np.ndarray:
    """Return damped sinusoids of 0.1 to 1.2 ms, with log-normal amplitudes, at random times."""
    rng = np.random.default_rng(seed)
    clicks = np.zeros(n_samples)
    for start in rng.integers(100, n_samples - 200, round(clicks_per_second * n_samples / sample_rate)):
        times = np.arange(round(rng.uniform(1e-4, 1.2e-3) * sample_rate))
        shape = np.exp(-4 * times / len(times)) * np.cos(rng.uniform(0.2, 1.5) * times)
        clicks[start : start + len(times)] += rng.choice([-1, 1]) * rng.lognormal(0, 0.7) * shape
    return clicks


def remove_interference(signal: np.ndarray, sample_rate: int) -> np.ndarray:
    """Run the first stage of `denoise` alone."""
    return InterferenceRemover(sample_rate).clean_tile(signal[:, None])[:, 0]


def report_hum(data_directory: Path, quick: bool) -> None:
    """Print the SNR gain, in which any damage to the signal counts as remaining hum."""
    rows = []
    for name, sample_rate, signals in read_groups(data_directory, 8, quick):
        for *parameters, snr_db in HUMS:
            hum = synthesize_hum(8 * sample_rate, sample_rate, *parameters)
            noisy = [clean + scale_noise(clean, hum[: len(clean)], snr_db) for clean in signals]
            estimates = [remove_interference(signal, sample_rate) for signal in noisy]
            gains = np.array(list(map(compute_snr, signals, estimates))) - snr_db
            rows.append([name, *parameters, snr_db, gains.mean(), gains.min()])
    print_table("Hum: SNR gain in dB", ["", "Hz", "drift", "harmonics", "input SNR", "mean", "minimum"], rows)
    ecg = np.loadtxt(data_directory / "signals/ecg_mitdb100_360hz.csv", delimiter=",", skiprows=1)[:, 0]
    hum = scale_noise(ecg - ecg.mean(), synthesize_hum(len(ecg), 360, 50, 0.05, 3), -10)
    gain = compute_snr(ecg, circlet.denoise(ecg + hum, noise=hum[:3600])) - compute_snr(ecg, ecg + hum)
    print_table("ECG with interference and a clip of it", ["SNR gain in dB"], [[gain]])


def report_clicks(data_directory: Path, quick: bool) -> None:
    """Print the mean output SNR of `declick` and of ffmpeg."""
    rows = []
    for name, sample_rate, signals in read_groups(data_directory, 3, quick):
        for clicks_per_second, snr_db in CLICKS:
            noisy = [
                clean + scale_noise(clean, draw_clicks(len(clean), sample_rate, clicks_per_second, seed), snr_db)
                for seed, clean in enumerate(signals)
            ]
            rows.append([name, clicks_per_second, snr_db])
            for method in (
                partial(circlet.declick, sample_rate=sample_rate, n_jobs=1),
                partial(run_ffmpeg, sample_rate=sample_rate, filters="adeclick"),
            ):
                seconds, estimates = measure_time(lambda f=method, y=noisy: list(map(f, y)), 1, warm_up=False)
                duration = sum(map(len, signals)) / sample_rate
                rows[-1] += [np.mean(list(map(compute_snr, signals, estimates))), duration / seconds]
    header = ["", "per second", "input", "declick", "times real time", "adeclick", "times real time"]
    print_table("Clicks: SNR in dB", header, rows)


def report_clean_input(data_directory: Path, quick: bool) -> None:
    """Print how much the detectors change, and what they cost, where no hum or clicks were added."""
    clean, noisy = read_voicebank(data_directory, quick)
    groups = [
        *read_groups(data_directory, 12, quick),
        ("VoiceBank clean", SPEECH_RATE, clean),
        ("VoiceBank noisy", SPEECH_RATE, noisy),
    ]
    rows = []
    for name, sample_rate, signals in groups:
        rows.append([name, len(signals)])
        for method in (remove_interference, partial(circlet.declick, n_jobs=1)):
            method(signals[0], sample_rate=sample_rate)
            run_all = partial(map, partial(method, sample_rate=sample_rate), signals)
            seconds, estimates = measure_time(lambda f=run_all: list(f()), 1, warm_up=False)
            scores = [compute_snr(x, y) for x, y in zip(signals, estimates, strict=True) if (x != y).any()]
            rows[-1] += [len(scores), min(scores, default=np.inf), seconds * sample_rate / sum(map(len, signals))]
    columns = ["changed", "minimum SNR", "s per s"]
    print_table("No added damage: the first stage of denoise, then declick", ["", "files", *columns, *columns], rows)


def report_declipping(data_directory: Path, quick: bool, with_survey: bool = True) -> None:
    """Print the SDR gain from 10 dB. Only clipped samples have errors, so it is also the gain on those alone."""
    excerpts = {name: (x, MUSIC_RATE) for name, x in read_music(data_directory, 5, 8, quick).items()}
    for index, signal in enumerate(read_speech(data_directory, quick)[:4]):
        excerpts[f"reader {index + 1}"] = (signal[: 4 * SPEECH_RATE], SPEECH_RATE)
    if with_survey and not quick:
        for path in sorted((data_directory / "audio/declipping").iterdir()):
            excerpts[path.stem] = (read_mono(path), MUSIC_RATE)
    circlet.declip(np.sin(np.arange(999, dtype=np.float32)).clip(-0.5, 0.5), 0.5, sample_rate=SPEECH_RATE)
    rows = []
    for name, (signal, sample_rate) in excerpts.items():
        clean = signal / brentq(lambda t, x=signal: compute_snr(x, x.clip(-t, t)) - 10, 1e-5, 0.99 * abs(signal).max())
        declip = partial(circlet.declip, clean.clip(-1, 1), sample_rate=sample_rate, n_jobs=1)
        adeclip = partial(run_ffmpeg, clean.clip(-1, 1), sample_rate, "adeclip")
        rows.append([name])
        for method in (declip, partial(declip, preset="fast"), adeclip):
            seconds, estimate = measure_time(method, 1, warm_up=False)
            rows[-1] += [compute_snr(clean, estimate) - 10, seconds * sample_rate / len(clean)]
    print_table("Declipping: SDR gain in dB", ["", "declip", "s per s", "fast", "s per s", "adeclip", "s per s"], rows)


def fit_burg_filter(signal: np.ndarray, order: int) -> np.ndarray:
    """Return the prediction error filter by Burg's method."""
    forward = signal[1:]
    backward = signal[:-1]
    error_filter = np.ones(1)
    for _ in range(order):
        reflection = -2 * (forward @ backward) / (forward @ forward + backward @ backward)
        error_filter = np.r_[error_filter, 0] + reflection * np.r_[0, error_filter[::-1]]
        forward, backward = (forward + reflection * backward)[1:], (backward + reflection * forward)[:-1]
    return error_filter


def interpolate_janssen(signal: np.ndarray, start: int, order: int = 1024, context: int = 4096) -> np.ndarray:
    """Return the gap at `start` after three iterations of Burg's method and least-squares interpolation."""
    window = signal[start - context : start + GAP_LENGTH + context].astype(float)
    gap = slice(context, context + GAP_LENGTH)
    window[gap] = 0
    for _ in range(3):
        error_filter = fit_burg_filter(window, order)
        precision = np.correlate(error_filter, error_filter, "full")
        window[gap] = 0
        projection = np.correlate(window[context - order : context + GAP_LENGTH + order], precision, "valid")
        window[gap] = -solve_toeplitz(precision[order : order + GAP_LENGTH], projection)
    return window[gap]


def report_gaps(data_directory: Path, quick: bool) -> None:
    """Print the mean SNR in gaps of 10 ms."""
    rows = []
    for name, clean in read_music(data_directory, 4, 20, quick).items():
        starts = (np.arange(1, 15, 4 if quick else 0.7) * MUSIC_RATE).astype(int)
        indices = starts[:, None] + np.arange(GAP_LENGTH)
        damaged = clean.copy()
        damaged[indices] = np.nan
        rows.append([name])
        for method in (
            lambda y=damaged, i=indices: circlet.inpaint(y, sample_rate=MUSIC_RATE, n_jobs=1)[i],
            lambda y=damaged, i=starts: [interpolate_janssen(y, start) for start in i],
        ):
            seconds, gaps = measure_time(method, 1, warm_up=len(rows) == 1)
            rows[-1] += [np.mean(list(map(compute_snr, clean[indices], gaps))), 1e3 * seconds / len(starts)]
    print_table("Gaps: SNR in dB", ["", "inpaint", "ms per gap", "Janssen", "ms per gap"], append_means(rows))


def report_separation(data_directory: Path, quick: bool) -> None:
    """Print the SDR of two readers at equal power."""
    directory = data_directory / "audio/speech/separation"
    readers = [read_mono(path) for path in sorted(directory.glob("*_test.flac"))]
    first, second = (signal[: min(map(len, readers))] for signal in readers)
    mixture = first + scale_noise(first, second, 0)
    rows = []
    for n_components in (128,) if quick else (128, 512):
        models = [
            circlet.CirculantMixture(n_components, (1024,), max_iter=20, random_state=0).fit_signals(
                read_mono(path), sample_rate=SPEECH_RATE, n_patches=10_000
            )
            for path in sorted(directory.glob("*_train.flac"))
        ]
        seconds, sources = measure_time(
            partial(circlet.separate, mixture, models, sample_rate=SPEECH_RATE, n_jobs=1), 1
        )
        rows.append([n_components, compute_snr(first, sources[0]), len(first) / SPEECH_RATE / seconds])
    print_table("Separation", ["components", "SDR in dB", "times real time"], rows)


def report_long_files(data_directory: Path, quick: bool) -> None:
    """Print the speed and the peak memory of the commands. Each minute has hum, 60 clicks and 1 s of clipping."""
    sample_rate = 48_000
    music = soundfile.read(data_directory / "audio/music/hobbs_lets_go_fishin_song.ogg", dtype="float32")[0]
    minute = np.resize(resample_poly(music, 160, 147), (60 * sample_rate, 2))
    minute *= 0.35 / abs(minute).max()
    minute[20 * sample_rate : 21 * sample_rate] *= 4
    minute += 0.01 * synthesize_hum(len(minute), sample_rate, 50, 0, 5)[:, None]
    minute += 0.05 * draw_clicks(len(minute), sample_rate, 1, 0)[:, None]
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "input.wav")
        for minutes in (4,) if quick else (4, 60):
            with soundfile.SoundFile(input_path, "w", sample_rate, 2, "PCM_16") as file:
                for _ in range(minutes):
                    file.write(minute.clip(-0.5, 0.5))
            ranges = [f"--range={start}-{start}.01" for start in range(10, 60 * minutes, 60)]
            for task, *options in (["denoise"], ["declick"], ["declip"], ["inpaint", *ranges]):
                arguments = [task, input_path, "-o", Path(directory, "output.wav"), "--force", *options]
                seconds, peak_megabytes = measure_process([sys.executable, "-m", "circlet", *arguments])
                rows.append([task, minutes, 60 * minutes / seconds, peak_megabytes])
    print_table("48 kHz stereo WAV", ["command", "minutes", "times real time", "peak MB"], rows)


def run(data_directory: Path, quick: bool) -> None:
    """Print all tables."""
    for report in (
        report_hum,
        report_clicks,
        report_clean_input,
        report_declipping,
        report_gaps,
        report_separation,
        report_long_files,
    ):
        report(data_directory, quick)
