"""Metadata of a model's training signals."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingMetadata:
    """Properties of a model's training signals. They have as many axes as the model's patches.

    Attributes
    ----------
    n_channels : int
        Channels in the first signal.
    sample_rate : float or None
        In Hz, for audio.
    scale : float or None
        The root mean square of the patches, in the signals' units; None if the model was fitted to a matrix of rows.
    full_scale : float or None
        The maximum of the first signal's integer dtype, such as 255; None for floats.
    mean_removed : bool
        Whether each patch's mean was subtracted.
    """

    n_channels: int = 1
    sample_rate: float | None = None
    scale: float | None = None
    full_scale: float | None = None
    mean_removed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.n_channels, int) or self.n_channels < 1:
            raise ValueError(f"n_channels must be an integer >= 1, got {self.n_channels!r}")
        for name in ("sample_rate", "scale", "full_scale"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a finite number > 0, got {value!r}")
