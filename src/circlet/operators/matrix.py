"""A user's matrix, or SciPy or PyLops operator, as a `LinearOperator` on planes."""

import copy

import numpy as np
import scipy.sparse.linalg

from circlet.operators.base import LinearOperator
from circlet.utils.types import Array, Shape

MAX_ADJOINT_ERROR = 0.1


class MatrixOperator(LinearOperator):
    """``matrix @ signal.ravel()``, as a function of the signal's planes.

    Parameters
    ----------
    matrix : scipy.sparse.linalg.LinearOperator
    signal_shape : tuple of int
    channel_axis : int or None
        Of `signal_shape`.
    is_complex : bool
        Whether the signal is complex. The planes are then its real parts, followed by its imaginary parts.
    scale : float
        A factor on the matrix.
    """

    def __init__(
        self,
        matrix: scipy.sparse.linalg.LinearOperator,
        signal_shape: Shape,
        channel_axis: int | None,
        is_complex: bool,
        scale: float = 1.0,
    ) -> None:
        self._matrix = matrix
        self._signal_shape = (1, *signal_shape) if channel_axis is None else signal_shape
        self._channel_axis = channel_axis or 0
        self.is_complex = is_complex
        self._row_weights: float | Array = scale
        self.input_shape = self.split_signal(np.zeros(signal_shape)).shape

    def select_rows(self, is_selected: Array) -> "MatrixOperator":
        """Return this operator with its other rows set to zero."""
        operator = copy.copy(self)
        operator._row_weights = self._row_weights * is_selected
        return operator

    def split_signal(self, signal: Array) -> Array:
        """Convert a signal, flat or not, to float32 planes."""
        channels = np.moveaxis(np.reshape(signal, self._signal_shape), self._channel_axis, 0)
        planes = np.concatenate([channels.real, channels.imag]) if self.is_complex else channels.real
        return np.ascontiguousarray(planes, np.float32)

    def join_planes(self, planes: Array) -> Array:
        """Invert `split_signal`, and return the flat signal."""
        channels = planes[: len(planes) // 2] + 1j * planes[len(planes) // 2 :] if self.is_complex else planes
        return np.moveaxis(channels, 0, self._channel_axis).ravel()

    def apply_forward(self, planes: Array) -> Array:
        """Return the flat measurement."""
        return self._row_weights * multiply_vector(self._matrix, self.join_planes(planes))

    def apply_adjoint(self, measurement: Array) -> Array:
        """Apply the adjoint with respect to the real inner product."""
        return self.split_signal(multiply_vector(self._matrix, self._row_weights * measurement, adjoint=True))


def multiply_vector(matrix: scipy.sparse.linalg.LinearOperator, vector: Array, adjoint: bool = False) -> Array:
    """Multiply by `matrix` or its adjoint, in the matrix's precision. A real matrix gets only real vectors."""
    multiply = matrix.rmatvec if adjoint else matrix.matvec
    dtype = np.result_type(matrix.dtype, np.float32)
    if np.iscomplexobj(vector) and dtype.kind != "c":
        return multiply(vector.real.astype(dtype)) + 1j * multiply(vector.imag.astype(dtype))
    return multiply(vector.astype(dtype if np.iscomplexobj(vector) else np.finfo(dtype).dtype))


def measure_gain(matrix: scipy.sparse.linalg.LinearOperator, rng: np.random.Generator) -> float:
    """Return a typical singular value of `matrix`, and raise ValueError if its adjoint is missing or wrong.

    It is the geometric mean of two estimates, which equal each other if all nonzero singular values do.
    """
    probe = rng.standard_normal(matrix.shape[1])
    measurement = multiply_vector(matrix, probe).astype(complex if np.dtype(matrix.dtype).kind == "c" else float)
    try:
        back_projection = multiply_vector(matrix, measurement / (np.abs(measurement).max() or 1), adjoint=True)
    except NotImplementedError:
        raise ValueError("operator has no adjoint; define rmatvec") from None
    back_projection = back_projection.astype(complex) * np.abs(measurement).max()
    energy = np.linalg.norm(measurement) ** 2
    if not 0 < energy < np.inf:
        raise ValueError(f"operator maps a random signal to a vector of squared norm {energy}; expected a positive one")
    ratio = np.vdot(probe, back_projection).real / energy
    if not abs(ratio - 1) <= MAX_ADJOINT_ERROR:
        raise ValueError(
            f"operator's rmatvec is not the adjoint of its matvec: their inner products have a ratio of {ratio:.3g}"
        )
    return float(np.sqrt(np.linalg.norm(back_projection) / np.sqrt(min(matrix.shape))))
