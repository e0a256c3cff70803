"""The density from which each replicate's analysis starts."""

import torch
from torch import Tensor

from gpcalib.model.priors import Unknowns, Values
from gpcalib.numerics.random import Stream, sobol_normal, substream
from gpcalib.planning.knowledge import Knowledge
from gpcalib.samplers.mixture import fit_mixture

__all__ = ["Proposal"]


class Proposal:
    """The prior, or a mixture fitted to the posterior."""

    def __init__(self, knowledge: Knowledge, unknowns: Unknowns) -> None:
        self.model, self.unknowns, self.mixture = knowledge.model, unknowns, None
        self.long_tailed = knowledge.long_tailed
        if knowledge.posterior is not None:
            self.mixture = fit_mixture(unknowns.encode(knowledge.posterior.thinned(4096)))

    @property
    def even(self) -> bool:
        """Whether the draws are quasi-random."""
        return self.mixture is None and all(p.exact for p in self.unknowns.priors.values())

    def draw(self, count: int, seed: int, skip: int = 0) -> Tensor:
        if self.mixture is not None:
            return self.mixture.sample(count, Stream(substream(seed, skip), self.model.device))
        scores = sobol_normal(count, self.unknowns.size, seed, skip).to(self.model.device)
        return self.unknowns.draw(scores, substream(seed, skip))

    def feasible_draws(self, count: int, seed: int) -> Tensor:
        """Draws that meet the model's constraint, so that a small population cannot start empty."""
        kept: list[Tensor] = []
        while sum(len(part) for part in kept) < count:
            z = self.draw(count, seed, len(kept) * count)
            kept.append(z[self.model.feasible(self.unknowns.decode(z)[0]["theta"])])
        return torch.cat(kept)[:count]

    def decode(self, z: Tensor) -> tuple[Values, Tensor, Tensor]:
        """The values, the proposal's log density, and the prior's excess over it."""
        values, log_prior = self.unknowns.decode(z)
        if self.mixture is None:
            return values, log_prior, torch.zeros_like(log_prior)
        log_density = self.mixture.log_prob(z)
        return (
            values,
            log_density,
            log_prior - log_density + self.model.other_log_likelihood(values),
        )
