"""Values of (θ, φ) to share among replicates, with their importance weights for the prior."""

import torch
from torch import Tensor

from gpcalib.model.likelihood import Likelihood
from gpcalib.model.priors import Unknowns, Values
from gpcalib.numerics.random import substream
from gpcalib.planning.forecast.proposal import Proposal
from gpcalib.planning.knowledge import TILT

__all__ = ["NodeSource", "membership"]

_INNER_PER_SD, _MOST_SDS = 6, 4  # inner values for each of a block's own sds, up to so many
_WIDENING = 1.25


def membership(unknowns: Unknowns, likelihood: Likelihood) -> Tensor:
    """`coordinates x blocks`: 1 where a coordinate is an sd on which only that block depends."""
    members = likelihood.layout.members
    assert members is not None
    block = {
        likelihood.responses[i]: b for b, own in enumerate(members.tolist()) for i in own if i >= 0
    }
    owners = [
        block.get(prior.free[i], -1) if likelihood.model.sites[name].sd_of else -1
        for name, prior in unknowns.priors.items()
        for i in range(prior.size)
    ]
    return (members.new_tensor(owners)[:, None] == torch.arange(len(members)).to(members)).double()


class NodeSource:
    """Each node holds one value of what the blocks share, and `inner` of what each block owns.

    Given θ and the length scales, independent blocks have independent sds. Averaging each block's
    likelihood over its own sds separately keeps the weights unbiased, and keeps their variance from
    growing exponentially with the number of responses.

    Args:
        nest: whether inner values are allowed. They also need a start from the prior.
    """

    def __init__(self, proposal: Proposal, likelihood: Likelihood, *, nest: bool) -> None:
        self.proposal, priors = proposal, proposal.unknowns.priors
        self.own_sites = [name for name, site in likelihood.model.sites.items() if site.sd_of]
        self.membership = membership(proposal.unknowns, likelihood)
        blocks = self.membership.shape[-1]
        self.owned = self.membership.any(-1)
        widest = int(self.membership.sum(0).max()) * (nest and proposal.mixture is None)
        wanted = min(widest, _MOST_SDS) * _INNER_PER_SD * (blocks > 1)
        self.inner = 2 ** (wanted - 1).bit_length() if wanted else 1
        self.blocks = blocks if self.inner > 1 else 1
        # Hyperparameters spread wider than their prior, for the replicates in its tails.
        self.stretch = self.membership.new_full(
            (len(self.owned),), _WIDENING if proposal.even else 1.0
        )
        self.stretch[: priors["theta"].size] = 1
        if self.inner == 1:
            self.stretch **= min(1, 3 / max(1, int((self.stretch > 1).sum()))) ** 0.5
        self.shift = torch.zeros_like(self.stretch)
        sites = [name for name, prior in priors.items() for _ in range(prior.size)]
        tailed = [i for i, name in enumerate(sites) if name in proposal.long_tailed]
        self.shift[tailed], self.stretch[tailed] = TILT

    def draw(self, count: int, seed: int, skip: int) -> tuple[Values, Tensor]:
        """Values `count x (1 or inner) x length`, and log weights `count x inner x blocks`."""
        shared = self.proposal.draw(count, seed, skip).unsqueeze(1)
        values, _, excess = self.proposal.decode(self._spread(shared))
        widened = self._log_weights(shared)
        if self.inner == 1:
            return values, (excess + widened.sum(-1)).unsqueeze(-1)
        own = self.proposal.draw(count * self.inner, substream(seed, 0), skip * self.inner)
        own = own.unflatten(0, (count, self.inner))
        inner = self.proposal.unknowns.decode(self._spread(own))[0]
        values |= {name: inner[name] for name in self.own_sites}
        log_weight = self._log_weights(own) @ self.membership
        log_weight[..., 0] += widened[..., ~self.owned].sum(-1)
        return values, log_weight

    def _spread(self, z: Tensor) -> Tensor:
        return self.shift + self.stretch * z

    def _log_weights(self, z: Tensor) -> Tensor:
        """Of each standard normal coordinate once it is spread, up to a constant."""
        return (z.square() - self._spread(z).square()) / 2
