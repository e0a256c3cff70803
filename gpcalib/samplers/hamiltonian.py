"""Hamiltonian Monte Carlo for many chains at once."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gpcalib.numerics.random import Stream
from gpcalib.samplers.ensemble import Ensemble
from gpcalib.samplers.target import Target

__all__ = ["Surrogate", "Trajectories", "trajectory"]

Surrogate = Callable[[Tensor], Target]
"""Given the values at some posterior draws, a cheaper density that follows the target there."""

_MAX_LEAPFROGS = 48
_LENGTH = 2.0  # in posterior sds, about a third of a Gaussian's orbit
_ACCEPTANCE = 0.72  # a little above the optimum of 0.65, for narrow necks
_FIRST_TUNING, _RETUNING = 160, 64  # trajectories over all the chains, to set the step size
_LOG_STEPS = -7.0, 0.3  # in posterior sds; a Gaussian's leapfrog is unstable beyond 2
_SURROGATE_TRIALS, _SURROGATE_ERROR = 64, 1.0  # points, and nats


class Trajectories:
    """With a tuned step. The surrogate steers them if it follows the posterior closely.

    Attributes:
        is_useful: whether the step came out at least as long as the `shortest` that was asked for.
    """

    def __init__(
        self, ensemble: Ensemble, particles: Tensor, surrogate: Surrogate | None, shortest: float
    ) -> None:
        self.ensemble, self.forces, self.acceptance = ensemble, ensemble.target, _ACCEPTANCE
        if surrogate is not None:
            sample = particles[:: len(particles) // _SURROGATE_TRIALS]
            _, exact, values = ensemble.target(sample)
            cheap = surrogate(values)
            if (error := (exact - cheap(sample).log_likelihood).std()) < _SURROGATE_ERROR:
                # Even the shortest steps would leave that error to be tested.
                self.forces, self.acceptance = cheap, _ACCEPTANCE * math.erfc(error / 2.5)
        self.log_step = -0.25 * math.log(ensemble.target.size)
        self._tune(5 + _FIRST_TUNING // len(ensemble), give_up_below=shortest / 1.5)
        self.is_useful = math.exp(self.log_step) >= shortest

    def retune(self) -> None:
        self._tune(1 + _RETUNING // len(self.ensemble))

    def _tune(self, rounds: int, give_up_below: float = 0.0) -> None:
        for index in range(rounds):
            self.log_step += 2 * (self.follow() - self.acceptance) / (1 + index / 3)
            self.log_step = min(max(self.log_step, _LOG_STEPS[0]), _LOG_STEPS[1])
            if math.exp(self.log_step) < give_up_below:
                return

    def follow(self) -> float:
        """One in every chain; returns the mean acceptance probability."""
        ensemble, stream, step = self.ensemble, self.ensemble.stream, math.exp(self.log_step)
        leapfrogs = min(math.ceil(_LENGTH / step), _MAX_LEAPFROGS)
        # Unequal steps let a chain out of narrow necks, and avoid periodic orbits.
        steps = step * (1.2 - stream.uniform(len(ensemble), 1).square())
        z, factor = ensemble.position, ensemble.proposal.mixture.within_factor()
        z, gain = trajectory(
            lambda here: self.forces(here).log_density, z, factor, steps, leapfrogs, stream
        )
        return ensemble.consider(z, gain)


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
