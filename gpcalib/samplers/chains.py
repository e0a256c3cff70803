"""Many Markov chains in one batch, which jump by a mixture and follow Hamiltonian trajectories."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gpcalib.numerics.random import Stream
from gpcalib.samplers.exploration import Exploration
from gpcalib.samplers.hamiltonian import trajectory
from gpcalib.samplers.jumps import Jumps
from gpcalib.samplers.target import Target

__all__ = ["STARTS", "BatchedChains", "Move", "Surrogate"]

Surrogate = Callable[[Tensor], Target]
"""Given the values at some posterior draws, a cheaper density that follows the target there."""

Move = Callable[[Tensor, Stream], tuple[Tensor, Tensor]]
"""A model's own proposal from each of some points, with Hastings's correction."""

STARTS = 16
_SETTLING, _MOST_SETTLING = 8, 12  # own moves in a spell, and spells
_SETTLED = 2.0  # standard errors
_OWN_MOVES = 0.25  # in a step, unless they proved to reach further than the particles
_WARM_UP = 6  # steps; the starts are already near the posterior
_JUMPS_AHEAD = 512  # proposals evaluated in one batch
_PILOTS, _PILOT_JUMPS = 2, 1536  # refits before the first draw, and the proposals behind each
_FLOW_PILOTS, _FLOW_GAIN = (
    8,
    1.15,
)  # a flow gets more, while each raises the acceptance by this much
_FAIR_RATE = 0.75  # of the overall acceptance: a flow with less has failed, as among separate modes
_HOPELESS_RATE, _AMPLE_RATE = 0.05, 0.5  # of acceptance; a refit helps only between them
_MAX_JUMPS = 20  # in one step, in few dimensions
_JUMPS_PER_NUDGE = 3
_FIRST_FLOW_JUMPS, _MAX_FLOW_JUMPS = 3, 10
_MAX_LEAPFROGS = 48
_TRAJECTORY_LENGTH = 2.0  # in posterior sds, about a third of a Gaussian's orbit
_ACCEPTANCE = 0.72  # a little above the optimum of 0.65, for narrow necks
_SURROGATE_ERROR = 1.0  # nats
_REFIT_DRAWS = 3072
_ACCEPTED_PER_STEP = 0.7  # jumps, at which successive draws are nearly independent
_MANY_DIMENSIONS = 16  # from which a mixture leaves chains stranded in the tails
_FIRST_TUNING, _RETUNING = 160, 64  # trajectories over all the chains, to set the step size
_LOG_STEPS = -7.0, 0.3  # in posterior sds; a Gaussian's leapfrog is unstable beyond 2
_SURROGATE_TRIALS = 64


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
        move: Move | None,
        on_step: Callable[[], object],
    ) -> None:
        self.move, self.on_step = move, on_step
        self.target, self.stream, self.surrogate = target, stream, surrogate
        self.particles, self.proposal = exploration.draws, Jumps(exploration, stream)
        self.count, self.jumps = STARTS * copies, 1
        self.hamiltonian, self.log_step, self.forces = False, 0.0, target
        self.acceptance = _ACCEPTANCE
        self.history: list[Tensor] = []
        self._pending: list[tuple[Tensor, ...]] = []
        starts = stream.resample(self.particles.new_zeros(len(self.particles)), STARTS)
        self.state = self._states(self.particles[starts]).repeat_interleave(copies, 0)
        self.has_neck = move is not None and self._settle()
        rate = self._learn()
        if self.has_neck:
            self._settle()
        self.history.clear()
        self.work_harder(_ACCEPTED_PER_STEP / max(rate, 1e-3))

    def _settle(self) -> bool:
        """Make the model's own move until the density stops rising, and say whether it rose.

        It reaches what the particles never did. A refit draws the chains out of such places again,
        since it favours the very points that they hold and not the rest of the region.
        """
        for spell in range(_MOST_SETTLING):
            before = self.state[:, 0]
            for _ in range(_SETTLING):
                self._make_own_move()
                self.history.append(self.position)
            self.on_step()
            rise = self.state[:, 0] - before
            if rise.mean() < _SETTLED * rise.std() / math.sqrt(self.count):
                return spell > 0
        return True

    def _learn(self) -> float:
        """Improve the proposal, and return the share of its jumps that are accepted.

        Tempered particles are too few and too closely related to show the tails well.
        """
        proposal, (rate, _) = self.proposal, self._pilot(_JUMPS_AHEAD)
        if len(proposal.modes) == 1 and rate >= _AMPLE_RATE:
            return rate
        self._pilot(_PILOT_JUMPS - _JUMPS_AHEAD)
        for number in range(1, _FLOW_PILOTS + 1):
            if self.has_neck and number > 1:
                self._settle()
            self._refit(mixture=number <= _PILOTS, flow=rate < _AMPLE_RATE)
            before, (rate, flow_helps) = rate, self._pilot(_PILOT_JUMPS)
            if number >= _PILOTS and proposal.flow is not None and not flow_helps:
                proposal.give_up_flow()
                self._refit(mixture=True, flow=False)
                return self._pilot(_JUMPS_AHEAD)[0]
            has_settled = rate >= _AMPLE_RATE or proposal.flow is None
            has_settled |= number > _PILOTS and not max(_HOPELESS_RATE, _FLOW_GAIN * before) < rate
            if has_settled and (number >= _PILOTS or len(proposal.modes) == 1):
                break
        return rate

    def _pilot(self, proposals: int) -> tuple[float, bool]:
        """The share of some jumps that were accepted, and whether the flow's did their part."""
        outcomes = []
        for _ in range(max(4, proposals // self.count)):
            outcomes.append(self._jump())
            self.history.append(self.position)
        accepted, flowed = map(torch.cat, zip(*outcomes, strict=True))
        rate = accepted.double().mean()
        return float(rate), bool(accepted[flowed].double().mean() > _FAIR_RATE * rate)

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
        self._refit(mixture=True, flow=self.proposal.flow is not None)
        if self.has_neck:
            self._settle()
        self.work_harder(min(max(shortfall / 3, 1), 3) * (1 + round_ / 2))

    def missed(self) -> float:
        return self.proposal.exploration._replace(modes=self.proposal.modes).missed(self._visited())

    def step(self) -> None:
        for _ in range(self.jumps):
            self._jump()
        if self.hamiltonian:
            self._follow_trajectory()
        elif self.proposal.flow is not None:
            for _ in range(math.ceil(self.jumps / _JUMPS_PER_NUDGE)):
                self._try(*self.proposal.nudge(self.position))
        each = max(2, self.jumps / 2) if self.has_neck else _OWN_MOVES * bool(self.move)
        steps = len(self.history)
        for _ in range(int(each * steps), int(each * (steps + 1))):
            self._make_own_move()
        self.history.append(self.position)
        self.on_step()

    def _make_own_move(self) -> None:
        assert self.move is not None
        self._try(*self.move(self.position, self.stream))

    def _visited(self) -> Tensor:
        """An even sample of where the chains have been since their first quarter."""
        visited = torch.stack(self.history[len(self.history) // 4 :], 1).flatten(0, 1)
        return visited[:: math.ceil(len(visited) / _REFIT_DRAWS)]

    def _refit(self, *, mixture: bool, flow: bool) -> None:
        """Learn from the chains so far."""
        if mixture:
            self.proposal.refit_mixture(self._visited())
        if flow:
            self.proposal.refit_flow(self._visited(), self.has_neck)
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
        if self.has_neck:  # no one step size would suit trajectories in both neck and mouth
            self.jumps = min(self.jumps, _MAX_FLOW_JUMPS)
            return
        most = _MAX_JUMPS / (1 + (self.target.size / _MANY_DIMENSIONS) ** 3)
        if self.proposal.flow is not None:
            # A trajectory's many small batches cost a cheap target mostly overhead.
            most = _MAX_FLOW_JUMPS if self.history else _FIRST_FLOW_JUMPS
            most *= max(1, self.target.batch / self.count)
        if self.hamiltonian or self.jumps > most:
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
            if (error := (exact - cheap(sample).log_likelihood).std()) < _SURROGATE_ERROR:
                # Even the shortest steps would leave that error to be tested.
                self.forces, self.acceptance = cheap, _ACCEPTANCE * math.erfc(error / 2.5)

    def _states(self, z: Tensor) -> Tensor:
        """Rows of: the log density, its excess over the proposal's, z, and the target's values."""
        found = self.target(z)
        self.proposal.note(z, found.log_density)
        excess = found.log_density - self.proposal.log_prob(z)
        return torch.cat([found.log_density[:, None], excess[:, None], z, found.values], -1)

    def _jump(self) -> tuple[Tensor, Tensor]:
        """Which chains accepted, and which had their proposal from the flow."""
        if not self._pending:
            # These proposals do not depend on the state, so many steps share one evaluation.
            z, flowed = self.proposal.sample(self.count * math.ceil(_JUMPS_AHEAD / self.count))
            trials = self._states(z)
            thresholds = trials[:, 1] - self.stream.uniform(len(trials)).log()
            parts = (each.split(self.count) for each in (trials, thresholds, flowed))
            self._pending = list(zip(*parts, strict=True))
        trial, threshold, flowed = self._pending.pop()
        accept = self.state[:, 1] < threshold
        self.state = torch.where(accept[:, None], trial, self.state)
        return accept, flowed

    def _follow_trajectory(self) -> float:
        """One in every chain; returns the mean acceptance probability."""
        step = math.exp(self.log_step)
        leapfrogs = min(math.ceil(_TRAJECTORY_LENGTH / step), _MAX_LEAPFROGS)
        # Unequal steps let a chain out of narrow necks, and avoid periodic orbits.
        steps = step * (1.2 - self.stream.uniform(self.count, 1).square())
        z, factor = self.position, self.proposal.mixture.within_factor()
        z, gain = trajectory(
            lambda here: self.forces(here).log_density, z, factor, steps, leapfrogs, self.stream
        )
        return self._try(z, gain)

    def _try(self, z: Tensor, gain: Tensor) -> float:
        """A Metropolis test of each chain's own proposal, with Hastings's correction `gain`."""
        trial = self._states(z)
        chance = (gain + trial[:, 0] - self.state[:, 0]).nan_to_num(-math.inf).clamp_max(0).exp()
        accept = self.stream.uniform(self.count) < chance
        self.state = torch.where(accept[:, None], trial, self.state)
        return float(chance.mean())

    def _tune(self, rounds: int) -> None:
        for index in range(rounds):
            self.log_step += 2 * (self._follow_trajectory() - self.acceptance) / (1 + index / 3)
            self.log_step = min(max(self.log_step, _LOG_STEPS[0]), _LOG_STEPS[1])
