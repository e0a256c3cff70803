"""Interpolating between the points of a grid."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.spatial import Delaunay, KDTree
from torch import Tensor

from gpcalib.numerics.differences import first_order_only

__all__ = ["Mesh", "is_lattice"]

_CUBIC, _QUINTIC = 4, 6  # nodes along each axis


def is_lattice(points: Tensor) -> bool:
    """Whether some distinct points are every combination of their coordinates."""
    return math.prod(len(axis.unique()) for axis in points.mT) == len(points)


class Mesh:
    """Cubic along each axis of a lattice, and otherwise linear within Delaunay's simplices.

    Args:
        points: `count x axes`, distinct and in lexicographic order.
    """

    def __init__(self, points: Tensor) -> None:
        self.points = points
        self.axes = [axis.unique() for axis in points.mT] if is_lattice(points) else None

    def interpolate(self, table: Tensor, at: Tensor, nodes: int = _CUBIC) -> Tensor:
        """From `count x ...` values at the points to those at `batch x axes`: `batch x ...`."""
        flat = first_order_only(at, "interpolation along a curve gives").reshape(-1, at.shape[-1])
        index, weight = self._on_lattice(flat, nodes) if self.axes else self._in_simplices(flat)
        found = torch.nn.functional.embedding_bag(
            index, table.flatten(1), mode="sum", per_sample_weights=weight
        )
        return found.view(*at.shape[:-1], *table.shape[1:])

    def error(self, table: Tensor, at: Tensor) -> Tensor:
        """About how far `interpolate` is off. It is zero at the points, and off a lattice."""
        return self.interpolate(table, at, _QUINTIC) - self.interpolate(table, at)

    def _on_lattice(self, at: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
        assert self.axes is not None
        index, weight = at.new_zeros(len(at), 1, dtype=torch.long), at.new_ones(len(at), 1)
        for axis, place in zip(self.axes, at.mT.contiguous(), strict=True):
            count = min(nodes, len(axis))
            first = (torch.searchsorted(axis, place.detach()) - count // 2).clamp(
                0, len(axis) - count
            )
            own = first[:, None] + torch.arange(count, device=at.device)
            # Lagrange's polynomials.
            gaps, itself = axis[own][:, :, None] - axis[own][:, None], torch.eye(count).to(at)
            ratios = (place[:, None, None] - axis[own][:, None]) / (gaps + itself)
            share = math.prod(ratios.where(itself == 0, 1.0).unbind(-1), start=at.new_ones(()))
            index = (index[:, :, None] * len(axis) + own[:, None]).flatten(1)
            weight = (weight[:, :, None] * share[:, None]).flatten(1)
        return index, weight

    @cached_property
    def _searches(self) -> tuple[Any, Any]:
        points = self.points.cpu().numpy()
        return Delaunay(points, qhull_options="Qbb Qc Qz Q12 Qt"), KDTree(points)

    def _in_simplices(self, at: Tensor) -> tuple[Tensor, Tensor]:
        """Outside the points' hull, the nearest one stands in."""
        (simplices, tree), places = self._searches, at.detach().cpu().numpy()
        simplex = simplices.find_simplex(places)
        index, transform = simplices.simplices[simplex], simplices.transform[simplex]
        outside = (simplex < 0) | np.isnan(transform).any((1, 2))
        index[outside], transform[outside] = tree.query(places[outside])[1][:, None], 0
        matrix, origin = at.new_tensor(transform).split([at.shape[-1], 1], 1)
        weight = (matrix * (at[:, None] - origin)).sum(-1)
        weight = torch.cat([weight, 1 - weight.sum(-1, keepdim=True)], -1)
        return torch.as_tensor(index, dtype=torch.long, device=at.device), weight
