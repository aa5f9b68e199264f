"""The data fidelity term of photon counts."""

import math
from dataclasses import dataclass

from circlet.operators.base import LinearOperator
from circlet.utils.backend import clip, get_namespace
from circlet.utils.types import EagerArray

MIN_RATE = 1e-3  # photons; multiplicative updates cannot leave zero
ANSCOMBE_OFFSET = 3 / 8
ITERATION_RANGE = (3, 30)
ITERATION_FACTOR = 2.0


def apply_anscombe(rates: EagerArray) -> EagerArray:
    """Apply the transform under which Poisson noise has unit variance."""
    return 2 * get_namespace(rates).sqrt(rates + ANSCOMBE_OFFSET)


def invert_anscombe(values: EagerArray) -> EagerArray:
    """Invert `apply_anscombe`. The result is at least `MIN_RATE`."""
    return clip(values, 2 * math.sqrt(MIN_RATE + ANSCOMBE_OFFSET), math.inf) ** 2 / 4 - ANSCOMBE_OFFSET


@dataclass(eq=False)
class PoissonLikelihood:
    """The `DataFidelity` of ``counts ~ Poisson(A rates)``, as a function of ``apply_anscombe(rates)``.

    To second order, a quadratic penalty in that domain is a gamma prior on the rates, for which the EM update is a
    weighted mean of the Richardson-Lucy update and the prior's mode. Every iterate is therefore positive.

    Attributes
    ----------
    operator : LinearOperator
        With non-negative entries.
    counts : array
        The non-negative measurement.
    rates : array of shape `operator.input_shape`
        The initial estimate; afterwards the last solution, which warm-starts the next.
    min_rates : array of shape (n_channels, 1, ..., 1)
        The lower bound of the rates, at least `MIN_RATE`.
    prior_weight : float
        The factor on the proximal penalty.
    is_saturated : boolean array shaped like `counts`, or None
        Where the count is a lower bound.

    References
    ----------
    Lange, Bahn and Little, "A theoretical study of some maximum likelihood algorithms for emission and transmission
    tomography", 1987.
    """

    operator: LinearOperator
    counts: EagerArray
    rates: EagerArray
    min_rates: EagerArray
    prior_weight: float
    is_saturated: EagerArray | None = None

    def __post_init__(self) -> None:
        self._sensitivity = clip(self.operator.apply_adjoint(get_namespace(self.counts).ones_like(self.counts)), 0, 2)

    def build_initial_estimate(self) -> EagerArray:
        """Return the transform of `rates`."""
        return apply_anscombe(self.rates)

    def apply_prox(self, estimate: EagerArray, sigma: float) -> EagerArray:
        """Approximate the proximal operator by EM updates with Nesterov momentum on the square root of the rates."""
        xp = get_namespace(estimate)
        weight = self.prior_weight / sigma**2
        denominator = self._sensitivity + weight
        prior_term = weight * xp.maximum(invert_anscombe(estimate), self.min_rates)
        root_rate = math.sqrt(weight / (1 + weight))  # of the slowest mode's convergence
        n_iterations = min(max(round(ITERATION_FACTOR / root_rate), ITERATION_RANGE[0]), ITERATION_RANGE[1])
        extrapolated = self.rates
        previous_roots = xp.sqrt(self.rates)
        for iteration in range(n_iterations):
            ratios = self.counts / clip(self.operator.apply_forward(extrapolated), MIN_RATE, math.inf)
            if self.is_saturated is not None:
                ratios[self.is_saturated & (ratios < 1)] = 1
            updated = (extrapolated * self.operator.apply_adjoint(ratios) + prior_term) / denominator
            self.rates = xp.maximum(updated, self.min_rates)
            roots = xp.sqrt(self.rates)
            momentum = min((iteration + 1) / (iteration + 4), (1 - root_rate) / (1 + root_rate))
            extrapolated = xp.maximum(roots + momentum * (roots - previous_roots), roots / 2) ** 2
            previous_roots = roots
        return apply_anscombe(self.rates)
