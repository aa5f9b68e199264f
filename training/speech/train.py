"""Train the speech network for a fixed time: ``python -m training.speech.train DATA OUTPUT.npz --minutes 7``."""

import argparse
import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from training.images.soap import Soap
from training.speech.dataset import Batch, MixtureSampler, load_recordings
from training.speech.losses import PerceptualLoss, compute_signal_loss
from training.speech.network import HOP_SIZE, SpeechNetwork, compute_power, compute_stft, invert_stft

POOL_STEPS = 16  # batches that are drawn at once
WARMUP_STEPS = 150
SPEECH_HOLD_FRAMES = 30
SAVE_INTERVAL_SECONDS = 30


def compute_class_loss(logits: Tensor, batch: Batch, speech: Tensor, speech_count: int) -> Tensor:
    """Return the cross entropy of both heads for: speech nearby, music, steady noise, and any noise under speech."""
    is_active = (compute_power(speech).mean(-1) > 0.03).float().T[:, None]
    hold = SPEECH_HOLD_FRAMES
    nearby = functional.max_pool1d(is_active, 2 * hold + 1, 1, hold)
    recent = functional.max_pool1d(functional.pad(is_active, (hold, 0)), hold + 1, 1)
    has_speech = torch.stack([nearby[:, 0].T, recent[:, 0].T])
    labels = torch.broadcast_tensors(has_speech, batch.is_music, batch.has_steady_noise, batch.has_noise)
    errors = functional.binary_cross_entropy_with_logits(logits, torch.stack(labels, -1), reduction="none")
    return errors[..., :2].mean((0, 1, 2)).sum() + 0.4 * (errors[..., 2].mean() + errors[:, :, :speech_count, 3].mean())


def compute_loss(
    network: SpeechNetwork, perceptual_loss: PerceptualLoss, batch: Batch, speech_count: int
) -> tuple[Tensor, Tensor]:
    """Return the loss, and metrics for the log. The first `speech_count` examples are speech scenes."""
    noisy = compute_stft(batch.noisy)
    speech = compute_stft(batch.speech)
    general_rows = slice(speech_count * 9 // 10, None)
    estimate, general, logits = network(noisy, slice(speech_count), general_rows)
    estimate = compute_stft(invert_stft(estimate))  # the loss is on consistent spectra
    target = speech[:, :speech_count].repeat(1, 2, 1)
    disturbance, decorrelation = perceptual_loss(estimate, target)
    speech_loss = (
        (compute_signal_loss(estimate, target, 3e-4) + 0.6 * disturbance + 3 * decorrelation).view(2, -1).mean(1)
    )
    general_target = compute_stft((batch.noisy - batch.steady_noise)[general_rows])
    general_loss = compute_signal_loss(compute_stft(invert_stft(general)), general_target, 3e-4).mean()
    class_loss = compute_class_loss(logits, batch, speech, speech_count)
    loss = 0.62 * speech_loss[0] + 0.38 * speech_loss[1] + 0.12 * general_loss + 0.35 * class_loss
    snr_db = -10 * (compute_power(estimate - target).mean((0, 2)) + 1e-3).log10()
    per_head = [metric.view(2, -1).mean(1) for metric in (snr_db, disturbance, decorrelation)]
    return loss, torch.cat([torch.stack([loss, general_loss, class_loss]), *per_head]).detach()


def capture_step(run_step: Callable[[], None]) -> Callable[[], None]:
    """Return `run_step` as a CUDA graph, since the small layers are bound by kernel launches."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        run_step()
    return graph.replay


def draw_pool(sampler: MixtureSampler, speech_count: int, other_count: int) -> dict[str, Tensor]:
    """Return the fields of `POOL_STEPS` batches, stacked."""
    parts = [sampler.draw_speech_scenes(POOL_STEPS * speech_count), sampler.draw_other_scenes(POOL_STEPS * other_count)]
    return {
        name: torch.cat([getattr(part, name).unflatten(0, (POOL_STEPS, -1)) for part in parts], 1).nan_to_num(0, 0, 0)
        for name in vars(parts[0])
    }


def save_weights(network: SpeechNetwork, path: Path) -> None:
    """Write the network's parameters under their PyTorch names."""
    np.savez(path, **{name: value.cpu().numpy() for name, value in network.state_dict().items()})


def train_network(arguments: argparse.Namespace) -> None:
    """Train until the time is used up, with a learning rate that falls linearly to zero."""
    start_time = time.monotonic()
    recordings = load_recordings(arguments.data_directory, arguments.synthetic_fraction, arguments.jobs)
    print(f"loaded in {time.monotonic() - start_time:.0f} s", flush=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(arguments.seed)
    torch.set_float32_matmul_precision("high")
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    sampler = MixtureSampler(recordings, device, arguments.clip_frames * HOP_SIZE)
    del recordings
    network = SpeechNetwork().to(device)
    if arguments.initial_weights:
        network.load_state_dict(
            {name: torch.tensor(value) for name, value in np.load(arguments.initial_weights).items()}
        )
    optimizer = Soap(network.parameters())
    perceptual_loss = PerceptualLoss(device)
    counts = arguments.speech_scenes, arguments.other_scenes
    batch = Batch(**{name: values[0].clone() for name, values in draw_pool(sampler, *counts).items()})
    metric_sums = torch.zeros(9, device=device)

    def run_eager_step() -> None:
        network.zero_grad()
        loss, metrics = compute_loss(network, perceptual_loss, batch, arguments.speech_scenes)
        loss.backward()
        optimizer.step()
        metric_sums.add_(metrics)

    run_step: Callable[[], None] = run_eager_step
    if device.type == "cuda" and not arguments.eager:
        try:
            run_step = capture_step(run_eager_step)
        except RuntimeError:
            traceback.print_exc()
    first_step_time = time.monotonic()
    duration = 60 * arguments.minutes - (first_step_time - start_time)
    print(
        f"training for {duration:.0f} s; columns: loss, general, class, then file and stream SNR, disturbance, 1 - STOI"
    )
    step = 0
    saved_step = 0
    next_save_time = first_step_time + 5
    metric_sums.zero_()
    while (progress := (time.monotonic() - first_step_time) / duration) < 1:
        pool = draw_pool(sampler, *counts)
        for index in range(POOL_STEPS):
            for name, values in pool.items():
                getattr(batch, name).copy_(values[index])
            step += 1
            schedule = min(1, step / WARMUP_STEPS) * min(1, (1 - progress) / 0.75 + 0.002)
            optimizer.learning_rate.fill_(arguments.learning_rate * schedule)
            run_step()
            if step < 10 or step % (2 * POOL_STEPS) == 0:
                optimizer.update_bases()
        if time.monotonic() > next_save_time:
            means = (metric_sums / (step - saved_step)).cpu().numpy()
            print(f"{progress:.2f} step {step}", " ".join(f"{value:.3f}" for value in means), flush=True)
            if not all(parameter.isfinite().all() for parameter in network.parameters()):
                raise FloatingPointError(f"the weights are not finite at step {step}")
            save_weights(network, arguments.output)
            metric_sums.zero_()
            saved_step = step
            next_save_time += SAVE_INTERVAL_SECONDS
    save_weights(network, arguments.output)
    print(f"{step} steps")


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--minutes", type=float, default=7, help="including the time to load the data")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--speech-scenes", type=int, default=36, help="per batch")
    parser.add_argument("--other-scenes", type=int, default=12, help="per batch")
    parser.add_argument("--clip-frames", type=int, default=256, help="of 16 ms each")
    parser.add_argument("--synthetic-fraction", type=float, default=1, help="below 1 to start sooner")
    parser.add_argument("--initial-weights", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--eager", action="store_true", help="do not capture a CUDA graph")
    return parser.parse_args()


if __name__ == "__main__":
    train_network(parse_arguments())
