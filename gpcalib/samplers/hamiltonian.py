"""Hamiltonian Monte Carlo for many chains at once."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.linalg import cholesky, covariance_of, eye_like
from gpcalib.numerics.random import Stream
from gpcalib.samplers.ensemble import Ensemble

__all__ = ["Density", "Trajectories", "trajectory"]

Density = Callable[[Tensor], Tensor]
"""A differentiable log density of `count x dimension` points."""

_MAX_LEAPFROGS = 64
_LENGTH = 2.8  # in the shape's sds; with the shorter steps, about a third of a Gaussian's orbit
_SLOPES_SAY = 0.35  # in the shape: 0 leaves it to the draws, and ½ to the slopes
_STEEP = 0.95  # the quantile at which slopes are capped
_ACCEPTANCE = 0.75  # a little above the optimum of 0.65, for narrow necks
_TUNING = 4  # trajectories, after which each one changes the step by half as much
_LOG_STEPS = -7.0, 0.3  # in posterior sds; a Gaussian's leapfrog is unstable beyond 2


class Trajectories:
    """Each chain roams a `density` that resembles the target, which then tests where it ended.

    Roaming is reversible for that density, so the test makes up for any difference (Liu's
    surrogate transitions).

    Args:
        leapfrogs: about how many to take between tests, though never less than one trajectory's.
        chunk: how many slopes to take at once.
    """

    def __init__(self, ensemble: Ensemble, density: Density, leapfrogs: float, chunk: int) -> None:
        self.ensemble, self.density, self.budget = ensemble, density, leapfrogs
        self.log_step, self.chunk = -0.3 * math.log(ensemble.target.size), chunk
        self.factor, self.length = eye_like(ensemble.position), _LENGTH

    @property
    def _leapfrogs(self) -> int:
        return min(math.ceil(self.length / math.exp(self.log_step)), _MAX_LEAPFROGS)

    @property
    def _repeats(self) -> int:
        return max(1, round(self.budget / self._leapfrogs + 0.25))

    @property
    def leapfrogs(self) -> int:
        """Between tests."""
        return self._repeats * self._leapfrogs

    def lengthen(self) -> None:
        """For a bent ridge, along which short trajectories only diffuse."""
        self.length *= 2

    def tune(self, visited: Tensor, rounds: int) -> None:
        """Take a shape from some posterior draws, and find a step for it. No chain moves.

        Slopes show where a ridge or a neck is thinner than the draws' covariance suggests.
        """
        root = cholesky(covariance_of(visited))
        slopes = _slopes(self.density, visited, self.chunk) @ root
        squares = slopes.square().sum(-1, keepdim=True)
        slopes = slopes * (squares.quantile(_STEEP) / squares).clamp_max(1).sqrt()
        stiffness, axes = torch.linalg.eigh(slopes.mT @ slopes / len(slopes))
        self.factor = root @ axes * stiffness.clamp_min(1) ** -_SLOPES_SAY
        level = self.density(points := self.ensemble.position)
        for index in range(rounds):
            chance = self._follow(points, level)[2].mean()
            self.log_step += 2 * (float(chance) - _ACCEPTANCE) / (1 + index / _TUNING)
            self.log_step = min(max(self.log_step, _LOG_STEPS[0]), _LOG_STEPS[1])

    def propose(self) -> tuple[Tensor, Tensor]:
        """Where each chain has roamed to, and Hastings's correction."""
        points, stream = self.ensemble.position, self.ensemble.stream
        first = level = self.density(points)
        for _ in range(self._repeats):
            trial, found, chance = self._follow(points, level)
            accept = stream.uniform(len(points)) < chance
            points, level = trial.where(accept[:, None], points), found.where(accept, level)
        return points, first - level

    def _follow(self, points: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One trajectory's ends, the density there, and their chances of acceptance."""
        stream = self.ensemble.stream
        # Unequal steps let a chain out of narrow necks, and avoid periodic orbits.
        steps = math.exp(self.log_step) * (1.2 - stream.uniform(len(points), 1).square())
        trial, gain = trajectory(
            self.density, points, self.factor, steps, self._leapfrogs, stream, self.chunk
        )
        found = self.density(trial)
        return trial, found, (gain + found - level).nan_to_num(-math.inf).clamp_max(0).exp()


def _slopes(log_density: Density, points: Tensor, chunk: int) -> Tensor:
    @torch.enable_grad()
    def some(here: Tensor) -> Tensor:
        here = here.detach().requires_grad_()
        return torch.autograd.grad(log_density(here).sum(), here)[0]

    return in_chunks(some, chunk, points).nan_to_num(0, 0, 0)


def trajectory(
    log_density: Density,
    points: Tensor,
    factor: Tensor,
    step: Tensor,
    steps: int,
    stream: Stream,
    chunk: int = 2**16,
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
        force = _slopes(log_density, points, chunk)
        momentum = momentum + step * (force @ factor).clamp(-1e3, 1e3)
    return points + step / 2 * momentum @ factor.mT, kinetic - momentum.square().sum(-1) / 2
