"""Many Markov chains in one batch: which moves they make, and how those are learned."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.random import Stream
from gpcalib.samplers.ensemble import JUMPS_AHEAD, Ensemble
from gpcalib.samplers.exploration import Exploration
from gpcalib.samplers.hamiltonian import Surrogate, Trajectories
from gpcalib.samplers.jumps import Jumps
from gpcalib.samplers.target import Target

__all__ = ["STARTS", "BatchedChains", "Move"]

Move = Callable[[Tensor, Stream], tuple[Tensor, Tensor]]
"""A model's own proposal from each of some points, with Hastings's correction."""

STARTS = 16
_WARM_UP = 6  # steps; the starts are already near the posterior
_REFIT_DRAWS = 3072

_PILOT_JUMPS = 1536  # behind each refit before the first draw
_MIXTURE_PILOTS, _FLOW_PILOTS = 2, 8
_FLOW_GAIN = 1.15  # in acceptance, which earns a flow another pilot
_FAIR_RATE = 0.75  # of the overall acceptance: a flow with less has failed, as among separate modes
_HOPELESS_RATE, _AMPLE_RATE = 0.05, 0.5  # of acceptance; a refit helps only between them

_ACCEPTED_PER_STEP = 0.7  # jumps, at which successive draws are nearly independent
_MAX_JUMPS = 20  # in one step, from a mixture in few dimensions
_MANY_DIMENSIONS = 16  # from which a mixture leaves chains stranded in the tails
_FIRST_FLOW_JUMPS, _MAX_FLOW_JUMPS = 3, 10
_JUMPS_PER_NUDGE = 3
_SHORTEST_STEP = 0.1  # of a trajectory, in posterior sds, that is worth more than own moves

_OWN_MOVES = 0.25  # in one step, unless they proved to reach further than the particles
_SPELL, _MOST_SPELLS = 8, 12  # own moves while the chains settle
_SETTLED = 2.0  # standard errors
_DESCENT, _LONGEST_DESCENT = 0.4, 14.0  # nats; a longer funnel is beyond the precision of a flow
_PILOTS_PER_FLOW = 5  # in a descent, which soon leaves the scale that a flow began with


class BatchedChains:
    """`copies` chains from each of 16 starting points, spread evenly over the populations.

    Each step proposes jumps to fresh draws from a density fitted to the posterior, which gives the
    modes their right weights. Where jumps are seldom accepted, it also follows a trajectory.

    Attributes:
        has_neck: whether the model's own `move` found higher densities than the particles had.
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
        self.target, self.surrogate, self.move, self.on_step = target, surrogate, move, on_step
        self.particles, self.proposal = exploration.draws, Jumps(exploration, stream)
        starts = self.particles[stream.resample(torch.zeros_like(self.particles[:, 0]), STARTS)]
        self.ensemble = Ensemble(target, self.proposal, starts, copies, stream)
        self.count, self.jumps = STARTS * copies, 1
        self.trajectories: Trajectories | None = None
        self.may_follow = True
        self.history: list[Tensor] = []
        self.has_neck = move is not None and self._settle()
        rate = self._learn()
        self.history.clear()
        self._work_harder(_ACCEPTED_PER_STEP / max(rate, 1e-3))

    @property
    def position(self) -> Tensor:
        return self.ensemble.position

    @property
    def values(self) -> Tensor:
        return self.ensemble.values

    @property
    def moves(self) -> str:
        return "jumps and trajectories" if self.trajectories else "jumps"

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
        if self.has_neck and not self.trajectories:
            self._pilot(JUMPS_AHEAD)
        self._work_harder(min(max(shortfall / 3, 1), 3) * (1 + round_ / 2))

    def missed(self) -> float:
        return self.proposal.exploration._replace(modes=self.proposal.modes).missed(self._visited())

    def step(self) -> None:
        for _ in range(self.jumps):
            self.ensemble.jump()
        if self.trajectories:
            self.trajectories.follow()
        elif self.proposal.flow is not None:
            for _ in range(math.ceil(self.jumps / _JUMPS_PER_NUDGE)):
                self.ensemble.consider(*self.proposal.nudge(self.position))
        each, steps = max(2, self.jumps / 2) if self.has_neck else _OWN_MOVES, len(self.history)
        for _ in range(int(each * steps), int(each * (steps + 1))):
            self._make_own_move()
        self.history.append(self.position)
        self.on_step()

    def _make_own_move(self) -> None:
        if self.move is not None:
            self.ensemble.consider(*self.move(self.position, self.ensemble.stream))

    def _settle(self) -> bool:
        """Make the model's own move until the density stops rising, and say whether it rose."""
        for spell in range(_MOST_SPELLS):
            before = self.ensemble.log_density
            for _ in range(_SPELL):
                self._make_own_move()
                self.history.append(self.position)
            self.on_step()
            if not self._rose_from(before):
                return spell > 0
        return True

    def _rose_from(self, log_density: Tensor, at_least: float = 0.0) -> bool:
        rise = self.ensemble.log_density - log_density
        chance = _SETTLED * float(rise.std()) / math.sqrt(self.count)
        return float(rise.mean()) > max(at_least, chance)

    def _learn(self) -> float:
        """Improve the proposal, and return the share of its jumps that are accepted.

        Tempered particles are too few and too closely related to show the tails well.
        """
        proposal, (rate, _) = self.proposal, self._pilot(JUMPS_AHEAD)
        if len(proposal.modes) == 1 and rate >= _AMPLE_RATE:
            return rate
        self._pilot(_PILOT_JUMPS - JUMPS_AHEAD)
        # In a funnel, ample acceptance may only mean that the neck is never proposed.
        is_funnel = len(proposal.modes) > 1 and proposal.modes.is_one_funnel(self.target.main)
        for number in range(1, _FLOW_PILOTS + 1):
            before, level = rate, self.ensemble.log_density
            self._refit(mixture=number <= _MIXTURE_PILOTS, flow=rate < _AMPLE_RATE or is_funnel)
            rate, flow_helps = self._pilot(_PILOT_JUMPS)
            if proposal.flow is not None and not self.move and self._rose_from(level, _DESCENT):
                rate = self._descend(level)
            if number >= _MIXTURE_PILOTS and proposal.flow is not None and not flow_helps:
                proposal.give_up_flow()
                self._refit(mixture=True, flow=False)
                return self._pilot(JUMPS_AHEAD)[0]
            has_stalled = number > _MIXTURE_PILOTS and rate < max(
                _HOPELESS_RATE, _FLOW_GAIN * before
            )
            is_done = rate >= _AMPLE_RATE or proposal.flow is None or has_stalled
            if is_done and (number >= _MIXTURE_PILOTS or len(proposal.modes) == 1):
                break
        return rate

    def _descend(self, level: Tensor) -> float:
        """Each flow reaches a little further down a long funnel. Follow until three do not."""
        levels = [self.ensemble.log_density]
        while not self._rose_from(level, _LONGEST_DESCENT):
            del self.history[: -max(4, _PILOT_JUMPS // self.count)]
            self.proposal.follow(self._visited(), anew=len(levels) % _PILOTS_PER_FLOW == 0)
            self.ensemble.adopt_proposal()
            rate = self._pilot(_PILOT_JUMPS)[0]
            if len(levels) > 2 and not self._rose_from(levels[-3], _DESCENT):
                return rate
            levels.append(self.ensemble.log_density)
        raise ConvergenceError(
            "the chains were still descending a funnel; write the model so that the spread of one "
            "unknown does not depend on another, as with Pyro's LocScaleReparam"
        )

    def _pilot(self, proposals: int) -> tuple[float, bool]:
        """The share of some jumps that were accepted, and whether the flow's did their part."""
        outcomes = []
        for _ in range(max(4, proposals // self.count)):
            outcomes.append(self.ensemble.jump())
            self.history.append(self.position)
        # A refit favours the very points that the chains hold in a neck, and not the rest of it.
        # So the jumps that follow draw them out.
        if self.has_neck and self.proposal.flow is not None:
            self._settle()
        self.on_step()
        accepted, flowed = map(torch.cat, zip(*outcomes, strict=True))
        rate = accepted.double().mean()
        return float(rate), bool(accepted[flowed].double().mean() > _FAIR_RATE * rate)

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
        self.ensemble.adopt_proposal()
        if self.trajectories:
            self.trajectories.retune()

    def _work_harder(self, times: float) -> None:
        """Make more jumps in each step, and turn to trajectories once those would cost less.

        Jumps are evaluated in large batches, so they are the cheaper unless there are many
        dimensions, where they leave chains stranded.
        """
        self.jumps = max(self.jumps, round(self.jumps * times))
        most = _MAX_JUMPS / (1 + (self.target.size / _MANY_DIMENSIONS) ** 3)
        if self.proposal.flow is not None:
            # A trajectory's many small batches cost a cheap target mostly overhead.
            most = _MAX_FLOW_JUMPS if self.history else _FIRST_FLOW_JUMPS
            most *= max(1, self.target.batch / self.count)
        if self.may_follow and not self.trajectories and self.jumps > most:
            # In a long funnel, no one step size suits both the neck and the mouth.
            shortest = _SHORTEST_STEP * self.has_neck
            trajectories = Trajectories(self.ensemble, self.particles, self.surrogate, shortest)
            self.may_follow = trajectories.is_useful
            self.trajectories = trajectories if self.may_follow else None
        if self.trajectories or not self.may_follow:
            self.jumps = 1 if self.trajectories else min(self.jumps, _MAX_FLOW_JUMPS)
