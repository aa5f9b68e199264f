"""A context cascade, conditioned on one descriptor, applied to planes of any size on any back end."""

import math
from dataclasses import dataclass

import numpy as np

from circlet.cascade.context_executor import execute_context_cascade
from circlet.cascade.context_model import BORDER, ContextCascade, Expert, Weights
from circlet.cascade.reference import mirror_indices
from circlet.tiling.plan import round_up
from circlet.utils.backend import to_device_of
from circlet.utils.types import Array, EagerArray

MAX_MAGNITUDE = 1e5  # in units of the noise; beyond it, float32 rounding would pass for noise


@dataclass(frozen=True, eq=False)
class ConditionedCascade:
    """A model with the weights that one descriptor selects.

    Attributes
    ----------
    model : ContextCascade
    weights : list of mapping
    scale_factor : float
        The factor by which the model refines the descriptor's scale.
    noiseless_probability : float
        That the image is clean, or only compressed.
    """

    model: ContextCascade
    weights: list[Weights]
    scale_factor: float
    noiseless_probability: float

    @classmethod
    def from_descriptor(cls, model: ContextCascade, descriptor: Array) -> "ConditionedCascade":
        """Select the weights."""
        weights, conditioning = model.select_weights(descriptor)
        noiseless_probability = math.exp(conditioning.log_probabilities[0, Expert.NOISELESS])
        return cls(model, weights, math.exp(conditioning.log_sigma[0]), noiseless_probability)

    def extract_noise(
        self, planes: EagerArray, n_jobs: int | None, *, predicts_error: bool = False
    ) -> tuple[EagerArray, Array | None]:
        """Estimate the noise in `planes`.

        Parameters
        ----------
        planes : float32 array or tensor of shape (1 or 3, height, width)
            In units of the noise. A tensor keeps its device and its gradient.
        n_jobs : int or None
        predicts_error : bool
            Whether to return the error too, which needs a NumPy array.

        Returns
        -------
        noise : array of the shape and type of `planes`
        error : ndarray of the shape of `planes`, or None
            The expected squared error of ``planes - noise``.
        """
        architecture = self.model.architecture
        _, height, width = planes.shape
        inner = (slice(None), slice(BORDER, BORDER + height), slice(BORDER, BORDER + width))
        sides = [round_up(length + 2 * BORDER, architecture.alignment) for length in (height, width)]
        if not isinstance(planes, np.ndarray):
            from circlet.cascade.context_reference import run_context_cascade

            rows = to_device_of(planes, mirror_indices(np.arange(sides[0]) - BORDER, height))
            columns = to_device_of(planes, mirror_indices(np.arange(sides[1]) - BORDER, width))
            weights = [{name: to_device_of(planes, array) for name, array in layer.items()} for layer in self.weights]
            padded = planes[:, rows[:, None], columns].clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)
            return run_context_cascade(architecture, weights, padded[None])[0][0][inner], None
        widths = ((0, 0), (BORDER, sides[0] - height - BORDER), (BORDER, sides[1] - width - BORDER))
        padded = np.ascontiguousarray(np.pad(planes, widths, "symmetric"))
        padded.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=padded)
        noise, log_error = execute_context_cascade(
            architecture, self.weights, padded, n_jobs, predicts_error=predicts_error
        )
        if log_error is None:
            return noise[inner], None
        error = np.exp(log_error[[0, 1, 1][: len(planes)]].clip(max=12))
        return noise[inner], error.repeat(2, axis=1).repeat(2, axis=2)[inner]
