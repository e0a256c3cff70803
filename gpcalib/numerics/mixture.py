"""A mixture of Student t densities fitted to draws, for use as a proposal."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpcalib.numerics.gaussian import cholesky, covariance_of, half_log_det, inverse_root
from gpcalib.numerics.random import Stream

__all__ = ["Mixture", "fit_mixture"]

_MAX_COMPONENTS = 32
_MAX_POINTS = 4096


@dataclass(frozen=True)
class Mixture:
    """Σₖ wₖ t(centreₖ, LₖLₖᵀ). Its tails are heavy, so that importance weights stay bounded."""

    log_weight: Tensor  # components
    centre: Tensor  # components x dimension
    factor: Tensor  # components x dimension x dimension

    @property
    def dof(self) -> int:
        """Grows with the dimension, or the draws' radius would vary far more than a Gaussian's."""
        return 4 + self.centre.shape[-1]

    def log_components(self, points: Tensor) -> Tensor:
        """Each weighted component's log density at `count x dimension` points."""
        dimension, dof = self.centre.shape[-1], self.dof
        white = (points - self.centre[:, None]) @ inverse_root(self.factor).mT
        constant = math.lgamma((dof + dimension) / 2) - math.lgamma(dof / 2)
        constant -= dimension / 2 * math.log(dof * math.pi)
        height = self.log_weight - half_log_det(self.factor) + constant
        return height[:, None] - (dof + dimension) / 2 * (white.square().sum(-1) / dof).log1p()

    def log_prob(self, points: Tensor) -> Tensor:
        flat = self.log_components(points.reshape(-1, points.shape[-1]))
        return flat.logsumexp(0).reshape(points.shape[:-1])

    def sample(self, count: int, stream: Stream) -> Tensor:
        which = torch.multinomial(self.log_weight.exp(), count, True, generator=stream.generator)
        white = stream.normal(count, self.centre.shape[-1])
        white *= (self.dof / stream.chi_squared(self.dof, count, 1)).sqrt()
        every = self.centre[:, None] + white @ self.factor.mT
        return every[which, torch.arange(count, device=which.device)]

    def defended(self) -> "Mixture":
        """With a wider copy of each component, so that a chain is not stranded in a tail."""
        widen = 1 + 2 / self.centre.shape[-1] ** 0.5
        weights = torch.cat([self.log_weight + math.log(0.85), self.log_weight + math.log(0.15)])
        return Mixture(
            weights, self.centre.repeat(2, 1), torch.cat([self.factor, widen * self.factor])
        )

    def within_factor(self) -> Tensor:
        """The Cholesky factor of the average component's scale."""
        scales = self.factor @ self.factor.mT
        return cholesky((self.log_weight.exp()[:, None, None] * scales).sum(0))


def fit_mixture(points: Tensor) -> Mixture:
    """Split the components in two for as long as that predicts the held-out half better.

    Neighbouring rows of `points` may be dependent; distant ones should not be.
    """
    points = points[:: math.ceil(len(points) / _MAX_POINTS)]
    train, test = points.chunk(2)
    best = mixture = _maximise(train, torch.ones_like(train[:, 0])[None])
    best_score, misses = mixture.log_prob(test).mean(), 0
    room = min(_MAX_COMPONENTS, len(train) // (6 * points.shape[-1] + 10))
    while 2 * len(mixture.centre) <= room and misses < 2:
        mixture = _refine(train, _maximise(train, _split(train, mixture)), steps=12)
        score = mixture.log_prob(test).mean()
        if score > best_score + 0.02:
            best, best_score, misses = mixture, score, 0
        else:
            misses += 1
    return _refine(points, best, steps=2)


def _split(points: Tensor, mixture: Mixture) -> Tensor:
    """Memberships that cut each component across its longest axis, in standardised coordinates."""
    spread = points.std(0).clamp_min(1e-300)
    scaled = mixture.factor / spread[:, None]
    axis = torch.linalg.eigh(scaled @ scaled.mT).eigenvectors[..., -1] / spread
    side = ((points - mixture.centre[:, None]) * axis[:, None]).sum(-1) > 0
    share = mixture.log_components(points).softmax(0)
    return torch.cat([share * side, share * ~side])


def _refine(points: Tensor, mixture: Mixture, steps: int) -> Mixture:
    for _ in range(steps):
        mixture = _maximise(points, mixture.log_components(points).softmax(0))
    return mixture


def _maximise(points: Tensor, share: Tensor) -> Mixture:
    """The M step. Small components lean on the average one, so that none collapses."""
    share = share[share.sum(-1) > 1]
    count = share.sum(-1)
    centre = share @ points / count[:, None]
    centred = points - centre[:, None]
    scatter = (centred * share[..., None]).mT @ centred
    pooled = scatter.sum(0) / count.sum()
    pooled += torch.diag(1e-12 * pooled.diagonal() + 1e-24 * covariance_of(points).diagonal())
    lean = 1 + points.shape[-1] / 2
    covariance = (scatter + lean * pooled) / (count + lean)[:, None, None]
    return Mixture((count / count.sum()).log(), centre, cholesky(covariance))
