"""The optimizer and the learning rate schedule of training. Importing this module requires PyTorch."""

from collections.abc import Iterable
from typing import Any

try:
    import torch
except ImportError as error:
    raise ImportError("tuning needs PyTorch; install it with: pip install torch") from error


def compute_rate_factor(progress: float) -> float:
    """Return the fraction of the peak learning rate at `progress` in [0, 1]: warm-up, plateau, linear decay to 0."""
    return min(0.05 + progress / 0.03, 1.0, (1 - progress) / 0.7)


class Soap(torch.optim.Optimizer):
    """SOAP: Adam, applied to each matrix in the eigenbases of its gradient's second moments.

    On small matrices the rotations are cheap, and save most of Adam's steps.

    Parameters
    ----------
    parameters : iterable of Tensor
    lr : float
    refresh_interval : int
        The number of steps between eigendecompositions.
    max_rotated_length : int
        Longer axes are not rotated, and neither are vectors.

    References
    ----------
    Vyas et al., "SOAP: improving and stabilizing Shampoo using Adam", 2024.
    """

    def __init__(
        self, parameters: Iterable[torch.Tensor], lr: float, refresh_interval: int = 20, max_rotated_length: int = 600
    ) -> None:
        super().__init__(parameters, {"lr": lr})
        self.refresh_interval = refresh_interval
        self.max_rotated_length = max_rotated_length

    def step(self, closure: None = None) -> None:
        """Update each parameter that has a gradient."""
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.sub_(self._compute_update(parameter.grad, self.state[parameter]), alpha=group["lr"])

    def _compute_update(self, gradient: torch.Tensor, state: dict[str, Any]) -> torch.Tensor:
        if not state:
            lengths = enumerate(gradient.shape) if gradient.ndim == 2 else ()
            moments = {axis: gradient.new_zeros((n, n)) for axis, n in lengths if n <= self.max_rotated_length}
            state.update(count=0, mean=torch.zeros_like(gradient), power=torch.zeros_like(gradient))
            state.update(moments=moments, bases={})
        state["count"] += 1
        count = state["count"]
        should_refresh = count < self.refresh_interval or count % self.refresh_interval == 0
        for axis, moment in state["moments"].items():
            if should_refresh or count % 4 == 0:
                rows = gradient.T if axis else gradient
                moment.addmm_(rows, rows.T, beta=0.95)
            if should_refresh:
                state["bases"][axis] = torch.linalg.eigh(moment.double()).eigenvectors.float()
        mean = _rotate(state["mean"].lerp_(gradient, 0.07), state["bases"])
        power = state["power"].lerp_(_rotate(gradient, state["bases"]).square(), 0.02)
        scaled = (mean / power.sqrt().add_(1e-12)).clamp_(-3, 3).mul_((1 - 0.98**count) ** 0.5 / (1 - 0.93**count))
        return _rotate(scaled, {axis: basis.T for axis, basis in state["bases"].items()})


def _rotate(matrix: torch.Tensor, bases: dict[int, torch.Tensor]) -> torch.Tensor:
    for axis, basis in bases.items():
        matrix = matrix @ basis if axis else basis.T @ matrix
    return matrix
