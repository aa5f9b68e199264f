"""Denoising of speech, music and time series, in files and in streams. `audio_peers` says how to install the peers."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import soundfile
from pesq import pesq
from pystoi import stoi
from scipy.signal import resample_poly
from threadpoolctl import threadpool_limits

import circlet
from benchmarks import audio_peers
from benchmarks.common import compute_snr, measure_process, measure_time, print_table

SPEECH_RATE = 16_000
MUSIC_RATE = 44_100
TRAINED_NOISE_FRACTION = 0.4  # the cascades were trained on the start of each file in audio/noise
TRAINED_MUSIC_START = 20  # the speech model's classifier was trained on what follows, in seconds
HELD_OUT_EVENTS = {
    "keyboard": "open_train/noise/keyboard*",
    "dog": "open_train/noise/dog*",
    "door": "open_train/noise/door*",
    "wind": "open_train/noise/*wind*",
    "traffic": "noise/city.ogg",
}

Signals = list[np.ndarray]


def read_mono(path: Path, sample_rate: int | None = None) -> np.ndarray:
    """Return a file as mono float32, at its own rate by default."""
    samples, file_rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample_poly(samples.mean(axis=1), sample_rate or file_rate, file_rate)


def read_speech(data_directory: Path, quick: bool) -> Signals:
    """Return the lossless test readers."""
    paths = sorted((data_directory / "audio/speech/test").glob("*.flac"))
    return [read_mono(path) for path in paths[: 2 if quick else None]]


def read_voicebank(data_directory: Path, quick: bool) -> tuple[Signals, Signals]:
    """Return the clean and the noisy signals of the VoiceBank-DEMAND pairs."""
    directory = data_directory / "audio/voicebank_demand"
    clean, noisy = (sorted(directory.glob(f"*_{kind}.flac"))[:: 20 if quick else 1] for kind in ("clean", "noisy"))
    return list(map(read_mono, clean)), list(map(read_mono, noisy))


def scale_noise(clean: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Return `noise` at `snr_db` below `clean`."""
    return (noise * np.sqrt(np.mean(clean**2) / np.mean(noise**2)) * 10 ** (-snr_db / 20)).astype(np.float32)


def draw_white_noises(signals: Signals, snr_db: float) -> Signals:
    """Return white noise for each signal, seeded by its index."""
    return [scale_noise(x, np.random.default_rng(i).normal(size=len(x)), snr_db) for i, x in enumerate(signals)]


def cut_noises(signals: Signals, noise: np.ndarray, step: int, snr_db: float) -> Signals:
    """Return an excerpt of the looped `noise` for each signal, each `step` samples after the previous one."""
    return [scale_noise(x, np.resize(np.roll(noise, -i * step), len(x)), snr_db) for i, x in enumerate(signals)]


def denoise_file(noisy: np.ndarray, sample_rate: int = SPEECH_RATE, **options: object) -> np.ndarray:
    """Return the output of `denoise` on one thread."""
    channel_axis = -1 if noisy.ndim > 1 else None
    return circlet.denoise(noisy, sample_rate=sample_rate, channel_axis=channel_axis, n_jobs=1, **options)


def denoise_stream(noisy: np.ndarray, sample_rate: int = SPEECH_RATE, chunk_length: int | None = None) -> np.ndarray:
    """Return the output of `StreamDenoiser` without its delay."""
    stream = circlet.StreamDenoiser(sample_rate, noisy[0].size)
    step = chunk_length or len(noisy)
    chunks = [stream.process(noisy[start : start + step]) for start in range(0, len(noisy), step)]
    return np.concatenate([*chunks, stream.flush()])[stream.delay :]


def compute_mean_snr(signals: Signals, estimates: Signals) -> float:
    """Return the mean over signals of the SNR in dB."""
    return float(np.mean(list(map(compute_snr, signals, estimates))))


def compute_speech_scores(clean: np.ndarray, estimate: np.ndarray) -> tuple[float, float, float]:
    """Return wide-band PESQ, STOI and SI-SDR in dB, of zero-mean signals."""
    clean = clean - clean.mean()
    estimate = estimate - estimate.mean()
    target = clean * (clean @ estimate) / (clean @ clean)
    return pesq(SPEECH_RATE, clean, estimate, "wb"), stoi(clean, estimate, SPEECH_RATE), compute_snr(target, estimate)


def iter_enhancers() -> Iterator[tuple[str, Callable[[np.ndarray], np.ndarray], int]]:
    """Yield the name, the function and the sample rate of each speech enhancer."""
    yield "circlet", denoise_file, SPEECH_RATE
    yield "circlet stream, 10 ms chunks", partial(denoise_stream, chunk_length=SPEECH_RATE // 100), SPEECH_RATE
    for name, (load_enhancer, sample_rate) in audio_peers.SPEECH_ENHANCERS.items():
        yield name, load_enhancer(), sample_rate


def enhance_signals(
    enhance: Callable[[np.ndarray], np.ndarray], sample_rate: int, signals: Signals
) -> tuple[Signals, float]:
    """Return the estimates at `SPEECH_RATE`, and the CPU seconds per second of audio, without the resampling."""
    inputs = [resample_poly(signal, sample_rate, SPEECH_RATE) for signal in signals]
    with threadpool_limits(1):
        enhance(inputs[0][:sample_rate])
        start = time.process_time()
        outputs = list(map(enhance, inputs))
        cost = (time.process_time() - start) * SPEECH_RATE / sum(map(len, signals))
    return [resample_poly(output, SPEECH_RATE, sample_rate) for output in outputs], cost


def report_voicebank(data_directory: Path, quick: bool) -> None:
    """Print the scores and the cost of each enhancer on VoiceBank-DEMAND."""
    clean, noisy = read_voicebank(data_directory, quick)
    rows = [["input", *np.mean(list(map(compute_speech_scores, clean, noisy)), axis=0).tolist(), ""]]
    for name, enhance, sample_rate in iter_enhancers():
        estimates, cost = enhance_signals(enhance, sample_rate, noisy)
        rows.append([name, *np.mean(list(map(compute_speech_scores, clean, estimates)), axis=0).tolist(), cost])
    print_table("VoiceBank-DEMAND", ["", "PESQ", "STOI", "SI-SDR", "CPU seconds per second"], rows)


def mix_events(data_directory: Path, signals: Signals) -> dict[str, Signals]:
    """Return `signals` at 5 dB SNR in each class of events that the speech model was not trained on."""
    mixtures = {}
    for name, pattern in HELD_OUT_EVENTS.items():
        noise = np.concatenate(
            [read_mono(path, SPEECH_RATE) for path in sorted(data_directory.glob(f"audio/{pattern}"))]
        )
        noises = cut_noises(signals, noise, len(noise) // len(signals), 5)
        mixtures[name] = list(map(np.add, signals, noises))
    return mixtures


def report_events(data_directory: Path, quick: bool) -> None:
    """Print the SNR gain of each enhancer under held-out events."""
    signals = [signal[: 5 * SPEECH_RATE] for signal in read_speech(data_directory, quick)]
    mixtures = mix_events(data_directory, signals)
    rows = []
    for name, enhance, sample_rate in iter_enhancers():
        gains = [compute_mean_snr(signals, enhance_signals(enhance, sample_rate, x)[0]) - 5 for x in mixtures.values()]
        rows.append([name, *gains, float(np.mean(gains))])
    print_table("Speech at 5 dB under held-out events: SNR gain in dB", ["", *mixtures, "mean"], rows)


def score_steady_noise(signals: Signals, noises: Signals, sample_rate: int, with_peers: bool = True) -> list[str]:
    """Return the mean output SNR, with STOI for speech. Each peer has its best settings for these signals."""
    noisy = list(map(np.add, signals, noises))
    methods = denoise_file, partial(denoise_file, model="sound"), partial(denoise_file, preset="fast"), denoise_stream
    results = [[method(signal, sample_rate) for signal in noisy] for method in methods]
    for iter_trials in (audio_peers.iter_noisereduce_trials, audio_peers.iter_afftdn_trials) if with_peers else ():
        results.append(max(iter_trials(signals, noises, sample_rate), key=partial(compute_mean_snr, signals)))

    def format_cell(estimates: Signals) -> str:
        snr_db = compute_mean_snr(signals, estimates)
        if sample_rate != SPEECH_RATE:
            return f"{snr_db:.1f}"
        return f"{snr_db:.2f} ({np.mean(list(map(partial(stoi, fs_sig=sample_rate), signals, estimates))):.3f})"

    return list(map(format_cell, results))


def report_steady_noise(data_directory: Path, quick: bool, with_peers: bool = True) -> None:
    """Print the output SNR of speech and of music in steady noise."""
    header = ["", "circlet", "sound", "fast", "stream", "noisereduce", "afftdn"]
    levels = (10,) if quick else (0, 10)
    score = partial(score_steady_noise, with_peers=with_peers)
    speech = read_speech(data_directory, quick)
    rows = [[f"white, {db} dB", *score(speech, draw_white_noises(speech, db), SPEECH_RATE)] for db in levels]
    for path, db in product(sorted((data_directory / "audio/noise").iterdir())[: 1 if quick else None], levels):
        noise = read_mono(path, SPEECH_RATE)
        noises = cut_noises(speech, noise[int(TRAINED_NOISE_FRACTION * len(noise)) :], SPEECH_RATE, db)
        rows.append([f"{path.stem}, {db} dB", *score(speech, noises, SPEECH_RATE)])
    print_table("Speech in steady noise: output SNR in dB (STOI)", header, rows)
    rows = []
    for path, db in product(sorted((data_directory / "audio/music").iterdir())[: 1 if quick else None], levels):
        music = [read_mono(path)[5 * MUSIC_RATE : 17 * MUSIC_RATE]]
        rows.append(
            [f"{path.name.split('_')[0].title()}, {db} dB", *score(music, draw_white_noises(music, db), MUSIC_RATE)]
        )
    print_table("Music in white noise, seconds 5 to 17: output SNR in dB", header, rows)


def report_clean_input(data_directory: Path, quick: bool) -> None:
    """Print how little the default settings change recordings that need no denoising."""
    patterns = {
        "speech, LibriSpeech": "speech/test/*",
        "speech, VoiceBank": "voicebank_demand/*_clean.flac",
        "music": "music/*",
        "solo instruments": "declipping/*",
    }
    rows = []
    for name, pattern in patterns.items():
        scores = []
        for path in sorted(data_directory.glob(f"audio/{pattern}"))[: 1 if quick else None]:
            clean, sample_rate = soundfile.read(path, dtype="float32")
            clean = clean[: TRAINED_MUSIC_START * sample_rate]
            scores.append([compute_snr(clean, method(clean, sample_rate)) for method in (denoise_file, denoise_stream)])
        rows.append([name, len(scores), *np.quantile(scores, [0, 0.5], axis=0, method="lower").T.ravel().tolist()])
    header = ["", "files", "minimum", "median", "stream minimum", "stream median"]
    print_table("Clean recordings: SNR in dB of the output against the input", header, rows)


def report_events_without_speech(data_directory: Path, quick: bool) -> None:
    """Print how much of the energy of held-out events remains where there is no speech."""
    rows = []
    for name, pattern in HELD_OUT_EVENTS.items():
        paths = sorted(data_directory.glob(f"audio/{pattern}"))[: 1 if quick else None]
        clips = [read_mono(path, SPEECH_RATE)[: 20 * SPEECH_RATE] for path in paths]
        methods = partial(denoise_file, model="sound"), denoise_file, denoise_stream
        fractions = [[np.sum(method(clip) ** 2) / np.sum(clip**2) for method in methods] for clip in clips]
        rows.append([name, len(clips), *(100 * np.mean(fractions, axis=0)).tolist()])
    print_table(
        "Events without speech: % of the energy that remains", ["", "clips", "sound", "circlet", "stream"], rows
    )


def report_speed(data_directory: Path, quick: bool) -> None:
    """Print the speed of each mode on speech in white noise."""
    speech = read_speech(data_directory, quick)
    noises = draw_white_noises(speech, 10)
    noisy = list(map(np.add, speech, noises))
    methods = {
        "noisereduce": lambda signal, noise: audio_peers.run_noisereduce(signal, noise, SPEECH_RATE),
        "denoise": lambda signal, _: denoise_file(signal),
        'preset="fast"': lambda signal, _: denoise_file(signal, preset="fast"),
        'model="sound"': lambda signal, _: denoise_file(signal, model="sound"),
        'model="self"': lambda signal, _: denoise_file(signal, model="self"),
    }
    seconds = {name: measure_time(lambda f=method: list(map(f, noisy, noises)))[0] for name, method in methods.items()}
    duration = sum(map(len, speech)) / SPEECH_RATE
    rows = [[name, duration / value, seconds["noisereduce"] / value] for name, value in seconds.items()]
    print_table("Speed on speech in white noise, one thread", ["", "times real time", "times noisereduce"], rows)


def report_time_series(data_directory: Path, quick: bool) -> None:
    """Print the results of denoising and of inpainting on sensor signals."""
    signals = {
        "ECG": np.loadtxt(data_directory / "signals/ecg_mitdb100_360hz.csv", delimiter=",", skiprows=1)[:, 0],
        "bearing": np.load(data_directory / "signals/bearing_inner_race_48828hz.npy"),
    }
    rows = []
    for name, signal in list(signals.items())[: 1 if quick else None]:
        clean = signal - signal.mean()
        times = np.arange(len(clean))
        seconds, estimate = measure_time(
            partial(circlet.denoise, clean + draw_white_noises([clean], 5)[0], n_jobs=1), 1
        )
        is_missing = np.repeat(np.random.default_rng(0).random(len(times)) < 0.05, 6)[: len(times)]
        inpainted = circlet.inpaint(np.where(is_missing, np.nan, clean))
        interpolated = np.interp(times, times[~is_missing], clean[~is_missing])
        gap_scores = [compute_snr(clean[is_missing], filled[is_missing]) for filled in (inpainted, interpolated)]
        rows.append([name, compute_snr(clean, estimate), seconds, *gap_scores])
    header = ["", "denoised from 5 dB", "seconds", "in gaps of 6 samples", "linear interpolation"]
    print_table("Time series: SNR in dB", header, rows)


def report_long_files(data_directory: Path, quick: bool) -> None:
    """Print the speed and the peak memory of the command, on minutes that are half speech and half music."""
    sample_rate = 48_000
    music = soundfile.read(data_directory / "audio/music/hobbs_lets_go_fishin_song.ogg", dtype="float32")[0]
    speech = np.outer(resample_poly(np.concatenate(read_speech(data_directory, False)), 3, 1), [1, 0.7])
    halves = [part[: 30 * sample_rate] for part in (speech, resample_poly(music, 160, 147))]
    minute = np.concatenate([0.4 * half / np.abs(half).max() for half in halves])
    minute += np.random.default_rng(0).normal(0, 0.01, minute.shape)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "input.wav")
        for minutes in (1, 2) if quick else (2, 10):
            with soundfile.SoundFile(input_path, "w", sample_rate, 2, "PCM_16") as file:
                for _ in range(minutes):
                    file.write(minute)
            command = [sys.executable, "-m", "circlet", "denoise", input_path, "-o", Path(directory, f"{minutes}.wav")]
            seconds, peak_megabytes = measure_process(command)
            rows.append([minutes, 60 * minutes / seconds, peak_megabytes])
    print_table("circlet denoise on 48 kHz stereo WAV", ["minutes", "times real time", "peak MB"], rows)


def run(data_directory: Path, quick: bool) -> None:
    """Print every table of docs/benchmarks/audio.md."""
    for report in (
        report_voicebank,
        report_events,
        report_steady_noise,
        report_clean_input,
        report_events_without_speech,
        report_speed,
        report_time_series,
        report_long_files,
    ):
        report(data_directory, quick)
