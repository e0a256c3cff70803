"""Metropolis steps for every block's own sds at once, within the tempering of replicates.

Given θ and the length scales the blocks are independent, so each accepts its own proposal. The
population then has only the shared coordinates to explore, however many the responses.
"""

import torch
from torch import Tensor

from gpcalib.model import cost
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.measurements import Measurements
from gpcalib.model.priors import Unknowns
from gpcalib.model.term import Grid
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.random import Stream
from gpcalib.planning.forecast.nodes import membership
from gpcalib.planning.forecast.replicates import Replicates
from gpcalib.samplers.tempering import Gibbs

__all__ = ["block_moves", "explored"]

_STEPS = 3  # for each run of the emulator
_SHORTEST_STEP = 0.2  # the lengths vary at random between this and a fresh draw
_FEWEST_SDS = 3  # with fewer, the population's own moves do as well


def explored(unknowns: Unknowns, likelihood: Likelihood) -> int:
    """How many coordinates the move would leave to the population."""
    owners = membership(unknowns, likelihood)
    owned = int(owners.sum())
    return unknowns.size - owned * (owners.shape[-1] > 1 and owned >= _FEWEST_SDS)


def block_moves(batch: Replicates, stream: Stream) -> Gibbs | None:
    """The move for problems 2i and 2i + 1 of replicate i, or `None` where it would not pay."""
    likelihood, proposal, layout = batch.likelihood, batch.proposal, batch.likelihood.layout
    if not proposal.even or explored(proposal.unknowns, likelihood) == proposal.unknowns.size:
        return None
    owners = membership(proposal.unknowns, likelihood)

    def block_scores(data: Measurements, grid: Grid, emulated: Tensor, z: Tensor) -> Tensor:
        values = proposal.unknowns.decode(z)[0]
        covariance = emulated + likelihood.errors(values, grid, layout)
        mean = layout.read(likelihood.mean(values, grid))
        return likelihood.score(data, values, grid, Gaussian(mean, covariance))

    def moved(
        rows: Tensor, z: Tensor, power: Tensor, step: Tensor, shift: Tensor, threshold: Tensor
    ) -> tuple[Tensor, Tensor]:
        data, theta = batch.data.rows((rows, None)), proposal.unknowns.decode(z)[0]["theta"]
        grid = likelihood.emulate(theta)
        emulated = likelihood.emulator_covariance(grid, layout)
        scores = block_scores(data, grid, emulated, z)
        for i in range(_STEPS):
            # Crank–Nicolson keeps the standard normal prior, so only the likelihood decides.
            trial = (1 - step[:, :, i].square()).sqrt() * z + step[:, :, i] * shift[:, :, i]
            rival = block_scores(data, grid, emulated, trial)
            accept = threshold[:, :, i] < power[:, None, None] * (rival - scores)
            z = torch.where(accept.double() @ owners.mT > 0, trial, z)
            scores = torch.where(accept, rival, scores)
        return z, likelihood.model.constrained(scores.sum(-1), theta)

    def refresh(z: Tensor, problems: Tensor, power: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shape, (coordinates, blocks) = (*z.shape[:2], _STEPS), owners.shape
        step = _SHORTEST_STEP ** stream.uniform(*shape, blocks) @ owners.mT
        shift, threshold = stream.normal(*shape, coordinates), stream.uniform(*shape, blocks).log()
        size = max(1, cost.chunk(likelihood) // z.shape[1])
        z, log_ratio = in_chunks(moved, size, problems // 2, z, power, step, shift, threshold)
        return z, proposal.decode(z)[1], log_ratio

    return Gibbs((~owners.any(-1)).nonzero().squeeze(-1), refresh)
