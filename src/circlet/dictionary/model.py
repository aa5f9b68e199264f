"""The patch dictionaries as frozen dataclasses."""

import math
from dataclasses import dataclass, field

import numpy as np

from circlet.data.metadata import TrainingMetadata
from circlet.dsp.transforms import view_as_real
from circlet.utils.numeric import invert_positive
from circlet.utils.types import Array, FloatArray, Shape
from circlet.utils.validation import check_choice, check_count, check_positive, check_shape

SELECTIONS = ("recursive", "classic")
GENERATOR_DTYPES = (np.float32, np.float64, np.complex64, np.complex128)


@dataclass(frozen=True, eq=False)
class SparseModel:
    """The base of both patch dictionaries. Atoms are patch-sized windows of `generators`, scaled to unit norm.

    Attributes
    ----------
    generators : ndarray of shape (n_generators, *generator_shape, n_channels)
        Real or complex.
    patch_shape : tuple of int
        Without the channel axis.
    n_nonzero : int
        The maximum number of atoms in a code, the constant atom included.
    max_error : float or None
        Coding stops once a patch's sum of squared errors is at most this.
    selection : {"recursive", "classic"}
        The selection rule of OMP: order-recursive, or by correlation.
    penalty : float or None
        If set, codes minimize ``½‖x - Dz‖² + penalty · ‖z‖₁``.
    positive : bool
        Whether codes are non-negative.
    constant_atom : bool
        Whether a constant atom follows the others.
    origin : TrainingMetadata
    """

    generators: Array
    patch_shape: Shape = field(init=False)
    n_nonzero: int = field(default=8, kw_only=True)
    max_error: float | None = field(default=None, kw_only=True)
    selection: str = field(default="recursive", kw_only=True)
    penalty: float | None = field(default=None, kw_only=True)
    positive: bool = field(default=False, kw_only=True)
    constant_atom: bool = field(default=True, kw_only=True)
    origin: TrainingMetadata = field(default=TrainingMetadata(), kw_only=True)

    def __post_init__(self) -> None:
        generators = self.generators
        if not isinstance(generators, np.ndarray) or generators.dtype not in GENERATOR_DTYPES or not generators.size:
            raise ValueError("generators must be a non-empty array of float32, float64, complex64 or complex128")
        if not np.isfinite(generators).all():
            raise ValueError("generators contains NaN or infinity")
        if check_shape(self.patch_shape, "patch_shape") != self.patch_shape:
            raise ValueError(f"patch_shape must be a tuple, got {self.patch_shape!r}")
        check_period(generators.shape[1:-1], self.patch_shape)
        self._check_coding_settings()

    def _check_coding_settings(self) -> None:
        check_choice(self.selection, "selection", SELECTIONS)
        if self.max_error is not None and not (isinstance(self.max_error, int | float) and self.max_error >= 0):
            raise ValueError(f"max_error must be a sum of squared errors >= 0 or None, got {self.max_error!r}")
        if self.penalty is not None:
            check_positive(self.penalty, "penalty")
            if self.max_error is not None:
                raise ValueError(f"penalty={self.penalty} and max_error={self.max_error} are exclusive; pass only one")
        if self.positive and self.is_complex:
            raise ValueError("positive=True requires real data, but the generators are complex")
        if check_count(self.n_nonzero, "n_nonzero") > self.max_rank:
            raise ValueError(
                f"n_nonzero must be at most {self.max_rank}, the rank of {self.n_atoms} atoms with "
                f"n_features={self.n_features}, got {self.n_nonzero}"
            )

    @property
    def period(self) -> Shape:
        """The number of shifts of a generator along each axis."""
        raise NotImplementedError

    @property
    def is_circulant(self) -> bool:
        """Whether the atoms are all circular shifts of full generators."""
        return self.period == self.patch_shape == self.generators.shape[1:-1]

    @property
    def is_complex(self) -> bool:
        return self.generators.dtype.kind == "c"

    @property
    def n_channels(self) -> int:
        return self.generators.shape[-1]

    @property
    def n_features(self) -> int:
        return math.prod(self.patch_shape) * self.n_channels

    @property
    def n_shifts(self) -> int:
        """The number of atoms per generator."""
        return math.prod(self.period)

    @property
    def n_atoms(self) -> int:
        return len(self.generators) * self.n_shifts + self.constant_atom

    @property
    def max_rank(self) -> int:
        """An upper bound on the number of linearly independent atoms."""
        return min(self.n_features, self.n_atoms)


@dataclass(frozen=True, eq=False)
class Dictionary(SparseModel):
    """A phase-invariant dictionary, with `generators` of shape (n_generators, *period, n_channels).

    Atom ``k * prod(period) + s`` is the first `patch_shape` samples of ``np.roll(generators[k], shift)``, scaled to
    unit norm, where ``shift = np.unravel_index(s, period)``.
    """

    patch_shape: Shape

    @property
    def period(self) -> Shape:
        return self.generators.shape[1:-1]


@dataclass(frozen=True, eq=False)
class DenseDictionary(SparseModel):
    """An unstructured dictionary: each of `generators`, shape (n_generators, *patch_shape, n_channels), is one atom."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "patch_shape", np.shape(self.generators)[1:-1])
        super().__post_init__()

    @property
    def period(self) -> Shape:
        return (1,) * len(self.patch_shape)


def draw_random_generators(
    n_generators: int, shape: Shape, n_channels: int, rng: np.random.Generator, *, is_complex: bool = False
) -> Array:
    """Draw white noise of unit norm, shape (n_generators, *shape, n_channels).

    As an initialization it equals training patches on images, and is better on audio.
    """
    noise = rng.normal(size=(n_generators, *shape, n_channels))
    return normalize_atoms(noise + 1j * rng.normal(size=noise.shape) if is_complex else noise)


def check_period(period: Shape, patch_shape: Shape) -> None:
    """Raise ValueError unless `period` is at least `patch_shape` on every axis."""
    if len(period) != len(patch_shape) or any(p < m for p, m in zip(period, patch_shape, strict=True)):
        raise ValueError(f"period must be at least patch_shape={patch_shape} on every axis, got {period}")


def compute_norms(atoms: Array) -> FloatArray:
    """Return the Euclidean norm of each item of `atoms`, shape (n_atoms, ...), as float64 of shape (n_atoms,)."""
    rows = view_as_real(atoms.reshape(len(atoms), math.prod(atoms.shape[1:])))
    return np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def normalize_atoms(atoms: Array) -> Array:
    """Scale each item of `atoms`, shape (n_atoms, ...), to unit norm, in double precision. Zeros stay zeros."""
    return atoms * invert_positive(compute_norms(atoms)).reshape(-1, *[1] * (atoms.ndim - 1))
