"""Metropolis steps for every block's own sds at once, within the tempering of replicates."""

import torch
from torch import Tensor

from gpcalib.numerics.random import Stream
from gpcalib.planning.nodes import membership
from gpcalib.planning.problem import Problem
from gpcalib.samplers.tempering import Gibbs

__all__ = ["own_sds"]

_STEPS = 3


def own_sds(problem: Problem, stream: Stream) -> Gibbs | None:
    """The move for problems 2i and 2i + 1 of replicate i, or `None` where it would not pay.

    Given θ and the length scales the blocks are independent, so each accepts its own proposal.
    The population then has only the shared coordinates to explore, however many the responses.
    """
    likelihood, proposal = problem.likelihood, problem.proposal
    owners = membership(proposal, likelihood)
    if not proposal.even or len(likelihood.bins) < 2 or owners.sum() < 3:
        return None

    def moved(
        own: Problem, z: Tensor, power: Tensor, step: Tensor, shift: Tensor, bar: Tensor
    ) -> tuple[Tensor, Tensor]:
        values = proposal.unknowns.decode(z)[0]
        emulated = likelihood.emulated(likelihood.moments(values["theta"]))
        scores = likelihood.block_scores(own.data, emulated, likelihood.errors(values))
        for i in range(_STEPS):
            # Crank–Nicolson keeps the standard normal prior, so only the likelihood decides.
            trial = (1 - step[:, :, i].square()).sqrt() * z + step[:, :, i] * shift[:, :, i]
            errors = likelihood.errors(proposal.unknowns.decode(trial)[0])
            rival = likelihood.block_scores(own.data, emulated, errors)
            accept = bar[:, :, i] < power[:, None, None] * (rival - scores)
            z = torch.where(accept.double() @ owners.mT > 0, trial, z)
            scores = torch.where(accept, rival, scores)
        return z, likelihood.constrained(scores.sum(-1), values["theta"])

    def refresh(z: Tensor, rows: Tensor, power: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shape = (*z.shape[:2], _STEPS)
        step = 0.2 ** stream.uniform(*shape, owners.shape[-1]) @ owners.mT
        random = (
            step,
            stream.normal(*shape, len(owners)),
            stream.uniform(*shape, owners.shape[-1]).log(),
        )
        size = max(1, likelihood.chunk() // z.shape[1])
        pieces = zip(*(part.split(size) for part in (rows // 2, z, power, *random)), strict=True)
        found = [moved(problem.rows((own, None)), *rest) for own, *rest in pieces]
        z, log_ratio = map(torch.cat, zip(*found, strict=True))
        return z, proposal.decode(z)[1], log_ratio

    return Gibbs((~owners.any(-1)).nonzero().squeeze(-1), refresh)
