"""Replicates whose posteriors are too narrow for shared nodes, each tempered on its own."""

from functools import partial

import torch
from torch import Tensor

from gpcalib.model import cost
from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.linalg import covariance_of
from gpcalib.numerics.parallel import run_tasks
from gpcalib.numerics.random import Stream, substream
from gpcalib.planning.forecast.block_moves import block_moves
from gpcalib.planning.forecast.outcomes import Outcomes, Solved
from gpcalib.planning.forecast.replicates import Replicates
from gpcalib.samplers.tempering import temper

__all__ = ["solve_by_tempering", "tempering_work"]

_PARTICLES_AT_ONCE = 2**13
_FEWEST_PARTICLES, _PARTICLES_PER_DIMENSION, _MOST_PARTICLES = 32, 8, 4000
_DISAGREEMENT = 0.08  # of the variance


def _particles(batch: Replicates) -> int:
    gibbs = block_moves(batch, Stream(0, batch.truth.device))
    explored = batch.proposal.unknowns.size if gibbs is None else len(gibbs.others)
    return max(_FEWEST_PARTICLES, _PARTICLES_PER_DIMENSION * explored)


def tempering_work(batch: Replicates) -> float:
    """Roughly what one replicate takes, in the units of `cost.work`."""
    sweeps = 20 + 8 * batch.proposal.unknowns.size  # of both populations, as measured
    return _particles(batch) * sweeps * cost.work(batch.likelihood)


def solve_by_tempering(batch: Replicates, seed: int) -> Solved:
    """Every replicate starts cold, from the proposal."""
    particles = _particles(batch)
    everyone = torch.arange(len(batch.truth), device=batch.truth.device)
    # Two batches can use two cores, but small ones are all overhead.
    total = 2 * len(everyone) * particles
    count = min(
        len(everyone), max(1 + (total > _PARTICLES_AT_ONCE / 2), -(-total // _PARTICLES_AT_ONCE))
    )
    tasks = [
        partial(_temper_batch, batch.rows(rows), particles, substream(seed, number))
        for number, rows in enumerate(everyone.tensor_split(count))
    ]
    return Solved(Outcomes.join(run_tasks(tasks)), everyone[:0])


def _temper_batch(batch: Replicates, particles: int, seed: int) -> Outcomes:
    """Triple the particles until the two populations of each replicate agree.

    They disagree when one has lost or misweighted a mode, which neither could see alone.
    """
    while particles <= _MOST_PARTICLES:
        outcomes, between = _two_populations(batch, particles, substream(seed, particles))
        total = outcomes.covariance.diagonal(dim1=-2, dim2=-1).sum(0)
        # The gap that sampling error alone gives, with room for its scatter among replicates.
        chance = (1 + 5 / len(between) ** 0.5) / particles
        if (between.sum(0) <= (_DISAGREEMENT + chance) * total).all():
            return outcomes
        particles *= 3
    raise ConvergenceError(
        "independent analyses of the same replicates disagree: the posteriors have many modes, or "
        "are very thin curved ridges. Hold a parameter fixed, or narrow its prior"
    )


@torch.no_grad()
def _two_populations(batch: Replicates, particles: int, seed: int) -> tuple[Outcomes, Tensor]:
    """The outcomes, and the part of each variance that lies between the populations."""
    proposal, count = batch.proposal, len(batch.truth)

    def bridge(z: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        values, log_base, excess = proposal.decode(z)
        return log_base, excess + batch.log_likelihood(values, rows // 2)

    stream = Stream(seed, batch.truth.device)
    start = proposal.feasible_draws(2 * count * particles, seed)
    # Shuffled, since blocks of one Sobol sequence would not be independent.
    start = start[stream.uniform(len(start)).argsort()].view(2 * count, particles, -1)
    values = proposal.unknowns.decode(
        temper(bridge, start, stream, gibbs=block_moves(batch, stream)).draws.view(
            count, 2 * particles, -1
        )
    )[0]
    offset = batch.experiment.scaled(values["theta"]) - batch.truth[:, None]
    # A rank among n particles has n + 1 values, each of which stands for a share of [0, 1].
    rank = ((offset < 0).sum(1) + stream.uniform(*batch.truth.shape)) / (2 * particles + 1)
    covariance, between = _pooled(offset)
    outcomes = Outcomes.of(covariance, offset.mean(1), rank, count * tempering_work(batch))
    if batch.targets is not None:
        mean, variance = batch.predictions(values, torch.arange(count)).unbind(-1)
        spread = _pooled(mean)[0].diagonal(dim1=-2, dim2=-1)
        outcomes = outcomes._replace(prediction=(spread + variance.mean(1)).mean(-1))
    return outcomes, between


def _pooled(points: Tensor) -> tuple[Tensor, Tensor]:
    """Half the mean square of differences across the populations, and the part due to their means.

    This covariance is unbiased however much the particles of one population depend on each other.
    """
    both = points.unflatten(1, (2, -1))
    gap = both.mean(2).diff(dim=1)
    within = covariance_of(both).mean(1) * (1 - 1 / both.shape[2])
    return within + gap.mT @ gap / 2, gap[:, 0].square() / 2
