"""The convolutional dictionary as a frozen dataclass."""

from dataclasses import dataclass, field

import numpy as np

from circlet.data.metadata import TrainingMetadata
from circlet.utils.types import FloatArray, Shape
from circlet.utils.validation import check_positive


@dataclass(frozen=True, eq=False)
class ConvolutionalModel:
    """Atoms d_k, with which a signal x is coded by minimizing ``½‖x - Σ d_k * z_k‖² + penalty · Σ‖z_k‖₁``.

    Attributes
    ----------
    atoms : ndarray of shape (n_atoms, *atom_shape, n_channels)
        Each of unit norm.
    penalty : float or None
        In the units of the signal. None estimates it from each signal.
    positive : bool
        Whether codes are non-negative.
    origin : TrainingMetadata
        If its `mean_removed` is true, a signal's local mean is subtracted before coding.
    """

    atoms: FloatArray
    penalty: float | None = field(default=None, kw_only=True)
    positive: bool = field(default=False, kw_only=True)
    origin: TrainingMetadata = field(default=TrainingMetadata(), kw_only=True)

    def __post_init__(self) -> None:
        atoms = self.atoms
        if not isinstance(atoms, np.ndarray) or atoms.dtype not in (np.float32, np.float64) or not atoms.size:
            raise ValueError("atoms must be a non-empty array of float32 or float64")
        if not 3 <= atoms.ndim <= 5:
            raise ValueError(f"atoms must have shape (n_atoms, *atom_shape, n_channels), got {atoms.shape}")
        if not np.isfinite(atoms).all():
            raise ValueError("atoms contains NaN or infinity")
        if self.penalty is not None:
            check_positive(self.penalty, "penalty")

    @property
    def n_atoms(self) -> int:
        return len(self.atoms)

    @property
    def atom_shape(self) -> Shape:
        return self.atoms.shape[1:-1]

    @property
    def n_channels(self) -> int:
        return self.atoms.shape[-1]
