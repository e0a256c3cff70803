"""Cutting a cloud of draws into cells that each look Gaussian: its modes, or pieces of a ridge.

The cloud is halved again and again, and the tree is then pruned from its leaves by a penalised
likelihood. Growing it in full first matters: a row of evenly spaced modes gains nothing from any
cut but the last.
"""

import math

import torch
from torch import Tensor

from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.linalg import eye_like

__all__ = ["least_points", "partition"]

_MAX_DEPTH = 12
_LEAST_VARIANCE = 1e-14  # in a cell's correlation matrix; anything less is rounding error
_DEPENDENCE = 2.0  # Monte Carlo draws are dependent, so they overfit more than Akaike allows for


def least_points(dimension: int) -> int:
    """The fewest from which a cell's own covariance is worth estimating."""
    return 2 * dimension + 6


def partition(points: Tensor, cell: Tensor) -> Tensor:
    """A finer numbering of the cells of `count x dimension` distinct points."""
    total, dimension = points.shape
    rows = torch.arange(total, device=points.device)
    inherited = points.new_zeros(int(cell.max()) + 1)
    levels = []
    for depth in range(_MAX_DEPTH + 1):
        count = torch.bincount(cell, minlength=len(inherited))
        slot = _slots(cell, count)
        log_det, side = _examine(points[rows], cell, slot, count)
        # A cell with too few points to judge is neither better nor worse than its parent.
        score = _score(count.to(points), log_det, dimension, inherited)
        divided = (count > 1.5 * least_points(dimension)) & (depth < _MAX_DEPTH)
        levels.append((rows, cell, count * (score + (count.clamp_min(1) / total).log()), divided))
        if not divided.any():
            break
        kept = divided[cell]
        rows, cell = rows[kept], (2 * (divided.cumsum(0) - 1)[cell] + side)[kept]
        inherited = score[divided].repeat_interleave(2)
    return _prune(levels)


def _prune(levels: list[tuple[Tensor, Tensor, Tensor, Tensor]]) -> Tensor:
    """From the leaves up, a cell replaces its descendants unless they score better."""
    label, numbered = torch.zeros_like(levels[0][0]), 0
    best = levels[0][2].new_zeros(0)
    for rows, cell, own, divided in reversed(levels):
        below = torch.full_like(own, -math.inf).masked_scatter(divided, best.view(-1, 2).sum(-1))
        whole = (own >= below)[cell]
        label[rows[whole]] = numbered + cell[whole]
        best, numbered = torch.maximum(own, below), numbered + len(own)
    return label.unique(return_inverse=True)[1]


def _score(count: Tensor, log_det: Tensor, dimension: int, otherwise: Tensor | float) -> Tensor:
    """A Gaussian's mean log density on fresh points, by Akaike's small-sample criterion."""
    optimism = dimension * (dimension + 3) / 2 / (count - dimension - 2)
    score = -log_det / 2 - _DEPENDENCE * optimism
    return torch.where(count >= least_points(dimension), score, otherwise)


def _slots(cell: Tensor, count: Tensor) -> Tensor:
    """Each point's position within its cell."""
    order = cell.argsort(stable=True)
    position = torch.arange(len(cell), device=cell.device) - (count.cumsum(0) - count)[cell[order]]
    return torch.empty_like(cell).index_copy(0, order, position)


def _examine(points: Tensor, cell: Tensor, slot: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's log determinant, and each point's side of the cell's best cut.

    The cuts on trial pass through the cell's mean, across each coordinate and each principal axis.
    """
    size, dimension = count.clamp_min(1).to(points)[:, None, None], points.shape[-1]
    mean = points.new_zeros(len(count), dimension).index_add(0, cell, points) / size[:, 0]
    padded = points.new_zeros(len(count), int(count.max()), dimension)
    padded[cell, slot] = points - mean[cell]
    variance = (padded.square().sum(1, keepdim=True) / size).clamp_min(1e-300)
    standard = padded * variance.rsqrt()
    values, axes = torch.linalg.eigh(standard.mT @ standard / size)
    values = values.clamp_min(_LEAST_VARIANCE)
    white = standard @ (axes * values.rsqrt()[:, None])
    sides = torch.cat([standard, white], -1).permute(2, 0, 1) > 0

    def gain(side: Tensor) -> Tensor:
        above = white * side.unsqueeze(-1)
        number, first, second = side.sum(-1).to(size), above.sum(-2), above.mT @ white
        number = torch.stack([number, count - number]).clamp_min(1)
        second = torch.stack([second, white.mT @ white - second]) / number[..., None, None]
        first = first / number[..., None]
        covariance = second - first.unsqueeze(-1) * first.unsqueeze(-2)
        log_det = torch.linalg.slogdet(covariance + _LEAST_VARIANCE * eye_like(second))[1]
        return (number * (_score(number, log_det, dimension, 0.0) + number.log())).sum(0)

    best = in_chunks(gain, chunk_size(padded.numel(), points.device), sides).argmax(0)
    return values.log().sum(-1) + variance.log().sum((1, 2)), sides[best[cell], cell, slot]
