"""Train a blind image model for a fixed time, on a GPU if there is one."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from circlet.cascade.context_model import BORDER, Expert
from circlet.serialization.archive import write_model
from training.images.network import ARCHITECTURES, TrainableCascade
from training.images.pool import Batch, ExamplePool, ExampleProducer
from training.images.scenes import Photos
from training.images.soap import Soap

ERROR_FLOOR = 0.05  # as a fraction of the noise's power; keeps flat crops from dominating the loss
REPORT_SECONDS = 20


def perturb_batch(batch: Batch) -> Batch:
    """Perturb half the descriptors, and the scale of all noise but white: a large image is not uniform."""
    expert = batch.labels[:, :1]
    strength = (2 * torch.rand_like(expert) - 1).clamp(min=0)
    jitter = 0.1 * (torch.randn_like(batch.descriptors) + torch.randn_like(expert))
    descriptors = batch.descriptors + functional.pad((strength * jitter)[:, :-1], (0, 1))
    log_gain = 0.25 * (expert != int(Expert.WHITE)) * torch.randn_like(expert)
    gain = log_gain.exp()
    labels = torch.cat([batch.labels[:, :2], batch.labels[:, 2:] * gain**2], 1)
    return Batch(batch.clean * gain[..., None, None], batch.noise * gain[..., None, None], descriptors, labels)


def compute_losses(network: TrainableCascade, batch: Batch) -> Tensor:
    """Return the mean log error power, and the losses of the error head, the expert choice and the noise level."""
    noise, log_error, conditioning = network(batch.clean + batch.noise, batch.descriptors)
    expert, log_sigma, negligible_variance = batch.labels.unbind(1)
    is_color = batch.descriptors[:, -1]
    inner = (..., slice(BORDER, -BORDER), slice(BORDER, -BORDER))
    squared_error = (noise - batch.noise)[inner].square()
    plane_count = 1 + 2 * is_color
    floor = ERROR_FLOOR * batch.noise[inner].square().mean((2, 3)).sum(1) / plane_count + negligible_variance
    restoration_loss = (squared_error.mean((2, 3)).sum(1) / plane_count + floor).log().mean()

    # The gamma deviance is least where the prediction is the mean, whatever the error's distribution.
    pooled = functional.avg_pool2d(squared_error.detach(), 2)
    target = torch.stack([pooled[:, 0], (pooled[:, 1] + pooled[:, 2]) / 2], 1) + 0.003
    log_error = log_error[..., BORDER // 2 : -BORDER // 2, BORDER // 2 : -BORDER // 2].clamp(-12, 12)
    deviance = (log_error + (target * (-log_error).exp()).clamp(max=300)).mean((2, 3))
    error_loss = (deviance[:, 0] + is_color * deviance[:, 1]).mean()
    expert_loss = -conditioning.log_probabilities.gather(1, expert.long()[:, None]).mean()
    level_loss = ((conditioning.log_sigma - log_sigma).square() + 1e-3).sqrt().mean()
    return torch.stack([restoration_loss, error_loss, expert_loss, level_loss])


def capture_cuda_graph(run_step: Callable[[], None]) -> Callable[[], None]:
    """Return a function that replays `run_step` without Python or kernel launch overhead."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            run_step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()
    return graph.replay


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser("python -m training.images", description=__doc__)
    parser.add_argument("photo_directory", type=Path, help="clean photographs of 256x256 pixels, PNG or WebP")
    parser.add_argument("name", choices=ARCHITECTURES)
    parser.add_argument("output_directory", type=Path, help="receives NAME.npz, and NAME.pt for --initial-weights")
    parser.add_argument("--seconds", type=float, required=True, help="wall time, with start-up and compilation")
    parser.add_argument("--initial-weights", type=Path)
    parser.add_argument("--learning-rate", type=float, default=2.5e-3)
    parser.add_argument("--batch-size", type=int, default=48)
    parser.add_argument("--crop-size", type=int, default=112, help="a multiple of 8")
    parser.add_argument("--pool-size", type=int, default=24_000, help="examples of 0.8 MB on the device")
    parser.add_argument("--workers", type=int, default=8, help="processes that simulate examples")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-compile", action="store_true", help="do not compile the layers, which takes minutes")
    return parser.parse_args()


def main() -> None:
    """Train until the time is up, saving the weights at every report."""
    arguments = parse_arguments()
    stop_time = time.monotonic() + arguments.seconds
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # A GPU's workers run ahead during compilation. A CPU's are limited, since they compete with training.
    chunks_per_worker = max(1, arguments.pool_size // (48 * arguments.workers)) if device == "cuda" else 3
    producer = ExampleProducer(Photos(arguments.photo_directory), arguments.workers, chunks_per_worker, arguments.seed)
    torch.manual_seed(arguments.seed)
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high")
    network = TrainableCascade(ARCHITECTURES[arguments.name])
    if arguments.initial_weights:
        network.load_state_dict(torch.load(arguments.initial_weights, "cpu"))
    network.to(device)
    optimizer = Soap(network.parameters())
    pool = ExamplePool(producer, arguments.pool_size, device)
    loss_weights = torch.tensor([1, 0.01, 0.05, 0.1], device=device)
    loss_sums = torch.zeros(5, device=device)

    def run_step() -> None:
        network.zero_grad()
        losses = compute_losses(network, perturb_batch(pool.draw_batch(arguments.batch_size, arguments.crop_size)))
        (losses * loss_weights).sum().backward()
        optimizer.step()
        loss_sums.add_(functional.pad(losses.detach(), (0, 1), value=1))

    def save_weights() -> None:
        write_model(network.export_model(), arguments.output_directory / f"{arguments.name}.npz")
        torch.save(network.state_dict(), arguments.output_directory / f"{arguments.name}.pt")

    while pool.total_count < arguments.batch_size:
        time.sleep(0.1)
        pool.collect_examples()
    if not arguments.no_compile:
        torch._dynamo.config.recompile_limit = 64
        network.run_pass = torch.compile(network.run_pass, dynamic=False)
        network.run_block = torch.compile(network.run_block, dynamic=False)
    take_step = capture_cuda_graph(run_step) if device == "cuda" else run_step
    start_time = time.monotonic()
    report_time = start_time + 3
    step = 0
    while (now := time.monotonic()) < stop_time:
        remaining = (stop_time - now) / (stop_time - start_time)
        optimizer.learning_rate.fill_(arguments.learning_rate * min(1, (step + 1) / 300) * min(1, remaining / 0.8))
        if step % 20 == 0:
            pool.collect_examples()
        take_step()
        if step < 10 or step % (30 if step < 600 else 150) == 0:
            optimizer.update_bases()
        step += 1
        if now > report_time:
            losses = " ".join(f"{loss:.4f}" for loss in (loss_sums[:-1] / loss_sums[-1]).tolist())
            print(
                f"{arguments.name}: {stop_time - now:.0f} s left, step {step}, {pool.total_count} examples, {losses}",
                flush=True,
            )
            loss_sums.zero_()
            save_weights()
            report_time = now + REPORT_SECONDS
    save_weights()


if __name__ == "__main__":
    main()
