"""Preconditioned conjugate gradients (CG) for a batch of linear systems."""

from collections.abc import Callable

from circlet.utils.backend import get_namespace
from circlet.utils.types import Array

MatrixProduct = Callable[[Array], Array]


def solve_cg(
    apply_matrix: MatrixProduct,
    rhs: Array,
    *,
    max_iterations: int,
    relative_tolerance: float = 0.0,
    squared_tolerance: float | Array = 0.0,
    apply_preconditioner: MatrixProduct | None = None,
    n_batch_axes: int = 0,
) -> Array:
    """Solve ``A x = rhs`` by conjugate gradients, starting from zero.

    With ``r = rhs - A x`` and the preconditioner ``M``, a system stops changing once ``r · M r`` is at most
    `squared_tolerance`, or at most ``relative_tolerance**2`` times its initial value.

    Parameters
    ----------
    apply_matrix : callable
        Multiplies an array shaped like `rhs` by ``A``, which is Hermitian and positive semidefinite.
    rhs : array of shape (*batch_shape, *system_shape)
        A real or complex NumPy array or tensor. It is not modified.
    max_iterations : int
    relative_tolerance : float
    squared_tolerance : float or array
        An array broadcasts against shape ``(*batch_shape, 1, ..., 1)``, which has as many axes as `rhs`.
    apply_preconditioner : callable, optional
        Multiplies by ``M``, an approximate inverse of ``A``. Entries for which it returns zero stay zero in ``x``.
    n_batch_axes : int
        The number of leading axes that index independent systems.

    Returns
    -------
    array
        ``x``, with the shape and dtype of `rhs`.

    References
    ----------
    Hestenes and Stiefel, "Methods of conjugate gradients for solving linear systems", 1952.
    """
    xp = get_namespace(rhs)
    system_axes = tuple(range(n_batch_axes, rhs.ndim))
    is_complex = xp.isdtype(rhs.dtype, "complex floating")
    precondition = apply_preconditioner or (lambda residual: residual)

    def compute_inner_product(left: Array, right: Array) -> Array:
        products = xp.real(xp.conj(left) * right) if is_complex else left * right
        return xp.sum(products, axis=system_axes, keepdims=True)

    solution = xp.zeros_like(rhs)
    residual = rhs
    direction = precondition(residual)
    squared_norm = compute_inner_product(residual, direction)
    relative_threshold = relative_tolerance**2 * squared_norm
    for _ in range(max_iterations):
        is_active = (squared_norm > squared_tolerance) & (squared_norm > relative_threshold)
        if not bool(xp.any(is_active)):
            break
        product = apply_matrix(direction)
        curvature = compute_inner_product(direction, product)
        is_active &= curvature > 0
        step = is_active * squared_norm / xp.where(is_active, curvature, 1)
        solution += step * direction
        residual = residual - step * product
        preconditioned = precondition(residual)
        previous_norm = xp.where(is_active, squared_norm, 1)
        squared_norm = is_active * compute_inner_product(residual, preconditioned)
        direction = preconditioned + squared_norm / previous_norm * direction
    return solution
