"""The present states of many Markov chains, and the Metropolis tests that change them."""

import math

import torch
from torch import Tensor

from gpcalib.numerics.random import Stream
from gpcalib.samplers.jumps import Jumps
from gpcalib.samplers.target import Evaluation, Target

__all__ = ["JUMPS_AHEAD", "Ensemble"]

_SETTLED = 2.0  # standard errors
JUMPS_AHEAD = 512
"""Jumps do not depend on the state, so this many are proposed and evaluated in one batch."""


class Ensemble:
    """`copies` chains from each of the `starts`."""

    def __init__(
        self, target: Target, proposal: Jumps, starts: Tensor, copies: int, stream: Stream
    ) -> None:
        self.target, self.proposal, self.stream = target, proposal, stream
        self.state = self._states(starts).repeat_interleave(copies, 0)
        self._pending: list[tuple[Tensor, ...]] = []

    def __len__(self) -> int:
        return len(self.state)

    @property
    def log_density(self) -> Tensor:
        return self.state[:, 0]

    @property
    def position(self) -> Tensor:
        return self.state[:, 2 : 2 + self.target.size]

    @property
    def values(self) -> Tensor:
        return self.state[:, 2 + self.target.size :]

    def rose_from(self, log_density: Tensor, at_least: float = 0.0) -> bool:
        """Whether the chains' densities are higher than they were, by more than chance."""
        rise = self.log_density - log_density
        chance = _SETTLED * float(rise.std()) / math.sqrt(len(self))
        return float(rise.mean()) > max(at_least, chance)

    def _states(self, z: Tensor, found: Evaluation | None = None) -> Tensor:
        """Rows of: the log density, its excess over the proposal's, z, and the target's values."""
        found = found or self.target(z)
        self.proposal.note(z, found.log_density)
        excess = found.log_density - self.proposal.log_prob(z)
        return torch.cat([found.log_density[:, None], excess[:, None], z, found.values], -1)

    def adopt_proposal(self) -> None:
        """After the proposal has been fitted again."""
        excess = self.log_density - self.proposal.log_prob(self.position)
        self.state = torch.cat([self.state[:, :1], excess[:, None], self.state[:, 2:]], -1)
        self._pending.clear()

    def jump(self) -> tuple[Tensor, Tensor]:
        """Which chains accepted, and which had their proposal from the flow."""
        if not self._pending:
            z, flowed = self.proposal.sample(len(self) * math.ceil(JUMPS_AHEAD / len(self)))
            trials = self._states(z)
            thresholds = trials[:, 1] - self.stream.uniform(len(trials)).log()
            parts = (each.split(len(self)) for each in (trials, thresholds, flowed))
            self._pending = list(zip(*parts, strict=True))
        trial, threshold, flowed = self._pending.pop()
        accept = self.state[:, 1] < threshold
        self.state = torch.where(accept[:, None], trial, self.state)
        return accept, flowed

    def consider(self, z: Tensor, correction: Tensor, found: Evaluation | None = None) -> Tensor:
        """Test each chain's own proposal, with Hastings's correction. Returns the chances."""
        trial = self._states(z, found)
        gain = correction + trial[:, 0] - self.log_density
        chance = gain.nan_to_num(-math.inf).clamp_max(0).exp()
        accept = self.stream.uniform(len(self)) < chance
        self.state = torch.where(accept[:, None], trial, self.state)
        return chance
