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
_SPIKY_SHARE, _SPIKY_DOF = 0.35, 3


@dataclass(frozen=True)
class Mixture:
    """Σₖ wₖ t(centreₖ, LₖLₖᵀ), with heavy tails so that importance weights stay bounded.

    A share of each component is spiky: independent t's along its axes. Posteriors often have a long
    tail in one or two coordinates, which a round t reaches only by straying in all of them.
    """

    log_weight: Tensor  # components
    centre: Tensor  # components x dimension
    factor: Tensor  # components x dimension x dimension

    @property
    def dof(self) -> int:
        """Grows with the dimension, or the draws' radius would vary far more than a Gaussian's."""
        return 4 + self.centre.shape[-1]

    def _whiten(self, points: Tensor) -> tuple[Tensor, Tensor]:
        white = (points - self.centre[:, None]) @ inverse_root(self.factor).mT
        return white, (self.log_weight - half_log_det(self.factor))[:, None]

    def log_components(self, points: Tensor) -> Tensor:
        """Each weighted component's log density at `count x dimension` points, without spikes."""
        white, height = self._whiten(points)
        return height + _log_student(white, self.dof)

    def log_prob(self, points: Tensor) -> Tensor:
        white, height = self._whiten(points.reshape(-1, points.shape[-1]))
        round_ = _log_student(white, self.dof) + math.log(1 - _SPIKY_SHARE)
        spiky = _log_student(white.unsqueeze(-1), _SPIKY_DOF).sum(-1) + math.log(_SPIKY_SHARE)
        return (height + torch.logaddexp(round_, spiky)).logsumexp(0).reshape(points.shape[:-1])

    def sample(self, count: int, stream: Stream) -> Tensor:
        dimension = self.centre.shape[-1]
        which = torch.multinomial(self.log_weight.exp(), count, True, generator=stream.generator)
        round_ = stream.chi_squared(self.dof, count, 1) / self.dof
        spiky = stream.chi_squared(_SPIKY_DOF, count, dimension) / _SPIKY_DOF
        spread = torch.where(stream.uniform(count, 1) < _SPIKY_SHARE, spiky, round_)
        every = (
            self.centre[:, None]
            + (stream.normal(count, dimension) * spread.rsqrt()) @ self.factor.mT
        )
        return every[which, torch.arange(count, device=which.device)]

    def within_factor(self) -> Tensor:
        """The Cholesky factor of the average component's scale."""
        scales = self.factor @ self.factor.mT
        return cholesky((self.log_weight.exp()[:, None, None] * scales).sum(0))


def _log_student(white: Tensor, dof: int) -> Tensor:
    dimension = white.shape[-1]
    constant = math.lgamma((dof + dimension) / 2) - math.lgamma(dof / 2)
    constant -= dimension / 2 * math.log(dof * math.pi)
    return constant - (dof + dimension) / 2 * (white.square().sum(-1) / dof).log1p()


def fit_mixture(points: Tensor) -> Mixture:
    """Split the components in two for as long as that predicts the held-out half better.

    Neighbouring rows of `points` may be dependent; distant ones should not be.
    """
    points = points[:: math.ceil(len(points) / _MAX_POINTS)]
    train, test = points.chunk(2)
    best = mixture = _maximise(train, torch.ones_like(train[:, 0])[None])
    best_score, misses = mixture.log_components(test).logsumexp(0).mean(), 0
    room = min(_MAX_COMPONENTS, len(train) // (6 * points.shape[-1] + 10))
    while 2 * len(mixture.centre) <= room and misses < 2:
        mixture = _refine(train, _maximise(train, _split(train, mixture)), steps=12)
        score = mixture.log_components(test).logsumexp(0).mean()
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
