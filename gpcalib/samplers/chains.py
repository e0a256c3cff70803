"""Many Markov chains in one batch, which jump by a mixture and follow Hamiltonian trajectories."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gpcalib.numerics.random import Stream
from gpcalib.samplers.exploration import Exploration, missed_mass
from gpcalib.samplers.hamiltonian import trajectory
from gpcalib.samplers.mixture import Mixture, fit_mixture, resolve_modes
from gpcalib.samplers.target import Target

__all__ = ["STARTS", "BatchedChains", "Surrogate"]

Surrogate = Callable[[Tensor], Target]
"""Given the values at some posterior draws, a cheaper density that follows the target there."""

STARTS = 16
_WARM_UP = 6  # steps; the starts are already near the posterior
_JUMPS_AHEAD = 512  # proposals evaluated in one batch
_PILOTS, _PILOT_JUMPS = 2, 1536  # refits before the first draw, and the proposals behind each
_HOPELESS_RATE, _AMPLE_RATE = 0.05, 0.5  # of acceptance; a refit helps only between them
_EVEN_SHARE = 0.25  # of the proposals, which go to all the modes alike
_MAX_JUMPS = 20  # in one step, in few dimensions
_MAX_LEAPFROGS = 48
_TRAJECTORY_LENGTH = 2.0  # in posterior sds, about a third of a Gaussian's orbit
_ACCEPTANCE = 0.72  # a little above the optimum of 0.65, for narrow necks
_SURROGATE_ERROR = 0.6  # nats
_REFIT_DRAWS = 3072
_ACCEPTED_PER_STEP = 0.7  # jumps, at which successive draws are nearly independent
_MANY_DIMENSIONS = 16  # from which a mixture leaves chains stranded in the tails
_FIRST_TUNING, _RETUNING = 160, 64  # trajectories over all the chains, to set the step size
_LOG_STEPS = -7.0, 0.3  # in posterior sds; a Gaussian's leapfrog is unstable beyond 2
_SURROGATE_TRIALS = 64


def _proposal(points: Tensor, modes: Mixture) -> Mixture:
    """Where there are modes, each gets a fair trial however light the draws so far make it."""
    mixture = fit_mixture(points, modes)
    if len(modes) == 1:
        return mixture
    mode = modes.log_components(mixture.centre).argmax(-1)
    weight = mixture.log_weight.exp()
    even = weight / mode.bincount(weight)[mode] / len(mode.unique())
    return replace(mixture, log_weight=weight.lerp(even, _EVEN_SHARE).log())


class BatchedChains:
    """`copies` chains from each of 16 starting points, spread evenly over the populations.

    Each step proposes jumps to fresh draws from a mixture of all the populations, which gives the
    modes their right weights. Where jumps are seldom accepted, it also follows a trajectory.
    """

    name = "chains"

    def __init__(
        self,
        target: Target,
        exploration: Exploration,
        copies: int,
        stream: Stream,
        surrogate: Surrogate | None,
        on_step: Callable[[], object],
    ) -> None:
        self.populations, self.on_step = exploration.populations, on_step
        self.target, self.stream, self.surrogate = target, stream, surrogate
        self.particles, self.mixture = (
            exploration.draws,
            _proposal(exploration.draws, exploration.modes),
        )
        self.modes = self.explored_modes = exploration.modes
        self.count, self.jumps = STARTS * copies, 1
        self.hamiltonian, self.log_step, self.forces = False, 0.0, target
        self.history: list[Tensor] = []
        self._pending: list[tuple[Tensor, Tensor]] = []
        starts = stream.resample(self.particles.new_zeros(len(self.particles)), STARTS)
        self.state = self._states(self.particles[starts]).repeat_interleave(copies, 0)
        trial = max(4, _JUMPS_AHEAD // self.count)
        rate = self._pilot(trial)
        # Tempered particles are too few and too closely related to show the tails well.
        for _ in range(_PILOTS):
            if len(self.modes) == 1 and not _HOPELESS_RATE < rate < _AMPLE_RATE:
                break
            self._pilot(max(trial, _PILOT_JUMPS // self.count))
            self._refit()
            rate = self._pilot(trial)
        self.history.clear()
        self.work_harder(_ACCEPTED_PER_STEP / max(rate, 1e-3))

    def _pilot(self, jumps: int) -> float:
        """The share of some jumps that were accepted."""
        accepted = 0.0
        for _ in range(jumps):
            accepted += float(self._jump().double().mean())
            self.history.append(self.position)
        return accepted / jumps

    @property
    def position(self) -> Tensor:
        return self.state[:, 2 : 2 + self.target.size]

    @property
    def values(self) -> Tensor:
        return self.state[:, 2 + self.target.size :]

    @property
    def moves(self) -> str:
        return "jumps and trajectories" if self.hamiltonian else "jumps"

    def first_length(self, ess: int) -> int:
        return math.ceil(2 * ess / self.count) + 4

    def run(self, length: int) -> Tensor:
        for _ in range(0 if self.history else _WARM_UP):
            self.step()
        draws = self.values.new_empty(self.count, length, self.values.shape[-1])
        for index in range(length):
            self.step()
            draws[:, index] = self.values
        return draws.unflatten(0, (STARTS, -1))

    def adapt(self, round_: int, shortfall: float) -> None:
        self._refit()
        self.work_harder(min(max(shortfall / 3, 1), 3) * (1 + round_ / 2))

    def missed(self) -> float:
        return missed_mass(self.modes, self.populations, self._visited())

    def step(self) -> None:
        for _ in range(self.jumps):
            self._jump()
        if self.hamiltonian:
            self._follow_trajectory()
        self.history.append(self.position)
        self.on_step()

    def _visited(self) -> Tensor:
        """An even sample of where the chains have been since their first quarter."""
        visited = torch.stack(self.history[len(self.history) // 4 :], 1).flatten(0, 1)
        return visited[:: math.ceil(len(visited) / _REFIT_DRAWS)]

    def _refit(self) -> None:
        """Learn from the chains so far. The particles stay in, so that no mode is forgotten."""
        points = torch.cat([self._visited(), self.particles])
        self.modes = resolve_modes(points, self.explored_modes)
        self.mixture = _proposal(points, self.modes)
        self.state = self._states(self.position)
        self._pending.clear()
        if self.hamiltonian:
            self._tune(1 + _RETUNING // self.count)

    def work_harder(self, times: float) -> None:
        """Make more jumps in each step, and turn to trajectories once those would cost less.

        Jumps are evaluated in large batches, so they are the cheaper unless there are many
        dimensions, where they leave chains stranded.
        """
        self.jumps = max(self.jumps, round(self.jumps * times))
        if self.hamiltonian or self.jumps > _MAX_JUMPS / (
            1 + (self.target.size / _MANY_DIMENSIONS) ** 3
        ):
            self.jumps = 1
            if not self.hamiltonian:
                self.hamiltonian, self.log_step = True, -0.25 * math.log(self.target.size)
                self._choose_forces()
                self._tune(5 + _FIRST_TUNING // self.count)

    def _choose_forces(self) -> None:
        """The surrogate steers the trajectories if it follows the posterior closely."""
        if self.surrogate is not None:
            sample = self.particles[:: len(self.particles) // _SURROGATE_TRIALS]
            _, exact, values = self.target(sample)
            cheap = self.surrogate(values)
            if (exact - cheap(sample).log_likelihood).std() < _SURROGATE_ERROR:
                self.forces = cheap

    def _states(self, z: Tensor) -> Tensor:
        """Rows of: the log density, its excess over the mixture's, z, and the target's values."""
        found = self.target(z)
        excess = found.log_density - self.mixture.log_prob(z)
        return torch.cat([found.log_density[:, None], excess[:, None], z, found.values], -1)

    def _jump(self) -> Tensor:
        if not self._pending:
            # These proposals do not depend on the state, so many steps share one evaluation.
            count = self.count * math.ceil(_JUMPS_AHEAD / self.count)
            trials = self._states(self.mixture.sample(count, self.stream))
            thresholds = trials[:, 1] - self.stream.uniform(len(trials)).log()
            pairs = zip(trials.split(self.count), thresholds.split(self.count), strict=True)
            self._pending = list(pairs)
        trial, threshold = self._pending.pop()
        accept = self.state[:, 1] < threshold
        self.state = torch.where(accept[:, None], trial, self.state)
        return accept

    def _follow_trajectory(self) -> float:
        """One in every chain; returns the mean acceptance probability."""
        step = math.exp(self.log_step)
        leapfrogs = min(math.ceil(_TRAJECTORY_LENGTH / step), _MAX_LEAPFROGS)
        # Unequal steps let a chain out of narrow necks, and avoid periodic orbits.
        steps = step * (1.2 - self.stream.uniform(self.count, 1).square())
        z, factor = self.position, self.mixture.within_factor()
        z, gain = trajectory(
            lambda here: self.forces(here).log_density, z, factor, steps, leapfrogs, self.stream
        )
        trial = self._states(z)
        chance = (gain + trial[:, 0] - self.state[:, 0]).nan_to_num(-math.inf).clamp_max(0).exp()
        accept = self.stream.uniform(self.count) < chance
        self.state = torch.where(accept[:, None], trial, self.state)
        return float(chance.mean())

    def _tune(self, rounds: int) -> None:
        for index in range(rounds):
            self.log_step += 2 * (self._follow_trajectory() - _ACCEPTANCE) / (1 + index / 3)
            self.log_step = min(max(self.log_step, _LOG_STEPS[0]), _LOG_STEPS[1])
