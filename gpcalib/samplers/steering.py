"""Choosing the density that trajectories follow: a learned one if possible, or else the target."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpcalib.numerics.batching import in_chunks
from gpcalib.samplers.ensemble import Ensemble
from gpcalib.samplers.hamiltonian import Trajectories
from gpcalib.samplers.learned import LearnedDensity
from gpcalib.samplers.target import Evaluation, Target

__all__ = ["Steering", "Surrogate"]

Surrogate = Callable[[Tensor], Target]
"""Given the values at some posterior draws, a cheaper density that follows the target there."""

_PRIOR_DRAWS = 1024
_FIRST_LESSON, _LESSON = 512, 768  # evaluations with slopes
_FEWEST_STEPS, _STEPS_PER_LEAPFROG = 150, 4  # of the optimiser; a costly lesson is studied longer
_LEAPFROGS_PER_CALL = 600  # on a learned density, in the time of the target's own overhead
_FEWEST_LEAPFROGS, _MOST_LEAPFROGS = 20, 96  # between tests
# Chains need about 2.5 / rate² steps for an effective draw. Learning may take nearly as long.
_LESSONS_PER_DRAW, _LEAST_ESS, _MOST_LESSONS = 1e-3, 800, 14
_HOPELESS_RATE, _TRIAL_LESSONS = 0.1, 4
_DESCENT = 0.4  # nats in one lesson, at which the chains are still on their way down a funnel
_SURROGATE_TRIALS, _SURROGATE_ERROR = 64, 0.7  # points, and nats


class Steering:
    """Learns the target from its slopes at some `points`, and then at the chains' own proposals.

    Those include the rejected ones, which show where the learned density is too high.
    """

    def __init__(self, ensemble: Ensemble, points: Tensor, surrogate: Surrogate | None) -> None:
        self.ensemble, self.surrogate, target = ensemble, surrogate, ensemble.target
        prior = target.draw(_PRIOR_DRAWS, int(ensemble.stream.integers(2**31)))
        self.learned: LearnedDensity | None = LearnedDensity(prior, points, ensemble.stream)
        self.cost, self.chunk = _LEAPFROGS_PER_CALL / target.batch, 6 * target.batch
        leapfrogs = min(max(1.5 * self.cost, _FEWEST_LEAPFROGS), _MOST_LEAPFROGS)
        self.trajectories = Trajectories(ensemble, self.learned, leapfrogs, _LESSON)
        self.studied: list[tuple[Tensor, Tensor, Tensor]] = []
        self.visited, self.lessons, distinct = points, 0, points.unique(dim=0)
        self._study(distinct[ensemble.stream.uniform(len(distinct)).argsort()[:_FIRST_LESSON]])
        self._fit(tuning=8)

    @property
    def evaluations(self) -> float:
        """About how many of the target's would take as long as one `move`."""
        return 1 + self.trajectories.leapfrogs * (1 / self.cost if self.learned else 2)

    def move(self) -> None:
        self.ensemble.consider(*self.trajectories.propose())

    def learn(self, ess: int, after_move: Callable[[], object]) -> None:
        """Take lessons for as long as they will be repaid, in drawing that effective sample."""
        while self.learned and self.lessons < _MOST_LESSONS:
            level = self.ensemble.log_density
            rate = self.take_lesson(after_move)
            if self.lessons >= _TRIAL_LESSONS and not rate > _HOPELESS_RATE:
                return self._give_up()
            is_enough = self.lessons * rate**2 > _LESSONS_PER_DRAW * max(ess, _LEAST_ESS)
            if is_enough and not self.ensemble.rose_from(level, _DESCENT):
                return

    def take_lesson(self, after_move: Callable[[], object]) -> float:
        """Move the chains, and learn from that. Returns the mean chance of acceptance."""
        chances, ensemble, visited = [], self.ensemble, []
        for _ in range(max(2, _LESSON // len(ensemble))):
            points, correction = self.trajectories.propose()
            has_moved = (points != ensemble.position).any(-1)
            chances.append(ensemble.consider(points, correction, self._study(points))[has_moved])
            after_move()
            visited.append(ensemble.position)
        self.visited, self.lessons = torch.cat([self.visited[::2], *visited]), self.lessons + 1
        self._fit(tuning=3)
        return float(torch.cat(chances).mean())

    def _study(self, points: Tensor) -> Evaluation:
        @torch.enable_grad()
        def with_slopes(here: Tensor) -> tuple[Tensor, ...]:
            found = self.ensemble.target(here := here.detach().requires_grad_())
            (slope,) = torch.autograd.grad(found.log_density.sum(), here)
            return slope, *(part.detach() for part in found)

        slope, *parts = in_chunks(with_slopes, self.chunk, points)
        found = Evaluation(*parts)
        known = found.log_density.isfinite() & slope.isfinite().all(-1)
        self.studied.append((points[known], found.log_density[known], slope[known]))
        return found

    def _fit(self, tuning: int) -> None:
        assert self.learned is not None
        steps = round(_FEWEST_STEPS + _STEPS_PER_LEAPFROG * min(self.cost, _MOST_LEAPFROGS))
        points, log_density, slopes = map(torch.cat, zip(*self.studied, strict=True))
        if len(points):
            self.learned.fit(points, log_density, slopes, steps)
        self.trajectories.tune(self.visited, tuning)

    def _give_up(self) -> None:
        """Follow the target's own slopes, or a surrogate's if that is close to it."""
        target, self.learned = self.ensemble.target, None
        if self.surrogate is not None:
            _, exact, values = target(sample := self.ensemble.position[:_SURROGATE_TRIALS])
            cheap = self.surrogate(values)
            is_close = (exact - cheap(sample).log_likelihood).std() < _SURROGATE_ERROR
            target = cheap if is_close else target
        self.trajectories = Trajectories(
            self.ensemble, lambda z: target(z).log_density, 0, self.chunk
        )
        self.trajectories.tune(self.visited, 6)
