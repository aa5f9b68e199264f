"""Train the bundled cascades for known noise. Each stage saves its progress, so a stopped run resumes."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from circlet.cascade.model import Cascade, CascadePass, TuningState
from circlet.data.batches import PatchMatrix
from circlet.data.metadata import TrainingMetadata
from circlet.data.sampling import draw_patches
from circlet.dsp.channels import project_on_principal_axes
from circlet.mixture.em import EMConfig, fit_mixture
from circlet.serialization.archive import read_model, write_model
from circlet.serialization.checkpoint import Checkpoint
from circlet.serialization.pretrained import WEIGHTS_DIRECTORY
from circlet.tuning.dataset import CropDataset
from circlet.tuning.init import initialize_pass
from circlet.tuning.trainer import train_passes
from circlet.utils.types import Array, Shape
from training.cascades.augmentation import draw_augmented_images, read_photos
from training.cascades.volumes import render_volume

Passes = tuple[CascadePass, ...]


@dataclass(frozen=True)
class Stage:
    """Passes that are trained jointly. `pass_shapes` has each one's patch side, stride, filters and components."""

    pass_shapes: list[tuple[int, int, int, int]]
    step_count: int
    crop_shape: Shape = (64, 64)
    batch_size: int = 8
    correlated_fraction: float = 0.15


SMALL = (6, 2, 48, 32)
STAGES = {
    "picture": [
        Stage([(8, 2, 64, 32), (12, 4, 96, 64), (8, 2, 64, 48), SMALL, (12, 4, 64, 64), SMALL, SMALL, SMALL], 32000),
        Stage(
            [(24, 8, 32, 24), (12, 4, 48, 32), (8, 4, 48, 32), (6, 2, 32, 32), (6, 2, 32, 24)], 6000, (64, 64), 8, 0.35
        ),
    ],
    "picture-fast": [
        Stage([(8, 4, 64, 32), SMALL, (6, 2, 40, 32)], 8000),
        Stage([(16, 8, 32, 24), (8, 4, 32, 24), (6, 3, 32, 24)], 3000, (64, 64), 8, 0.35),
    ],
    "volume": [
        Stage([(4, 2, 64, 32), (6, 3, 96, 64), (4, 2, 64, 48), (6, 3, 64, 48), (4, 2, 64, 48)], 13000, (18, 24, 24), 4)
    ],
    "volume-fast": [Stage([(4, 2, 48, 32), (4, 2, 48, 32)], 3000, (18, 24, 24), 4)],
}


def draw_signals(photo_directory: Path, n_axes: int, is_color: bool, rng: np.random.Generator) -> list[Array]:
    """Return clean signals of shape (*signal_shape, n_channels) for one stage."""
    if n_axes == 3:
        return [render_volume(rng) for _ in range(1200)]
    images = draw_augmented_images(read_photos(photo_directory), 6000, rng)
    if is_color:
        return [project_on_principal_axes(image) for image in images]
    return [image @ rng.dirichlet([1, 2, 0.7], 1).T.astype(np.float32) for image in images]


def train_stage(stage: Stage, photo_directory: Path, guide_passes: Passes, result_path: Path) -> Passes:
    """Return the stage's passes, each initialized from a mixture of its own."""
    if result_path.exists():
        state = read_model(result_path)
        assert isinstance(state, TuningState)
        return state.passes
    rng = np.random.default_rng(0)
    n_axes = len(stage.crop_shape)
    signals = draw_signals(photo_directory, n_axes, bool(guide_passes), rng)
    passes = []
    for index, (side, stride, n_filters, n_components) in enumerate(stage.pass_shapes):
        rows, _ = draw_patches([signal[..., -1] for signal in signals[:300]], (side,) * n_axes, 20000, rng)
        mixture = fit_mixture(PatchMatrix(rows), EMConfig(n_components, (side,) * n_axes, "reflect", max_iter=20), rng)
        passes.append(initialize_pass(mixture, index, (stride,) * n_axes, n_filters, rng, bool(guide_passes)))
    dataset = CropDataset(signals, stage.crop_shape, stage.batch_size, (2, 75), guide_passes, stage.correlated_fraction)
    learning_rate = 0.01 * (2000 / stage.step_count) ** 0.35
    with Checkpoint(result_path.with_suffix(".checkpoint"), repr(stage)) as checkpoint:
        result = train_passes(passes, dataset, stage.step_count, 0, checkpoint, learning_rate=learning_rate)
        write_model(TuningState(result, stage.step_count), result_path)
    return result


def main() -> None:
    """Train the named models, and replace their bundled weights."""
    parser = argparse.ArgumentParser("python -m training.cascades", description=__doc__)
    parser.add_argument("photo_directory", type=Path, help="clean PNG photographs of at least 256x256 pixels")
    parser.add_argument("names", nargs="*", default=list(STAGES), help=f"of {', '.join(STAGES)}; default: all")
    parser.add_argument("--work-directory", type=Path, default=Path("build/training"), help="holds the stages")
    arguments = parser.parse_args()
    arguments.work_directory.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)
    for name in arguments.names:
        results: list[Passes] = []
        for index, stage in enumerate(STAGES[name]):
            result_path = arguments.work_directory / f"{name}-{index}.npz"
            results.append(train_stage(stage, arguments.photo_directory, results[0] if index else (), result_path))
        guided = results[1] if len(results) > 1 else ()
        write_model(Cascade(results[0], guided, TrainingMetadata(mean_removed=True)), WEIGHTS_DIRECTORY / f"{name}.npz")
        print("wrote", name, flush=True)


if __name__ == "__main__":
    main()
