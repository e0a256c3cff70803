"""Simulator runs arranged for fitting, on their Kronecker grid where they are crossed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.emulation.base import beside
from gpcalib.kernels.means import regression_basis

__all__ = ["MAX_RUNS", "Runs", "arrange", "distinct_rows", "merge_roundings", "occurrence"]

MAX_RUNS = 5000
_MAX_CELLS = 500_000
_MAX_GAPS = 500
_MAX_GAP_SHARE = 0.15
_SIX_DIGITS = 5.01e-6  # the most that printing with %g changes a value; float32 changes it less
_NEGLIGIBLE_SHIFT = 1e-4  # of the range


class Runs(NamedTuple):
    """N cells. When crossed, `x` and `theta` hold the distinct values and x varies fastest."""

    x: Tensor
    theta: Tensor
    y: Tensor  # (batch x) N x k
    row: Tensor  # N: each cell's row in the user's table, or -1 for a gap in the grid
    crossed: bool
    mean: str
    terms: Tensor  # the regression terms that the runs can determine
    basis: Tensor  # N x p

    @property
    def dof(self) -> int:
        return self.basis.shape[0] - self.basis.shape[1]

    def basis_at(self, x: Tensor, theta: Tensor) -> Tensor:
        """h at new points, without the columns for the gaps, which are zero there."""
        if self.mean == "constant":
            return x.new_ones(1, 1)
        return regression_basis(self.mean, torch.cat(beside(x, theta), -1))[..., self.terms]

    def cells_by_run(self) -> Tensor:
        """`runs x cells` indices, padded with -1. A run is all the cells at one θ."""
        if self.crossed:
            return torch.arange(len(self.row), device=self.row.device).view(len(self.theta), -1)
        distinct, run = distinct_rows(self.theta)
        turn = occurrence(run)
        cells = run.new_full((len(distinct), int(turn.max()) + 1), -1)
        cells[run, turn] = torch.arange(len(run), device=run.device)
        return cells


def distinct_rows(values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows, and each row's position among them."""
    if values.shape[-1] == 0:
        return values[:1], values.new_zeros(len(values), dtype=torch.long)
    if len(values) < 50 * values.shape[-1]:
        return values.unique(dim=0, return_inverse=True)
    # Torch compares whole rows one pair at a time, which takes 20 times as long for a long table.
    key = values.new_zeros(len(values), dtype=torch.long)
    for column in values.mT:
        levels, level = column.unique(return_inverse=True)
        keys, key = (key * len(levels) + level).unique(return_inverse=True)
    return values.new_empty(len(keys), values.shape[-1]).index_copy(0, key, values), key


def merge_roundings(values: Tensor) -> Tensor:
    """In a column of repeated levels, values that differ only by rounding become one.

    Files that went through float32 or were printed short would otherwise uncross crossed runs.
    """
    merged = values.clone()
    for column in merged.unbind(-1):
        levels, level = column.unique(return_inverse=True)
        allowed = (_SIX_DIGITS * levels[1:].abs()).clamp_max(
            _NEGLIGIBLE_SHIFT * levels.diff().sum()
        )
        cluster = torch.nn.functional.pad(levels.diff() > allowed, (1, 0)).cumsum(0)
        members = torch.bincount(cluster)
        if 2 * len(members) <= len(column) and 1 < members.max() <= 3:
            # Any member would do, but one that is no float32 is likelier to be the original.
            position = torch.arange(len(levels), device=levels.device)
            preference = position + len(levels) * (levels != levels.float())
            best = torch.zeros_like(members).scatter_reduce(0, cluster, preference, "amax")
            column.copy_(levels[best % len(levels)][cluster[level]])
    return merged


def arrange(
    x: Tensor,
    theta: Tensor,
    y: Tensor,
    mean: str,
    levels: Sequence[int] = (),
    *,
    cross: bool = True,
) -> Runs:
    """The rows of `y` without NaN. Rows repeated exactly carry no news, and count once."""
    row = y.isfinite().all(-1).nonzero().squeeze(-1)
    row = row[occurrence(distinct_rows(torch.cat([x, theta, y], -1)[row])[1]) == 0]
    x, theta, y = x[row], theta[row], y[row]
    basis = regression_basis(mean, torch.cat([x, theta], -1))
    if mean == "linear":  # a category has no order, and so no trend
        basis[:, [1 + j for j, count in enumerate(levels) if count]] = 0
    terms = _independent_columns(basis)
    basis = basis[:, terms]

    settings, setting = distinct_rows(x)
    value = distinct_rows(theta)[1]
    # Each repeat of a stochastic run takes another line of the grid.
    repeat = occurrence(value * len(settings) + setting)
    lines, line = (value * len(row) + repeat).unique(return_inverse=True)
    cells = len(lines) * len(settings)
    gaps = cells - len(row)
    crossed = cross and len(settings) > 1 and gaps <= min(_MAX_GAPS, _MAX_GAP_SHARE * cells)
    side = max(len(lines), len(settings)) if crossed else len(row)
    if side > MAX_RUNS or len(row) > _MAX_CELLS:
        raise ValueError(
            f"y has {len(row)} rows; the limit is {MAX_RUNS}, or for crossed runs {MAX_RUNS} "
            f"values of θ by {MAX_RUNS} settings and {_MAX_CELLS} rows"
        )
    if not crossed:
        return Runs(x, theta, y, row, False, mean, terms, basis)

    cell = line * len(settings) + setting
    grid_row = row.new_full((cells,), -1).index_copy(0, cell, row)
    grid_y = y.new_zeros(cells, y.shape[-1]).index_copy(0, cell, y)
    grid_theta = theta.new_zeros(len(lines), theta.shape[-1]).index_copy(0, line, theta)
    # A regression term of its own absorbs each gap exactly, and keeps the Kronecker structure.
    grid_basis = y.new_zeros(cells, len(terms) + gaps)
    grid_basis[cell, : len(terms)] = basis
    grid_basis[grid_row < 0, len(terms) :] = torch.eye(gaps).to(y)
    return Runs(settings, grid_theta, grid_y, grid_row, True, mean, terms, grid_basis)


def occurrence(key: Tensor) -> Tensor:
    """How many earlier entries have the same key."""
    ordered, order = key.sort(stable=True)
    turn = torch.arange(len(key), device=key.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(turn).index_copy(0, order, turn)


def _independent_columns(basis: Tensor) -> Tensor:
    kept: list[int] = []
    for column in range(basis.shape[-1]):
        if torch.linalg.matrix_rank(basis[:, [*kept, column]], rtol=1e-8) > len(kept):
            kept.append(column)
    return torch.tensor(kept, device=basis.device)
