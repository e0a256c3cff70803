"""Adaptive Gauss–Legendre quadrature of many densities on the unit cube."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.parallel import checkpoint

__all__ = ["Panels", "integrate"]

_NEGLIGIBLE = 9.0  # nats below a problem's total
_STEEP = 12.0  # nats across one panel


class Panels(NamedTuple):
    """The boxes that tile each problem's cube, with their nodes."""

    problem: Tensor  # panels
    nodes: Tensor  # panels x nodes x dimension
    log_mass: Tensor  # panels x nodes, normalised within each problem
    lows: Tensor  # like `nodes`; with `widths`, the cell that each node stands for
    widths: Tensor

    def expectation(self, values: Tensor) -> Tensor:
        """Each problem's mean of `panels x nodes x ...` values."""
        sums = torch.einsum("pn,pn...->p...", self.log_mass.exp(), values)
        return sums.new_zeros(int(self.problem.max()) + 1, *sums.shape[1:]).index_add(
            0, self.problem, sums
        )


@cache
def _rule(order: int, dimension: int) -> tuple[Tensor, ...]:
    """Nodes and their cells on the unit cube, and the map to the two top Legendre terms."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    degrees = np.polynomial.legendre.legvander(nodes, order - 1)[:, -2:]
    index = np.indices([order] * dimension).reshape(dimension, -1).T
    tail = degrees[index].reshape(len(index), -1)
    parts = (nodes + 1) / 2, (weights.cumsum() - weights) / 2, weights / 2
    return *(torch.tensor(part[index]) for part in parts), torch.tensor(tail)


def integrate(
    log_density: Callable[[Tensor, Tensor, Tensor], Tensor],
    problems: int,
    dimension: int,
    device: torch.device,
    *,
    order: int = 8,
    splits: int = 4,
    tolerance: float = 1e-4,
    max_nodes: int = 2**20,
) -> Panels:
    """Halve every panel that is rough or could hide a peak, until none is left.

    Problems share the same hierarchy of panels, so `log_density(nodes, panel, problem)` gets the
    nodes of each distinct panel once, then which panel to evaluate for which problem. It returns
    `len(problem) x nodes`. `max_nodes` is for each problem.
    """
    unit, lows, widths, tail = (t.to(device) for t in _rule(order, dimension))
    corners = _lattice(splits, dimension, device)
    problem = torch.arange(problems, device=device).repeat_interleave(len(corners))
    corner, cells = corners.repeat(problems, 1), splits
    total = torch.full((problems,), -torch.inf, dtype=torch.float64, device=device)
    finished, used = [], 0

    while len(problem):
        checkpoint()
        used += len(problem) * len(unit)
        if used > max_nodes * problems or cells > 2**45:
            raise ConvergenceError("quadrature cannot resolve this posterior; use the sampler")
        distinct, panel = _distinct(corner)
        nodes = (distinct.unsqueeze(-2) + unit) / cells
        log_height = log_density(nodes, panel, problem).nan_to_num(-torch.inf, neginf=-torch.inf)
        log_mass = log_height + (widths / cells).log().sum(-1)
        own = log_mass.logsumexp(-1)
        running = torch.logaddexp(total, _log_sum_by(own, problem, problems))[problem]

        top = log_height.amax(-1)
        drop = top - log_height.nan_to_num(neginf=torch.inf).amin(-1)
        could_hide_peak = (drop > _STEEP) & (own + drop / 4 > running - _NEGLIGIBLE)
        roughness = ((log_mass - running[:, None]).exp() @ tail).abs().amax(-1)
        split = could_hide_peak | (roughness.square() > tolerance)

        kept = ~split
        total = torch.logaddexp(total, _log_sum_by(own[kept], problem[kept], problems))
        low = (corner[kept].unsqueeze(-2) + lows) / cells
        width = (widths / cells).expand_as(low)
        finished.append((problem[kept], nodes[panel[kept]], log_mass[kept], low, width))
        halves = _lattice(2, dimension, device)
        corner = (2 * corner[split].unsqueeze(-2) + halves).flatten(0, 1)
        problem, cells = problem[split].repeat_interleave(len(halves)), 2 * cells

    if not total.isfinite().all():
        raise ConvergenceError("the density is zero at every quadrature node")
    problem, nodes, log_mass, low, width = (torch.cat(part) for part in zip(*finished, strict=True))
    return Panels(problem, nodes, log_mass - total[problem, None], low, width)


def _lattice(side: int, dimension: int, device: torch.device) -> Tensor:
    return torch.tensor(np.indices([side] * dimension).reshape(dimension, -1).T, device=device)


def _distinct(corner: Tensor) -> tuple[Tensor, Tensor]:
    if corner.shape[-1] > 1:
        return corner.unique(dim=0, return_inverse=True)
    distinct, inverse = corner.squeeze(-1).unique(return_inverse=True)  # much the faster
    return distinct.unsqueeze(-1), inverse


def _log_sum_by(values: Tensor, group: Tensor, groups: int) -> Tensor:
    floor = values.new_full((groups,), torch.finfo(values.dtype).min)
    top = floor.scatter_reduce(0, group, values, "amax")
    return top + torch.zeros_like(top).index_add(0, group, (values - top[group]).exp()).log()
