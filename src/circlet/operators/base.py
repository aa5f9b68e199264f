"""Linear operators, and the data fidelity terms that are built from them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from circlet.optim.cg import solve_cg
from circlet.utils.backend import get_namespace
from circlet.utils.types import Array

MAX_CG_ITERATIONS = 30
CG_TOLERANCE = 0.03  # on the residual of an update; the next HQS iteration corrects the rest


class LinearOperator(ABC):
    """A linear map ``A`` from planes to a measurement.

    Attributes
    ----------
    input_shape : tuple of int
        ``(n_channels, *signal_shape)``.
    halo : tuple of int, or None
        The receptive field of a measured sample on either side of each signal axis. None means that it is global, so
        that the problem cannot be tiled.
    """

    input_shape: tuple[int, ...]
    halo: tuple[int, ...] | None = None

    @abstractmethod
    def apply_forward(self, planes: Array) -> Array:
        """Return ``A planes``."""

    @abstractmethod
    def apply_adjoint(self, measurement: Array) -> Array:
        """Return ``Aᴴ measurement``, of shape `input_shape`."""

    def apply_prox(self, estimate: Array, measurement: Array, weight: float | Array) -> Array:
        """Return the ``x`` that minimizes ``|A x - measurement|**2 + weight * |x - estimate|**2``.

        `weight` is a number, or one per channel with shape ``(n_channels, 1, ..., 1)``. This implementation runs CG on
        the normal equations; subclasses override it with a closed form.
        """
        return estimate + solve_cg(
            lambda update: self.apply_adjoint(self.apply_forward(update)) + weight * update,
            self.apply_adjoint(measurement - self.apply_forward(estimate)),
            max_iterations=MAX_CG_ITERATIONS,
            relative_tolerance=CG_TOLERANCE,
        )


@dataclass(frozen=True, eq=False)
class LeastSquares:
    """The `DataFidelity` ``|A x - measurement|**2 / (2 * noise_variance)`` of Gaussian noise.

    Attributes
    ----------
    operator : LinearOperator
    measurement : array
    noise_variance : float, or array of shape (n_channels, 1, ..., 1)
        0 makes the measurement an equality constraint.
    initial_estimate : array of shape `operator.input_shape`
    """

    operator: LinearOperator
    measurement: Array
    noise_variance: float | Array
    initial_estimate: Array

    def build_initial_estimate(self) -> Array:
        """Return `initial_estimate`."""
        return self.initial_estimate

    def apply_prox(self, estimate: Array, sigma: float) -> Array:
        """Apply the proximal operator with step ``sigma**2``."""
        return self.operator.apply_prox(estimate, self.measurement, self.noise_variance / sigma**2)


@dataclass(frozen=True, eq=False)
class BoxConstraint:
    """The `DataFidelity` ``lower <= x <= upper``, whose proximal operator is a projection.

    Attributes
    ----------
    initial_estimate : array
    lower, upper : array, or None
        Bounds that broadcast against the estimate. None is no bound; equal bounds fix a sample.
    """

    initial_estimate: Array
    lower: Array | None = None
    upper: Array | None = None

    def build_initial_estimate(self) -> Array:
        """Return the projection of `initial_estimate`."""
        return self.apply_prox(self.initial_estimate, 0.0)

    def apply_prox(self, estimate: Array, sigma: float) -> Array:
        """Project `estimate` onto the box. The result does not depend on `sigma`."""
        xp = get_namespace(estimate)
        if self.lower is not None:
            estimate = xp.maximum(estimate, self.lower)
        return estimate if self.upper is None else xp.minimum(estimate, self.upper)
