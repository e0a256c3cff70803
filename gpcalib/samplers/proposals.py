"""Metropolis proposals that take their shape from a population, and so need no gradients.

Points are `problems x particles x dimension`, and `step` is `problems x 1`, at most 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.numerics.linalg import cholesky, covariance_of, inverse_root
from gpcalib.numerics.random import Stream
from gpcalib.samplers.mixture import Mixture

__all__ = ["Proposed", "crank_nicolson", "differential_evolution", "within_mixture"]

_DOF = 8
_WHOLE_GAP_SHARE = 0.1  # of differential proposals, which try to land in another mode
_OTHER_COMPONENT_SHARE = 0.5


class Proposed(NamedTuple):
    points: Tensor
    log_correction: Tensor  # Hastings's, for the asymmetry of the proposal
    distance: Tensor  # in autocorrelation times, if accepted


def _autoregress(white: Tensor, step: Tensor, dof: int, stream: Stream) -> Proposed:
    """A preconditioned Crank–Nicolson step that is reversible for a standard Student t."""
    dimension, kept = white.shape[-1], (1 - step.square()).sqrt()
    radius = dof + white.square().sum(-1)
    scale = step * (radius / stream.chi_squared(dimension + dof, *radius.shape)).sqrt()
    white = kept[..., None] * white + scale[..., None] * stream.normal(*white.shape)
    correction = (dimension + dof) / 2 * ((dof + white.square().sum(-1)) / radius).log()
    return Proposed(white, correction, (1 - kept).expand_as(radius))


def crank_nicolson(
    points: Tensor, guides: Tensor, step: Tensor, stream: Stream, tied: Tensor | None = None
) -> Proposed:
    """Towards a fresh draw from a Student t fitted to `guides`: best for a unimodal target.

    Args:
        tied: marks the coordinates that may form thin ridges; by default all. The correlations
            of the others are shrunk, so that few guides are enough.
    """
    centre, covariance = guides.mean(-2, keepdim=True), covariance_of(guides)
    if tied is not None:
        count, dimension = guides.shape[-2:]
        whole = (tied & tied[:, None]).fill_diagonal_(True)
        covariance = covariance.where(whole, covariance * count / (count + dimension))
    covariance.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-12).add_(1e-30)
    factor = cholesky(covariance)
    moved = _autoregress((points - centre) @ inverse_root(factor).mT, step, _DOF, stream)
    return moved._replace(points=centre + moved.points @ factor.mT)


def within_mixture(
    points: Tensor, mixture: Mixture, step: Tensor, crossing: bool, stream: Stream
) -> Proposed:
    """The same step in each point's own component, for one problem's `particles x dimension`.

    With `crossing`, some points then take the same place in another component, which gives the
    modes their right weights.
    """
    before = mixture.log_components(points)
    own = stream.resample(before, 1)[:, 0]
    moved = _autoregress(mixture.whiten(own, points), step, mixture.dof, stream)
    leaves = stream.uniform(len(points)) < _OTHER_COMPONENT_SHARE * crossing
    component = torch.where(leaves, mixture.choose(len(points), stream), own)
    trial = mixture.colour(component, moved.points)
    correction = before.logsumexp(-1) - mixture.log_components(trial).logsumexp(-1)
    return Proposed(trial, correction, moved.distance)


def differential_evolution(
    points: Tensor, guides: Tensor, step: Tensor, stream: Stream
) -> Proposed:
    """Add a multiple of the gap between two guides; a whole gap carries a point to another mode."""
    count, size = guides.shape[:2]
    one = stream.integers(size, *points.shape[:2])
    other = (one + 1 + stream.integers(size - 1, *points.shape[:2])) % size
    rows = torch.arange(count, device=points.device)[:, None]
    chance = stream.uniform(*points.shape[:2])
    reach = torch.where(chance < _WHOLE_GAP_SHARE, 1.0, step * (0.4 + 0.6 * chance))
    trial = points + reach[..., None] * (guides[rows, one] - guides[rows, other])
    return Proposed(trial, torch.zeros_like(reach), reach.square())
