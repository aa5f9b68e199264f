"""SOAP: Adam in the eigenbases of Shampoo's statistics (Vyas et al., 2024), batched and safe in a CUDA graph."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

BETAS = (0.95, 0.99)
MAX_SIDE = 768  # matrices with a longer side get plain Adam


class _MatrixGroup:
    """The state of all parameters whose last two axes have one shape."""

    def __init__(self, members: list[Tensor]) -> None:
        self.members = members
        stacked = self.stack(members).detach()
        self.momentum = torch.zeros_like(stacked)
        self.power = torch.zeros_like(stacked)
        self.statistics = [stacked.new_zeros(len(stacked), side, side) for side in stacked.shape[1:]]
        self.bases = [torch.eye(side, device=stacked.device).repeat(len(stacked), 1, 1) for side in stacked.shape[1:]]
        self.stream = torch.cuda.Stream() if stacked.is_cuda else None

    def stack(self, tensors: list[Tensor]) -> Tensor:
        """Return `tensors` as one batch of matrices."""
        return torch.cat([tensor.reshape(-1, *tensor.shape[-2:]) for tensor in tensors])

    def compute_direction(self, gradient: Tensor) -> Tensor:
        """Update the moments with the stacked `gradient`, and return the preconditioned direction."""
        left, right = self.bases
        self.momentum.lerp_(gradient, 1 - BETAS[0])
        self.statistics[0].baddbmm_(gradient, gradient.mT, beta=BETAS[1], alpha=1 - BETAS[1])
        self.statistics[1].baddbmm_(gradient.mT, gradient, beta=BETAS[1], alpha=1 - BETAS[1])
        self.power.lerp_((left.mT @ gradient @ right).square_(), 1 - BETAS[1])
        direction = ((left.mT @ self.momentum @ right) / self.power.sqrt().add_(1e-10)).clamp_(-3, 3)
        return left @ direction @ right.mT


class Soap:
    """The optimizer. Set `learning_rate` in place, call `step`, and call `update_bases` every few dozen steps.

    A parameter's last two axes are a matrix, and any others a batch. Gradients are clipped to twice their running
    norm, and a step with a non-finite gradient counts as one of zero.
    """

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float = 0.01) -> None:
        self.parameters = list(parameters)
        self.weight_decay = weight_decay
        members_by_shape = defaultdict(list)
        self.vectors = []
        for parameter in self.parameters:
            if parameter.ndim >= 2 and max(parameter.shape[-2:]) <= MAX_SIDE:
                members_by_shape[parameter.shape[-2:]].append(parameter)
            else:
                self.vectors.append(parameter)
        self.groups = [_MatrixGroup(members) for members in members_by_shape.values()]
        device = self.parameters[0].device
        self.learning_rate = torch.zeros((), device=device)
        self.step_count = torch.zeros((), device=device)
        self.mean_norm = torch.ones((), device=device)
        self.momentum = torch.zeros(sum(vector.numel() for vector in self.vectors), device=device)
        self.power = torch.zeros_like(self.momentum)

    @torch.no_grad()
    def step(self) -> None:
        """Move every parameter; each must have a gradient."""
        self.step_count += 1
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(_list_gradients(self.parameters))))
        clip_factor = (2 * self.mean_norm / (norm + 1e-12)).clamp(max=1).nan_to_num(nan=0.0)
        self.mean_norm.lerp_((norm * clip_factor).nan_to_num(nan=1.0), 0.05)
        rate = self.learning_rate * (1 - BETAS[1] ** self.step_count).sqrt() / (1 - BETAS[0] ** self.step_count)
        torch._foreach_mul_(self.parameters, 1 - self.learning_rate * self.weight_decay)
        for group in self.groups:
            if group.stream is not None:
                group.stream.wait_stream(torch.cuda.current_stream())
            with nullcontext() if group.stream is None else torch.cuda.stream(group.stream):
                gradient = (group.stack(_list_gradients(group.members)) * clip_factor).nan_to_num_(0, 0, 0)
                _subtract_flat(group.members, rate * group.compute_direction(gradient))
        if self.vectors:
            gradient = torch.cat([gradient.flatten() for gradient in _list_gradients(self.vectors)])
            gradient = (gradient * clip_factor).nan_to_num_(0, 0, 0)
            self.momentum.lerp_(gradient, 1 - BETAS[0])
            self.power.lerp_(gradient.square(), 1 - BETAS[1])
            _subtract_flat(self.vectors, rate * self.momentum / (self.power.sqrt() + 1e-10))
        for group in self.groups:
            if group.stream is not None:
                torch.cuda.current_stream().wait_stream(group.stream)

    @torch.no_grad()
    def update_bases(self) -> None:
        """Take one step of orthogonal iteration (Cholesky QR in float64), batched over all matrices of one size."""
        pairs_by_size = defaultdict(list)
        for group in self.groups:
            for statistics, basis in zip(group.statistics, group.bases, strict=True):
                pairs_by_size[basis.shape[-1]].append((statistics, basis))
        for pairs in pairs_by_size.values():
            statistics, basis = (torch.cat(part).double() for part in zip(*pairs, strict=True))
            trace = statistics.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
            product = (statistics / (trace + 1e-300)) @ basis + 1e-5 * basis
            product = product / product.norm(dim=1, keepdim=True)
            factor, failure = torch.linalg.cholesky_ex(product.mT @ product)
            updated = torch.linalg.solve_triangular(factor, product.mT, upper=False).mT
            is_valid = (failure == 0) & updated.isfinite().flatten(1).all(1)
            parts = torch.where(is_valid[:, None, None], updated, basis).split([len(target) for _, target in pairs])
            for (_, target), part in zip(pairs, parts, strict=True):
                target.copy_(part)


def _list_gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _subtract_flat(parameters: list[Tensor], change: Tensor) -> None:
    parts = change.flatten().split([parameter.numel() for parameter in parameters])
    torch._foreach_sub_(parameters, [part.view_as(target) for part, target in zip(parts, parameters, strict=True)])
