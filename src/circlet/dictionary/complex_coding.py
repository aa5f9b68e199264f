"""OMP and the lasso for complex patches, vectorized over a batch with NumPy.

`atoms` has shape (n_atoms, n_features). `patches` have unit norm and are 0 wherever `observed`, a float array of their
shape or of shape (1, n_features), is 0. Both functions return dense codes of shape (n_patches, n_atoms).
"""

import numpy as np

from circlet.dictionary.omp import CodingConfig
from circlet.utils.numeric import invert_positive
from circlet.utils.types import Array, FloatArray

MAX_LASSO_ITERATIONS = 5000
MAX_DUALITY_GAP = 1e-4  # relative to the objective
GAP_CHECK_INTERVAL = 10


def encode_complex_omp(
    atoms: Array, patches: Array, observed: FloatArray, initial_norms: FloatArray, max_errors: FloatArray,
    config: CodingConfig,
) -> Array:  # fmt: skip
    """Run the OMP of `circlet.dictionary.omp`, with an orthonormal basis of each patch's selected atoms.

    `initial_norms` holds the atoms' squared norms on the observed samples, 0 for unusable ones. `max_errors` has one
    bound per patch.
    """
    n_patches = len(patches)
    rows = np.arange(n_patches)
    adjoint = atoms.conj().T
    correlations = patches @ adjoint
    norms = np.broadcast_to(initial_norms, correlations.shape).copy()
    basis = np.zeros((n_patches, config.n_nonzero, patches.shape[1]), atoms.dtype)
    triangle = np.tile(np.eye(config.n_nonzero, dtype=atoms.dtype), (n_patches, 1, 1))
    coordinates = np.zeros((n_patches, config.n_nonzero, 1), atoms.dtype)
    support = np.zeros((n_patches, config.n_nonzero), np.intp)
    errors = np.ones(n_patches)
    is_active = np.ones(n_patches, bool)
    for k in range(config.n_nonzero):
        weights = invert_positive(initial_norms if config.is_classic else norms) * (norms > config.min_norm)
        scores = _square_magnitude(correlations) * weights
        selected = scores.argmax(1)
        is_active &= (errors > max_errors) & (scores[rows, selected] > config.min_correlation**2)
        if not is_active.any():
            break
        direction = atoms[selected] * observed * is_active[:, None]
        for _ in range(2):  # a second Gram-Schmidt pass keeps the basis orthogonal
            projections = np.vecdot(basis[:, :k], direction[:, None])
            direction -= (projections[:, None] @ basis[:, :k])[:, 0]
            triangle[:, :k, k] += projections
        lengths = np.where(is_active, np.linalg.norm(direction, axis=1), 1)
        direction /= lengths[:, None]
        coordinate = np.vecdot(direction, patches)
        overlaps = direction @ adjoint
        correlations -= coordinate[:, None] * overlaps
        norms -= _square_magnitude(overlaps)
        norms[rows, selected] = 0
        errors -= _square_magnitude(coordinate)
        basis[:, k] = direction
        triangle[:, k, k] = lengths
        coordinates[:, k, 0] = coordinate
        support[:, k] = selected
    codes = np.zeros_like(correlations)
    np.add.at(codes, (rows[:, None], support), np.linalg.solve(triangle, coordinates)[..., 0])
    return codes


def encode_complex_lasso(
    atoms: Array, patches: Array, observed: FloatArray, penalties: FloatArray, lipschitz_constant: float
) -> Array:
    """Solve the lasso with one penalty per patch by FISTA with adaptive restarts, until the duality gap is small.

    `lipschitz_constant` is the squared spectral norm of `atoms`.

    References
    ----------
    Beck and Teboulle, "A fast iterative shrinkage-thresholding algorithm for linear inverse problems", 2009.
    O'Donoghue and Candès, "Adaptive restart for accelerated gradient schemes", 2015.
    """
    adjoint = atoms.conj().T
    observed = np.broadcast_to(observed, patches.shape)
    penalties = penalties.astype(observed.dtype)
    result = np.zeros((len(patches), len(atoms)), atoms.dtype)
    remaining = np.arange(len(patches))
    codes = result.copy()
    extrapolated = result.copy()
    ages = np.zeros(len(patches), observed.dtype)  # iterations since the last restart
    for _ in range(MAX_LASSO_ITERATIONS // GAP_CHECK_INTERVAL):
        thresholds = penalties[:, None] / lipschitz_constant
        for _ in range(GAP_CHECK_INTERVAL):
            updated = extrapolated + ((patches - extrapolated @ atoms) * observed / lipschitz_constant) @ adjoint
            updated *= 1 - thresholds / np.maximum(np.abs(updated), thresholds)
            change = updated - codes
            ages = np.where(np.vecdot(extrapolated - updated, change).real > 0, 0, ages + 1)
            extrapolated = updated + (ages / (ages + 3))[:, None] * change
            codes = updated
        result[remaining] = codes
        residuals = (patches - codes @ atoms) * observed
        errors = np.vecdot(residuals, residuals).real
        primal = errors / 2 + penalties * np.abs(codes).sum(1)
        dual_scale = penalties / np.maximum(np.abs(residuals @ adjoint).max(1), penalties)
        dual = dual_scale * np.vecdot(residuals, patches).real - dual_scale**2 * errors / 2
        is_open = primal - dual > MAX_DUALITY_GAP * primal
        remaining, patches, observed, penalties, codes, extrapolated, ages = (
            array[is_open] for array in (remaining, patches, observed, penalties, codes, extrapolated, ages)
        )
        if not len(remaining):
            break
    return result


def _square_magnitude(values: Array) -> FloatArray:
    return np.square(values.real) + np.square(values.imag)
