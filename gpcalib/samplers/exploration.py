"""Finding a posterior's modes, with independent populations that must agree.

No population can tell that it has lost a mode. Another one, which shares no particle and no tuning
with it, can: it holds particles where the first has none.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.random import Stream, substream
from gpcalib.samplers.barriers import Barriers
from gpcalib.samplers.mixture import Mixture, resolve_modes
from gpcalib.samplers.target import Target
from gpcalib.samplers.tempering import Tempered, temper

__all__ = ["MOST_MISSED", "Exploration", "explore", "missed_mass"]

MOST_MISSED = 0.05
"""The share of the posterior that the average population may lack. Their union lacks far less."""

_LITTLE_MISSED = 0.02  # what is asked while more effort is possible, since the measure is noisy
_PARTICLES = 512  # in all the populations, at first
_GROWTH = 4
_MOST_PARTICLES = 2**15
_COSTLY_BATCH = 64  # a `Target.batch` below this halves the first particles
_MOST_CALLS = 2**9  # particles / `Target.batch`, which bounds the time that a refusal takes
_PARTICLES_PER_DIMENSION = 16  # fewer cannot estimate a covariance, so two populations replace four
# Autocorrelation times at each temperature, by attempt. Chains can correct a first attempt's haste,
# but lineages that are left unmixed grow until they crowd out whole modes.
_TRAVEL = (0.6, 2.0, 3.0)
_PATIENCE = 8  # the most sweeps for each of those times
_RUGGED = 1.0  # nats gained by resolving the modes
_BARRIER = 40.0  # nats; the curved tails of a single mode reach about half of this
_LOST_EVIDENCE = 5.0  # nats; an unbiased estimate exceeds the truth by this in under 1% of runs
_MANY_DIMENSIONS = 20  # from which even a costly target needs all the first particles


class Exploration(NamedTuple):
    """Populations that agree."""

    populations: Tensor  # populations x draws x dimension; neighbouring draws are related
    modes: Mixture
    particles: int  # in each population
    log_evidence: float
    main: Tensor  # as in `Target`

    @property
    def draws(self) -> Tensor:
        return self.populations.flatten(0, 1)

    def missed(self, posterior: Tensor) -> float:
        """The `missed_mass`. A funnel's neck is no other mode, and the chains will find it."""
        if self.modes.is_one_funnel(self.main):
            return 0.0
        return missed_mass(self.modes, self.populations, posterior)


def missed_mass(mixture: Mixture, populations: Tensor, posterior: Tensor) -> float:
    """The share of `posterior` in components where a population has nothing, on average."""

    def shares(points: Tensor) -> Tensor:
        component = mixture.log_components(points).argmax(-1)
        return torch.bincount(component, minlength=len(mixture)).to(points) / len(points)

    absent = torch.stack([shares(population) == 0 for population in populations])
    return float((absent * shares(posterior)).sum(-1).mean())


def explore(
    target: Target, seed: int, on_sweep: Callable[[], object], after: Exploration | None = None
) -> Exploration:
    """Temper ever larger populations from the prior, until they hold the same modes.

    Args:
        after: an exploration that proved too small, to go on from.

    Raises:
        ConvergenceError: if even the largest populations disagree.
    """
    first = _PARTICLES // (
        2 if target.batch < _COSTLY_BATCH and target.size < _MANY_DIMENSIONS else 1
    )
    most = min(_MOST_PARTICLES, max(_GROWTH * _PARTICLES, _MOST_CALLS * target.batch))
    total = first if after is None else _GROWTH * after.particles * len(after.populations)
    highest = -torch.inf if after is None else after.log_evidence
    while total <= most:
        count = 4 if total >= 4 * _PARTICLES_PER_DIMENSION * target.size else 2
        particles = total // count
        travel = _TRAVEL[min(round(math.log(total / first, _GROWTH)), len(_TRAVEL) - 1)]
        barriers, own = Barriers() if total == first else None, substream(seed, total)
        tempered = _temper(target, count, particles, travel, own, on_sweep, barriers)
        populations = tempered.draws.transpose(1, 2).flatten(1, 2)
        log_evidence = float(tempered.log_evidence.logsumexp(0) - torch.tensor(count).log())
        # Where a few particles have met several modes, there may be more that they all passed by.
        trusted = barriers is None or (
            tempered.ruggedness.max() < _RUGGED and not barriers.any_deeper(target, _BARRIER)
        )
        if trusted and log_evidence > highest - _LOST_EVIDENCE:
            draws = populations.flatten(0, 1)
            modes = resolve_modes(draws, max(tempered.mixtures.values(), key=len, default=None))
            allowed = MOST_MISSED if _GROWTH * total > most else _LITTLE_MISSED
            found = Exploration(populations, modes, particles, log_evidence, target.main)
            if found.missed(draws) <= allowed:
                return found
        total, highest = _GROWTH * total, max(highest, log_evidence)
    raise ConvergenceError(
        f"independent populations of {total // _GROWTH} particles in all do not agree on the "
        "posterior: it has too many separate modes, or is a very thin curved ridge. Narrow the "
        "prior, hold a parameter fixed, or order interchangeable parameters with a constraint"
    )


def _temper(
    target: Target,
    count: int,
    particles: int,
    travel: float,
    seed: int,
    on_sweep: Callable[[], object],
    barriers: Barriers | None,
) -> Tempered:
    def bridge(points: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        on_sweep()
        log_prior, log_likelihood, _ = target(points.flatten(0, 1))
        return log_prior.view(points.shape[:2]), log_likelihood.view(points.shape[:2])

    start = torch.stack([target.draw(particles, substream(seed, 0, i)) for i in range(count)])
    stream = Stream(substream(seed, 1), target.device)
    patience = round(_PATIENCE * max(travel, 1))
    return temper(
        bridge,
        start,
        stream,
        snapshots=2,
        patience=patience,
        travel=travel,
        follow_modes=target.main,
        on_stage=barriers.note if barriers else None,
    )
