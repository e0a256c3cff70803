"""Many Markov chains in one batch: which moves they make, and how those are learned."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.random import Stream
from gpcalib.samplers.ensemble import JUMPS_AHEAD, Ensemble
from gpcalib.samplers.exploration import Exploration
from gpcalib.samplers.jumps import Jumps
from gpcalib.samplers.steering import Steering, Surrogate
from gpcalib.samplers.target import Target

__all__ = ["STARTS", "BatchedChains", "Hints", "Move"]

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
_MAX_FLOW_JUMPS = 3
_JUMPS_PER_NUDGE = 3
_RARE_JUMPS = 1 / 8  # in one step beside a trajectory, unless they carry chains between modes
_FAR_SHORT = 6  # of the draws that are needed, which suggests that the moves lack something

_OWN_MOVES = 0.25  # in one step, unless they proved to reach further than the particles
_OWN_SHARES = 0.02, 0.1  # for each evaluation's worth of trajectories: as a rule, and in a neck
_SPELL, _MOST_SPELLS = 8, 12  # own moves while the chains settle
_DESCENT, _LONGEST_DESCENT = 0.4, 14.0  # nats; a longer funnel is beyond the precision of a flow
_PILOTS_PER_FLOW = 5  # in a descent, which soon leaves the scale that a flow began with


class Hints(NamedTuple):
    """What the caller knows about its target.

    Attributes:
        steers: go straight to trajectories if a mixture fails. They need fewer evaluations than a
            flow, but cannot follow a long funnel without the help of a `move`.
    """

    surrogate: Surrogate | None = None
    move: Move | None = None
    steers: bool = False


class BatchedChains:
    """`copies` chains from each of 16 starting points, spread evenly over the populations.

    Each step proposes jumps to fresh draws from a density fitted to the posterior, which gives the
    modes their right weights. Where jumps are seldom accepted, trajectories do most of the work.

    Attributes:
        has_neck: whether the model's own `move` is needed often: it found higher densities than
            the chains had, or trajectories proved slow.
    """

    name = "chains"

    def __init__(
        self,
        target: Target,
        exploration: Exploration,
        copies: int,
        ess: int,
        stream: Stream,
        hints: Hints,
        on_step: Callable[[], object],
    ) -> None:
        self.target, self.on_step = target, on_step
        self.surrogate, self.move = hints.surrogate, hints.move
        self.particles, self.proposal = exploration.draws, Jumps(exploration, stream)
        starts = self.particles[stream.resample(torch.zeros_like(self.particles[:, 0]), STARTS)]
        self.ensemble = Ensemble(target, self.proposal, starts, copies, stream)
        self.count, self.ess, self.steps, self.has_neck = STARTS * copies, ess, 0, False
        self.jumps: float = 1
        self.steering: Steering | None = None
        self.history: list[Tensor] = []
        if hints.steers and not self._jumps_serve():
            self._turn_to_trajectories()
        else:
            self.has_neck = self._settle()
            self._work_harder(_ACCEPTED_PER_STEP / max(self._learn(), 1e-3))
        self.history.clear()

    @property
    def position(self) -> Tensor:
        return self.ensemble.position

    @property
    def values(self) -> Tensor:
        return self.ensemble.values

    @property
    def moves(self) -> str:
        return "jumps and trajectories" if self.steering else "jumps"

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
        if self.steering:
            if shortfall > _FAR_SHORT:
                self.has_neck = self.move is not None
                self.steering.trajectories.lengthen()
                self._ration_jumps()
            if self.steering.learned and round_:
                self.steering.take_lesson(self._after_lesson_move)
            return
        self._refit(mixture=True, flow=self.proposal.flow is not None)
        if self.has_neck:
            self._pilot(JUMPS_AHEAD)
        self._work_harder(min(max(shortfall / 3, 1), 3) * (1 + round_ / 2))

    def missed(self) -> float:
        # Chains that descend a bent neck by small moves have found no other mode.
        if self.steering and self.has_neck and len(self.proposal.exploration.modes) == 1:
            return 0.0
        return self.proposal.exploration._replace(modes=self.proposal.modes).missed(self._visited())

    def step(self) -> None:
        def times(rate: float) -> range:
            return range(int(rate * self.steps), int(rate * (self.steps + 1)))

        own = max(2, self.jumps / 2) if self.has_neck else _OWN_MOVES
        for _ in times(self.jumps):
            self.ensemble.jump()
        if self.steering:
            self.steering.move()
            own = min(2, self.steering.evaluations * _OWN_SHARES[self.has_neck])
        elif self.proposal.flow is not None:
            for _ in range(math.ceil(self.jumps / _JUMPS_PER_NUDGE)):
                self.ensemble.consider(*self.proposal.nudge(self.position))
        for _ in times(own):
            self._make_own_move()
        self.history.append(self.position)
        self.steps += 1
        self.on_step()

    def _make_own_move(self) -> None:
        if self.move is not None:
            self.ensemble.consider(*self.move(self.position, self.ensemble.stream))

    def _settle(self) -> bool:
        """Make the model's own move until the density stops rising, and say whether it rose."""
        for spell in range(_MOST_SPELLS if self.move else 0):
            before = self.ensemble.log_density
            for _ in range(_SPELL):
                self._make_own_move()
                self.history.append(self.position)
            self.on_step()
            if not self.ensemble.rose_from(before):
                return spell > 0
        return self.move is not None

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
            if (
                proposal.flow is not None
                and not self.move
                and self.ensemble.rose_from(level, _DESCENT)
            ):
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
        while not self.ensemble.rose_from(level, _LONGEST_DESCENT):
            del self.history[: -max(4, _PILOT_JUMPS // self.count)]
            self.proposal.follow(self._visited(), anew=len(levels) % _PILOTS_PER_FLOW == 0)
            self.ensemble.adopt_proposal()
            rate = self._pilot(_PILOT_JUMPS)[0]
            if len(levels) > 2 and not self.ensemble.rose_from(levels[-3], _DESCENT):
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

    def _work_harder(self, times: float) -> None:
        """Make more jumps in each step, and turn to trajectories once those would cost less.

        Jumps are evaluated in large batches, so they are the cheaper unless there are many
        dimensions, where they leave chains stranded.
        """
        self.jumps = max(self.jumps, round(self.jumps * times))
        most = _MAX_JUMPS / (1 + (self.target.size / _MANY_DIMENSIONS) ** 3)
        if self.proposal.flow is not None:
            most = _MAX_FLOW_JUMPS * max(1, self.target.batch / self.count)
        if self.jumps > most:
            self._turn_to_trajectories()

    def _jumps_serve(self) -> bool:
        """Chains that start too low accept anything at first, so a second pilot must agree."""
        return all(self._pilot(JUMPS_AHEAD)[0] >= _AMPLE_RATE for _ in range(2))

    def _turn_to_trajectories(self) -> None:
        points = torch.cat([self.particles, self._visited()])
        self.steering = Steering(self.ensemble, points, self.surrogate)
        self.steering.learn(self.ess, self._after_lesson_move)
        if not self.has_neck and self._settle():
            self.has_neck = True
            self.steering.learn(self.ess, self._after_lesson_move)
        self._ration_jumps()

    def _ration_jumps(self) -> None:
        self._refit(mixture=True, flow=False)
        self.jumps = _RARE_JUMPS
        if self.proposal.flow is not None:  # which alone may reach the end of a funnel
            self.jumps = 1
        elif not self.proposal.modes.is_one_funnel(self.target.main):
            self.jumps = min(1, max(_RARE_JUMPS, self._pilot(JUMPS_AHEAD)[0] / _HOPELESS_RATE / 2))

    def _after_lesson_move(self) -> None:
        if self.has_neck:
            self._make_own_move()
        self.history.append(self.position)
        self.on_step()
