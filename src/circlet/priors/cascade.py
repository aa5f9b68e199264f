"""A `Cascade` as a prior."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from circlet.cascade.kernel import get_adapted_weights, run_passes
from circlet.cascade.model import Cascade
from circlet.cascade.reference import NoiseAdaptedWeights, compute_halo, get_lattice, run_pass
from circlet.tiling.execute import collect_tiles
from circlet.tiling.plan import TilePlan
from circlet.utils.backend import to_device_of
from circlet.utils.types import Array, EagerArray, Shape, Slices

TENSOR_TILE_SIZE = 1 << 22  # a pass on a device holds about 400 bytes per sample


@dataclass(frozen=True)
class CascadeDenoiser:
    """A `ComponentDenoiser` that runs the fused kernel on NumPy arrays, and the reference implementation on tensors."""

    model: Cascade
    n_jobs: int | None = None

    @property
    def alignment(self) -> Shape:
        strides = [cascade_pass.stride for cascade_pass in (*self.model.passes, *self.model.guided)]
        return tuple(np.lcm.reduce(strides).tolist())

    def get_halo(self, is_guided: bool) -> Shape:
        passes = (*self.model.passes, *self.model.guided) if is_guided else self.model.passes
        return tuple(compute_halo(passes, axis, step) for axis, step in enumerate(self.alignment))

    def denoise_component(
        self, plane: EagerArray, spectrum: Array | None, guide: EagerArray | None, sigma: float, region: Slices | None
    ) -> EagerArray:
        passes = self.model.passes if guide is None or not self.model.guided else self.model.guided
        if isinstance(plane, np.ndarray):
            guide = None if guide is None else np.ascontiguousarray(guide)
            return run_passes(passes, np.ascontiguousarray(plane), spectrum, guide, self.n_jobs, region)
        noisy = plane[..., None]
        guide = noisy if guide is None else guide[..., None]
        estimate = noisy
        for cascade_pass in passes:
            weights = NoiseAdaptedWeights(
                *map(partial(to_device_of, plane), get_adapted_weights(cascade_pass, spectrum))
            )
            function = partial(run_pass, get_lattice(cascade_pass), weights)
            plan = TilePlan(function, cascade_pass.patch_shape, cascade_pass.stride, tile_size=TENSOR_TILE_SIZE)
            estimate = collect_tiles(plan, estimate, noisy, guide)
        return estimate[..., 0]
