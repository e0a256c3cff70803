"""One Hamiltonian Monte Carlo trajectory for many chains."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpcalib.numerics.random import Stream

__all__ = ["trajectory"]


def trajectory(
    log_density: Callable[[Tensor], Tensor],
    points: Tensor,
    factor: Tensor,
    step: Tensor,
    steps: int,
    stream: Stream,
) -> tuple[Tensor, Tensor]:
    """The end points, and the kinetic energy lost on the way, for the caller's Metropolis test.

    The inverse mass is `factor @ factor.T`, and `step` is `chains x 1`. The map preserves volume
    and is reversible whatever the forces, so `log_density` may be a cheap surrogate for the target.
    """
    momentum = stream.normal(*points.shape)
    kinetic = momentum.square().sum(-1) / 2
    # Drift, kick, drift: unlike the usual order it needs no gradient at either end.
    for index in range(steps):
        points = points + (step if index else step / 2) * momentum @ factor.mT
        with torch.enable_grad():
            here = points.detach().requires_grad_()
            (force,) = torch.autograd.grad(log_density(here).sum(), here)
        momentum = momentum + step * (force.nan_to_num(0, 0, 0) @ factor).clamp(-1e3, 1e3)
    return points + step / 2 * momentum @ factor.mT, kinetic - momentum.square().sum(-1) / 2
