"""A denoiser that spends its effort on the principal component of correlated channels."""

from dataclasses import replace

from circlet.priors.base import Denoiser
from circlet.priors.multichannel import PrincipalAxesDenoiser


def mix_denoisers(accurate: Denoiser, fast: Denoiser) -> Denoiser:
    """Return `accurate`, with the minor principal components taken from `fast`, which was built for the same signal.

    In a color image the luminance holds most of the error, at a third of the cost.
    """
    if isinstance(accurate, PrincipalAxesDenoiser) and isinstance(fast, PrincipalAxesDenoiser):
        return replace(accurate, components=[accurate.components[0], *fast.components[1:]])
    return accurate
