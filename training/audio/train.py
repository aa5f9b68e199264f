"""Train a bundled audio cascade: ``python -m training.audio.train DATA [sound | music | sound-stream]``.

DATA is the directory that contains ``audio/``. A model takes about an hour on one core.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from circlet.cascade.audio_model import AudioCascade
from circlet.noise import tracking
from circlet.serialization.archive import read_model, write_model
from circlet.serialization.pretrained import WEIGHTS_DIRECTORY
from circlet.tuning.soap import Soap, compute_rate_factor
from circlet.utils.types import FloatArray
from training.audio.dataset import PairSampler
from training.audio.network import BASE_HOP, Taps, TrainablePass
from training.audio.synthesis import SAMPLE_RATE, draw_white_noise, normalize_rms, synthesize_tones

NEAR = [-1, 0, 1]
MIDDLE = [-2, 0, 2]
FAR = [-4, 0, 4]
# Each pass's hop in base hops, its overlap, and the taps of its low and of its high gate.
SHORT = (2, 3, [NEAR, MIDDLE, FAR], [NEAR, MIDDLE])
MEDIUM = (8, 3, [NEAR, MIDDLE, FAR], [NEAR])
LONG = (16, 3, [NEAR, MIDDLE, NEAR], [NEAR, MIDDLE])
CAUSAL = (3, 4, [NEAR, [-4, -2, 0], [-12, -6, 0]], [[-2, -1, 0], [-6, -3, 0]])

BATCH_SAMPLES = 2400 * BASE_HOP
POOL_SIZE = 256
CROP_ALIGNMENT = 48 * BASE_HOP  # a multiple of every hop
LEARNING_RATE = 4e-3
FIRST_PASS_WEIGHT = 0.15  # its estimate is that of the fast preset


class Design(NamedTuple):
    """The architecture and the training schedule of one model."""

    passes: list[tuple[int, int, Taps, Taps]]
    n_steps: int
    speech_fraction: float = 0.68
    crop_length: int = 288 * BASE_HOP


DESIGNS = {
    "sound": Design([MEDIUM, SHORT], 60000, speech_fraction=0.9),
    "music": Design([MEDIUM, LONG, SHORT], 36000, speech_fraction=0.12, crop_length=480 * BASE_HOP),
    "sound-stream": Design([CAUSAL], 16000),
}


class Example:
    """A noisy signal, its clean original, and the noise floor that the denoiser would estimate."""

    def __init__(
        self, clean: FloatArray, noise: FloatArray, is_causal: bool, known_spectrum: FloatArray | None = None
    ) -> None:
        self.clean = clean
        self.noisy = clean + noise
        self.error_floor = np.array(4e-4 * clean.var() + 0.05 * noise.var(), np.float32)  # smaller errors are inaudible
        self.floor = None
        if is_causal:
            self.segments = tracking.compute_segment_powers(self.noisy, BASE_HOP)
        else:
            self.floor = tracking.track_floor(self.noisy, BASE_HOP).replace_spectrum(known_spectrum)

    def extract_crop(self, start: int, length: int, passes: Sequence[TrainablePass]) -> list[FloatArray]:
        """Return the clean and noisy crops, the error floor, and each pass's noise power and noise features."""
        n_segments = start // tracking.get_segment_length(BASE_HOP) + 2
        floor = self.floor or tracking.estimate_latest_floor(self.segments[:n_segments], BASE_HOP)
        arrays = [self.clean[start : start + length], self.noisy[start : start + length], self.error_floor]
        for stft in (trainable.stft for trainable in passes):
            rows = floor.get_row_indices(stft, start // stft.hop, stft.count_frames(start + length))
            arrays += [values[rows] for values in floor.interpolate_to_bins(stft)]
        return arrays


def draw_example(sampler: PairSampler, is_causal: bool) -> Example:
    """Return an example; some come with a clip of their noise, which may contain hum."""
    rng = sampler.rng
    clean, noise = sampler.draw_pair()
    if is_causal or not noise.any() or rng.random() < 0.8:
        return Example(clean, noise, is_causal)
    if rng.random() < 0.2:
        noise = noise + synthesize_tones(rng, len(noise)) * noise.std() * np.float32(rng.lognormal(0.5, 1))
    clip = noise if rng.random() < 0.5 else noise[: rng.integers(SAMPLE_RATE // 3, len(noise))]
    return Example(clean, noise, is_causal, tracking.estimate_clip_spectrum(clip, BASE_HOP))


def compute_errors(passes: Sequence[TrainablePass], crops: list[list[FloatArray]]) -> tuple[list[Tensor], Tensor]:
    """Return the mean squared error of each crop after each pass, and the crops' error floors."""
    columns = (np.stack(arrays, axis=int(arrays[0].ndim > 1)) for arrays in zip(*crops, strict=True))
    clean, noisy, error_floor, *noises = map(torch.from_numpy, columns)
    estimates: list[Tensor] = []
    for trainable, noise_power, noise_features in zip(passes, noises[::2], noises[1::2], strict=True):
        estimates.append(trainable(noise_power, noise_features, noisy, *estimates[-1:]))
    return [(estimate - clean).square().mean(dim=1) for estimate in estimates], error_floor


@torch.no_grad()
def measure_snr(passes: Sequence[TrainablePass], examples: list[Example]) -> FloatArray:
    """Return the mean output SNR in dB after each pass, for signals of unit power."""
    crops = [item.extract_crop(0, len(item.clean) // CROP_ALIGNMENT * CROP_ALIGNMENT, passes) for item in examples]
    errors = np.array([compute_errors(passes, [crop])[0] for crop in crops])
    return (-10 * np.log10(errors[..., 0])).mean(axis=0).round(2)


def train_cascade(sampler: PairSampler, name: str, n_steps: int, output: Path, initial: AudioCascade | None) -> None:
    """Train the design `name`, from `initial` if given, and write it to `output` at each validation."""
    rng = sampler.rng
    is_causal = name == "sound-stream"
    length = DESIGNS[name].crop_length
    passes = [TrainablePass(*design, 1 + (index > 0)) for index, design in enumerate(DESIGNS[name].passes)]
    learning_rate = LEARNING_RATE
    if initial is not None:
        learning_rate /= 3
        for trainable in passes:
            trainable.load_pass(next((item for item in initial.passes if item.hop == trainable.hop), None))
    parameters = [matrix for trainable in passes for matrix in trainable.parameters() if matrix.numel()]
    optimizer = Soap(parameters, learning_rate)
    validation_sets = [
        [
            Example(normalize_rms(clean), draw_white_noise(rng, len(clean)) * sigma, False)
            for clean in sampler.validation_signals
        ]
        for sigma in (1, 0.1**0.5)
    ]
    pool = [draw_example(sampler, is_causal) for _ in range(POOL_SIZE // 4)]
    start_time = time.process_time()
    for step in range(1, n_steps + 1):
        if step % 2:
            pool = [*pool[1 - POOL_SIZE :], draw_example(sampler, is_causal)]
        candidates = [example for example in pool if len(example.clean) >= length]
        crops = []
        for index in rng.choice(len(candidates), BATCH_SAMPLES // length, replace=False):
            start = int(rng.integers((len(candidates[index].clean) - length) // CROP_ALIGNMENT + 1)) * CROP_ALIGNMENT
            crops.append(candidates[index].extract_crop(start, length, passes))
        errors, error_floor = compute_errors(passes, crops)
        losses = [(error + error_floor).log().mean() for error in errors]
        optimizer.zero_grad()
        (losses[-1] + FIRST_PASS_WEIGHT * sum(losses[:-1][:1])).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 2.0)
        optimizer.param_groups[0]["lr"] = learning_rate * compute_rate_factor((step - 1) / n_steps)
        optimizer.step()
        if step % 500 == 0 or step == n_steps:
            scores = [measure_snr(passes, examples) for examples in validation_sets]
            print(step, f"{time.process_time() - start_time:.0f} s", *scores, flush=True)
            write_model(AudioCascade(tuple(trainable.export_pass() for trainable in passes)), output)


def main() -> None:
    """Parse the command line, and train."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("name", choices=DESIGNS, nargs="?", default="sound")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--output", type=Path, default=WEIGHTS_DIRECTORY, help="a directory")
    parser.add_argument("--start", type=Path, help="a model to continue from, at a lower learning rate")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    design = DESIGNS[arguments.name]
    sampler = PairSampler(arguments.data_directory, np.random.default_rng(0), design.speech_fraction)
    initial = read_model(arguments.start) if arguments.start else None
    output = arguments.output / f"{arguments.name}.npz"
    train_cascade(sampler, arguments.name, arguments.steps or design.n_steps, output, initial)


if __name__ == "__main__":
    main()
