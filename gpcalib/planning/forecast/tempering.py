"""Replicates whose posteriors are too narrow for shared nodes, each tempered on its own."""

from functools import partial

import torch
from torch import Tensor

from gpcalib.model import cost
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Unknowns, Values
from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.linalg import covariance_of
from gpcalib.numerics.parallel import run_tasks
from gpcalib.numerics.random import Stream, substream
from gpcalib.planning.forecast.block_moves import block_moves, explored
from gpcalib.planning.forecast.outcomes import Outcomes, Solved
from gpcalib.planning.forecast.replicates import Replicates
from gpcalib.samplers.tempering import temper

__all__ = ["TEMPERING_OVERHEAD", "solve_by_tempering", "tempering_work"]

TEMPERING_OVERHEAD = 4e7
"""The work of a call, however few its replicates."""

_PARTICLES_AT_ONCE = 2**13
_FEWEST_PARTICLES, _PARTICLES_PER_PARAMETER, _MOST_PARTICLES = 32, 5, 4000
_LEAST_KEPT = 0.5  # of the effective particles, by the weights that correct a surrogate
_DISAGREEMENT = 0.12  # of the variance


def _tied(unknowns: Unknowns, likelihood: Likelihood) -> Tensor:
    """Marks the coordinates that can move the mean, and so can trade off closely."""
    model = likelihood.model
    moving = {"theta", *(name for term in model.terms for name in term.priors())}
    marks = [name in moving for name, prior in unknowns.priors.items() for _ in range(prior.size)]
    return torch.tensor(marks, device=model.device)


def _particles(unknowns: Unknowns, likelihood: Likelihood) -> int:
    tied = int(_tied(unknowns, likelihood).sum())
    wanted = _PARTICLES_PER_PARAMETER * tied + explored(unknowns, likelihood)
    return max(_FEWEST_PARTICLES, wanted + wanted % 2)


def _sweeps(unknowns: Unknowns) -> int:
    """Of both populations together, as measured."""
    return 30 + 10 * unknowns.size


def tempering_work(unknowns: Unknowns, likelihood: Likelihood) -> float:
    """Roughly what one replicate takes, in the units of `cost.work`."""
    return _particles(unknowns, likelihood) * _sweeps(unknowns) * cost.work(likelihood)


def solve_by_tempering(batch: Replicates, seed: int) -> Solved:
    """Every replicate starts cold, from the proposal. Those that a surrogate spoils are left."""
    particles = _particles(batch.proposal.unknowns, batch.likelihood)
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
    outcomes, is_spoilt = zip(*run_tasks(tasks), strict=True)
    return Solved(Outcomes.join(outcomes), everyone[torch.cat(is_spoilt)])


def _temper_batch(batch: Replicates, particles: int, seed: int) -> tuple[Outcomes, Tensor]:
    """Triple the particles until the two populations of each replicate agree.

    They disagree when one has lost or misweighted a mode, which neither could see alone.
    """
    while particles <= _MOST_PARTICLES:
        stream = Stream(substream(seed, particles), batch.truth.device)
        z, is_spoilt = _two_populations(batch, particles, stream)
        outcomes, between = _summarise(batch, batch.proposal.unknowns.decode(z)[0], stream)
        total = outcomes.covariance.diagonal(dim1=-2, dim2=-1).sum(0)
        # The gap that sampling error alone gives, with room for its scatter among replicates.
        chance = (1 + 5 / len(between) ** 0.5) / particles
        if (between.sum(0) <= (_DISAGREEMENT + chance) * total).all():
            evaluations = particles * _sweeps(batch.proposal.unknowns)
            outcomes.work.fill_(evaluations * cost.work(batch.surrogate or batch.likelihood))
            outcomes.shared_work.fill_(TEMPERING_OVERHEAD)
            return outcomes, is_spoilt
        particles *= 3
    raise ConvergenceError(
        "independent analyses of the same replicates disagree: the posteriors have many modes, or "
        "are very thin curved ridges. Hold a parameter fixed, or narrow its prior"
    )


@torch.no_grad()
def _two_populations(batch: Replicates, particles: int, stream: Stream) -> tuple[Tensor, Tensor]:
    """`replicates x 2·particles x coordinates`, and which replicates the surrogate spoilt."""
    proposal, count = batch.proposal, len(batch.truth)
    rough = batch._replace(likelihood=batch.surrogate or batch.likelihood)

    def bridge(z: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        values, log_base, excess = proposal.decode(z)
        return log_base, excess + rough.log_likelihood(values, rows // 2)

    start = proposal.feasible_draws(2 * count * particles, int(stream.integers(2**31)))
    # Shuffled, since blocks of one Sobol sequence would not be independent.
    start = start[stream.uniform(len(start)).argsort()].view(2 * count, particles, -1)
    gibbs, tied = block_moves(rough, stream), _tied(proposal.unknowns, batch.likelihood)
    z = temper(bridge, start, stream, gibbs=gibbs, tied=tied).draws[:, 0]
    kept = z.new_ones(count, 2)
    if batch.surrogate is not None:
        values, rows = proposal.unknowns.decode(z)[0], torch.arange(2 * count, device=z.device) // 2
        log_weight = batch.log_likelihood(values, rows) - rough.log_likelihood(values, rows)
        z = z.take_along_dim(stream.resample(log_weight, particles).unsqueeze(-1), 1)
        kept = 1 / log_weight.softmax(-1).square().sum(-1).view(count, 2) / particles
    return z.view(count, 2 * particles, -1), ~(kept.mean(-1) > _LEAST_KEPT)


@torch.no_grad()
def _summarise(batch: Replicates, values: Values, stream: Stream) -> tuple[Outcomes, Tensor]:
    """The outcomes, and the part of each variance that lies between the populations."""
    offset = batch.experiment.scaled(values["theta"]) - batch.truth[:, None]
    count, both, _ = offset.shape
    # A rank among n particles has n + 1 values, each of which stands for a share of [0, 1].
    rank = ((offset < 0).sum(1) + stream.uniform(*batch.truth.shape)) / (both + 1)
    covariance, between = _pooled(offset)
    outcomes = Outcomes.of(covariance, offset.mean(1), rank, 0)
    if batch.control is not None:
        each = batch.control.at(
            {n: v.flatten(0, 1) if v.dim() > 1 else v for n, v in values.items()}
        )
        variances = each.diagonal(dim1=-2, dim2=-1).view_as(offset)
        outcomes = outcomes._replace(control=variances.mean(1))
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
