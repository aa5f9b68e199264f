import numpy as np
import pytest

from circlet.optim.cg import solve_cg
from circlet.optim.hqs import solve_hqs


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("is_preconditioned", [False, True])
def test_solve_cg_matches_direct_solution_per_batch_item(rng, dtype, is_preconditioned):
    factors = rng.normal(size=(3, 12, 24)).view(dtype)
    matrices = factors @ factors.conj().swapaxes(1, 2) + np.eye(12)
    rhs = rng.normal(size=(3, 12)).astype(dtype) * [[1], [0], [1e6]]
    diagonals = np.diagonal(matrices, axis1=1, axis2=2).real
    actual = solve_cg(
        lambda x: np.einsum("bij,bj->bi", matrices, x),
        rhs,
        max_iterations=100,
        relative_tolerance=1e-12,
        apply_preconditioner=(lambda x: x / diagonals) if is_preconditioned else None,
        n_batch_axes=1,
    )
    np.testing.assert_allclose(actual, np.linalg.solve(matrices, rhs[..., None])[..., 0], rtol=1e-8)


def test_solve_cg_stops_each_system_at_its_tolerance():
    tolerances = np.array([[4.0], [0.0]])
    actual = solve_cg(lambda x: 2 * x, np.ones((2, 3)), max_iterations=5, squared_tolerance=tolerances, n_batch_axes=1)
    np.testing.assert_array_equal(actual, [[0, 0, 0], [0.5, 0.5, 0.5]])


class UnitNoiseFidelity:
    def build_initial_estimate(self):
        return np.zeros(1)

    def apply_prox(self, estimate, sigma):
        return (estimate + sigma**2 * 6) / (1 + sigma**2)


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_solve_hqs_converges_to_posterior_mean_of_gaussian_prior(momentum):
    """The measurement is 6 with variance 1; the split prior has mean 0 and variance 1 + sigma**2 = 2."""
    actual = solve_hqs(UnitNoiseFidelity(), lambda x, sigma: x / (1 + sigma**2), np.ones(40), momentum)
    np.testing.assert_allclose(actual, 4)
