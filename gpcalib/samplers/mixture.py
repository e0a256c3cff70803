"""A mixture of Student t densities fitted to draws, for use as a proposal."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.linalg import cholesky, half_log_det, inverse_root
from gpcalib.numerics.random import Stream
from gpcalib.samplers.partition import least_points, partition

__all__ = ["Mixture", "fit_mixture", "resolve_modes"]

_SPIKY_SHARE, _SPIKY_DOF = 0.35, 3
_MAX_POINTS = 8192  # more would slow the fit and hardly improve it
_MAX_SOFT_COMPONENTS = 32
_LEAST_GAIN = 0.02  # in held-out log density, for doubling the components
_FASTEST_SHRINKING = 0.2  # of a borrowed shape, since close relatives look like a narrow mode
_EM_STEPS = 12
_COVERED = 4  # a squared distance in sds, beyond the one for each dimension that is usual
_BLOCKS = 8  # of neighbouring draws, which depend on one another and so are held out together


@dataclass(frozen=True)
class Mixture:
    """Σₖ wₖ t(centreₖ, LₖLₖᵀ), with heavy tails so that importance weights stay bounded.

    A share of each component is spiky: independent t's along its axes. Posteriors often have a long
    tail in one or two coordinates, which a round t reaches only by straying in all of them.
    """

    log_weight: Tensor  # components
    centre: Tensor  # components x dimension
    factor: Tensor  # components x dimension x dimension

    def __len__(self) -> int:
        return len(self.centre)

    @property
    def dof(self) -> int:
        """Grows with the dimension, or the draws' radius would vary far more than a Gaussian's."""
        return 4 + self.centre.shape[-1]

    @cached_property
    def _whitening(self) -> Tensor:
        return inverse_root(self.factor)

    @cached_property
    def _log_height(self) -> Tensor:
        return self.log_weight - half_log_det(self.factor)

    def _each(self, function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        """A function of the points whitened by each component, `components x dimension x count`."""
        origin = self.centre[0]  # which limits the cancellation
        shift = (self._whitening @ (origin - self.centre).unsqueeze(-1)).flatten(0, 1)

        def chunk(piece: Tensor) -> Tensor:
            white = torch.addmm(shift, self._whitening.flatten(0, 1), (piece - origin).mT)
            return (self._log_height[:, None] + function(white.view(*self.centre.shape, -1))).mT

        return in_chunks(chunk, chunk_size(self.centre.numel(), points.device), points)

    def log_components(self, points: Tensor) -> Tensor:
        """Each weighted component's log density without its spikes, `count x components`."""
        return self._each(lambda white: _log_student(white, self.dof), points)

    def log_prob(self, points: Tensor) -> Tensor:
        def both(white: Tensor) -> Tensor:
            round_ = _log_student(white, self.dof) + math.log(1 - _SPIKY_SHARE)
            spiky = _log_student(white.unsqueeze(-2), _SPIKY_DOF).sum(-2) + math.log(_SPIKY_SHARE)
            return torch.logaddexp(round_, spiky)

        return self._each(both, points.flatten(0, -2)).logsumexp(-1).view(points.shape[:-1])

    def choose(self, count: int, stream: Stream) -> Tensor:
        """Components, by their weights."""
        return torch.multinomial(self.log_weight.exp(), count, True, generator=stream.generator)

    def whiten(self, component: Tensor, points: Tensor) -> Tensor:
        """Each point in the standard coordinates of its own component."""
        return _apply(self._whitening, component, points - self.centre[component])

    def colour(self, component: Tensor, white: Tensor) -> Tensor:
        """The inverse of `whiten`."""
        return self.centre[component] + _apply(self.factor, component, white)

    def sample(self, count: int, stream: Stream) -> Tensor:
        dimension, component = self.centre.shape[-1], self.choose(count, stream)
        round_ = stream.chi_squared(self.dof, count, 1) / self.dof
        spiky = stream.chi_squared(_SPIKY_DOF, count, dimension) / _SPIKY_DOF
        spread = torch.where(stream.uniform(count, 1) < _SPIKY_SHARE, spiky, round_)
        return self.colour(component, stream.normal(count, dimension) * spread.rsqrt())

    def separation(self) -> float:
        """How many nats a single component would lose, were the components far apart."""
        weight = self.log_weight.exp()
        centred, within = self.centre - weight @ self.centre, self.within_factor()
        whole = cholesky(within @ within.mT + (centred.mT * weight) @ centred)
        return float(half_log_det(whole) + weight @ self._log_height)

    def is_one_funnel(self, main: Tensor) -> bool:
        """Whether, in the `main` coordinates, every component covers the narrowest one's centre."""
        rows, centre = self.factor[:, main], self.centre[:, main]
        factor = cholesky(rows @ rows.mT)
        offset = (centre[half_log_det(factor).argmin()] - centre).unsqueeze(-1)
        return bool(
            (
                (inverse_root(factor) @ offset).square().sum((-2, -1)) < len(offset[0]) + _COVERED
            ).all()
        )

    def within_factor(self) -> Tensor:
        """The Cholesky factor of the average component's scale."""
        scales = self.factor @ self.factor.mT
        return cholesky((self.log_weight.exp()[:, None, None] * scales).sum(0))


def _apply(matrices: Tensor, which: Tensor, vectors: Tensor) -> Tensor:
    def chunk(own: Tensor, piece: Tensor) -> Tensor:
        return (matrices[own] * piece[:, None]).sum(-1)

    return in_chunks(chunk, chunk_size(matrices[0].numel(), vectors.device), which, vectors)


def _log_student(white: Tensor, dof: int) -> Tensor:
    """Of `... x dimension x count` points."""
    dimension = white.shape[-2]
    constant = math.lgamma((dof + dimension) / 2) - math.lgamma(dof / 2)
    constant -= dimension / 2 * math.log(dof * math.pi)
    return constant - (dof + dimension) / 2 * (1 + white.square().sum(-2) / dof).log()


def resolve_modes(points: Tensor, previous: Mixture | None = None) -> Mixture:
    """One component for each mode, or for each piece of a ridge.

    The components of `previous` may divide but never merge, so a mode that has been told from its
    neighbours stays so when few points are left in it.
    """
    # A rejected move leaves a repeat, which would pass for a cluster with no width.
    distinct, repeats = _distinct(points[:: math.ceil(len(points) / _MAX_POINTS)])
    if previous is None:
        parent = torch.zeros_like(repeats)
    else:
        parent = previous.log_components(distinct).argmax(-1)
    cell = partition(distinct, parent)
    share = torch.nn.functional.one_hot(cell).mT.to(points)
    factor = None if previous is None else previous.factor[parent[share.argmax(-1)]]
    shapes, mass = _maximise(distinct, share, factor), share @ repeats.to(points)
    return Mixture((mass / mass.sum()).log(), shapes.centre, shapes.factor)


def _distinct(points: Tensor) -> tuple[Tensor, Tensor]:
    """Rows are told apart by their sums, which is far quicker, and safe for continuous draws."""
    _, row, repeats = points.sum(-1).unique(return_inverse=True, return_counts=True)
    return points.new_empty(len(repeats), points.shape[-1]).index_copy(0, row, points), repeats


def fit_mixture(points: Tensor, modes: Mixture | None = None) -> Mixture:
    """From `resolve_modes`, double the components while that predicts held-out draws better.

    Neighbouring rows of `points` may be dependent; distant ones should not be.
    """
    best = mixture = modes = modes or resolve_modes(points)
    points = points[:: math.ceil(2 * len(points) / _MAX_POINTS)]
    held_out = torch.arange(len(points), device=points.device) * _BLOCKS // len(points) % 2 == 1
    train, test = points[~held_out], points[held_out]
    room = min(_MAX_SOFT_COMPONENTS, len(train) // (3 * least_points(points.shape[-1])))
    if 2 * len(mixture) > room:
        return mixture

    def score(mixture: Mixture) -> Tensor:
        return mixture.log_components(test).logsumexp(-1).mean()

    best_score, misses = score(_refine(train, mixture, steps=1)), 0
    while 2 * len(mixture) <= room and misses < 2:
        mixture = _refine(train, _maximise(train, _split(train, mixture)), _EM_STEPS)
        if (found := score(mixture)) > best_score + _LEAST_GAIN:
            best, best_score, misses = mixture, found, 0
        else:
            misses += 1
    return best if best is modes else _refine(points, best, steps=2)


def _split(points: Tensor, mixture: Mixture) -> Tensor:
    """Memberships that cut each component across its longest axis, in standardised coordinates."""
    spread = points.std(0).clamp_min(1e-300)
    scaled = mixture.factor / spread[:, None]
    axis = torch.linalg.eigh(scaled @ scaled.mT).eigenvectors[..., -1] / spread
    side = ((points - mixture.centre[:, None]) * axis[:, None]).sum(-1) > 0
    share = mixture.log_components(points).softmax(-1).mT
    return torch.cat([share * side, share * ~side])


def _refine(points: Tensor, mixture: Mixture, steps: int) -> Mixture:
    for _ in range(steps):
        mixture = _maximise(points, mixture.log_components(points).softmax(-1).mT)
    return mixture


def _maximise(points: Tensor, share: Tensor, before: Tensor | None = None) -> Mixture:
    """The M step, from memberships `components x count`, and any factors that they had before."""
    kept, dimension = share.sum(-1) > 0.5, points.shape[-1]
    share = share[kept]
    count = share.sum(-1)
    centre = share @ points / count[:, None]

    def scatter_about(own: Tensor, weight: Tensor) -> Tensor:
        centred = points - own[:, None]
        return (centred * weight[..., None]).mT @ centred

    scatter = in_chunks(scatter_about, chunk_size(points.numel(), points.device), centre, share)
    # A small component borrows a shape, its own earlier one or the average, so that it cannot
    # collapse. A large one must not: pieces of a thin ridge point different ways.
    shape = pooled = scatter.sum(0) / count.sum()
    if before is not None:
        size = torch.cholesky_solve(scatter, before[kept]).diagonal(dim1=-2, dim2=-1).mean(-1)
        size = torch.where(count > 1.5, size / (count - 1), 1.0).clamp_min(_FASTEST_SHRINKING)
        shape = size[:, None, None] * before[kept] @ before[kept].mT
    borrowed = (2 + dimension) * (count < least_points(dimension))
    covariance = (scatter + borrowed[:, None, None] * shape) / (count + borrowed)[:, None, None]
    variance, spread = covariance.diagonal(dim1=-2, dim2=-1), points.var(0, correction=0)
    variance += 1e-9 * variance + 1e-12 * pooled.diagonal() + 1e-24 * spread + 1e-300
    # Few points understate the spread of the next one.
    covariance *= (1 + (dimension + 2) / (count + borrowed))[:, None, None]
    return Mixture((count / count.sum()).log(), centre, cholesky(covariance))
