"""The test suite of Loeppky, Welch and Williams (2007): one input, one parameter, one response."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from gpcalib.diagnostics.similarity import project
from gpcalib.kernels.correlation import correlation
from gpcalib.numerics.linalg import psd_root
from gpcalib.numerics.random import Stream, resolve_seed, substream

__all__ = ["Cell", "SuiteProblem", "suite_cells", "suite_problem"]

_SIDE = 26
_SIMULATOR_VARIANCE, _DISCREPANCY_VARIANCE = 20.0, 5.0
_TRUE_COLUMN, _SITE_SPACING = 12, 5
_TREND_TO_DRAW = 3.0  # ratio of sds in θ's main effect, where it has a regression component
_CPU = torch.device("cpu")


class Cell(NamedTuple):
    """One combination of the four factors.

    Attributes:
        roughness: β in exp(−β (x − x')² − β (θ − θ')²): 0.5 is simple and 2 is complex.
        interaction: shares of (x, θ, xθ) are (0.5, 0.25, 0.25) with it, and (0.6, 0.4, 0) without.
        regression: whether a linear trend dominates θ's main effect.
        angle: between δ and the simulator's curves, in degrees.
    """

    roughness: float = 0.5
    interaction: bool = False
    regression: bool = False
    angle: float = 0.0


def suite_cells() -> list[Cell]:
    """All 32."""
    levels = (0.5, 2.0), (False, True), (False, True), (0.0, 30.0, 60.0, 90.0)
    return [Cell(*each) for each in itertools.product(*levels)]


@dataclass(frozen=True, eq=False)
class SuiteProblem:
    """One realisation. Variances are taken over the grid, about the mean, dividing by the count.

    Attributes:
        grid: the 26 levels of both x and θ.
        curves: η, with one row for each x and one column for each θ.
        delta, reality: δ and η(·, 0.48) + δ on the grid.
        runs: columns `x`, `theta` and `y`, on a maximin Latin hypercube of 26 runs.
        experiments: columns `x` and `y`, at six sites, twice each.
    """

    grid: Tensor
    curves: Tensor
    delta: Tensor
    reality: Tensor
    runs: pd.DataFrame
    experiments: pd.DataFrame
    truth: float = _TRUE_COLUMN / (_SIDE - 1)


def suite_problem(
    cell: Cell,
    *,
    noise_variance: float = 0.1,
    discrepancy_roughness: float = 0.5,
    seed: int | None = 0,
) -> SuiteProblem:
    """Draw a realisation. Cells share their random numbers for a seed, so they differ by factor."""
    if not 0 <= cell.angle <= 90:
        raise ValueError(f"angle must lie between 0 and 90 degrees, not {cell.angle!r}")
    if not (cell.roughness > 0 and discrepancy_roughness > 0 and noise_variance >= 0):
        raise ValueError("roughness must be positive, and noise_variance non-negative")
    seed = resolve_seed(seed)
    stream, grid = Stream(seed, _CPU), torch.arange(_SIDE, dtype=torch.float64) / (_SIDE - 1)
    root = _root(grid, cell.roughness)
    curves = _reweighted(root @ stream.normal(_SIDE, _SIDE) @ root, grid, cell)
    delta = _turned(_root(grid, discrepancy_roughness) @ stream.normal(_SIDE), curves, cell.angle)
    reality = curves[:, _TRUE_COLUMN] + delta

    rows, columns = torch.arange(_SIDE), _maximin(substream(seed, 0))
    runs = {"x": grid, "theta": grid[columns], "y": curves[rows, columns]}
    sites = rows[::_SITE_SPACING].repeat_interleave(2)
    measured = {
        "x": grid[sites],
        "y": reality[sites] + noise_variance**0.5 * stream.normal(len(sites)),
    }
    return SuiteProblem(grid, curves, delta, reality, _frame(runs), _frame(measured))


def _frame(columns: dict[str, Tensor]) -> pd.DataFrame:
    return pd.DataFrame({name: column.numpy() for name, column in columns.items()})


def _root(grid: Tensor, roughness: float) -> Tensor:
    """An eigenvalue root needs nothing added to the diagonal, which would roughen the draws."""
    points = grid.unsqueeze(-1)
    return psd_root(correlation("rbf", points, points, grid.new_tensor([(2 * roughness) ** -0.5])))


def _scaled(effect: Tensor, variance: float) -> Tensor:
    return effect * (variance / effect.var(correction=0)).sqrt()


def _reweighted(draw: Tensor, grid: Tensor, cell: Cell) -> Tensor:
    """Split by ANOVA, and give each effect its share of the variance."""
    draw = draw - draw.mean()
    of_x, of_theta = draw.mean(1, keepdim=True), draw.mean(0)
    of_both = draw - of_x - of_theta
    if cell.regression:
        trend = _scaled(grid - 0.5, _TREND_TO_DRAW**2)
        of_theta = _scaled(of_theta, 1) + trend * (of_theta @ trend).sign()
    shares = (0.5, 0.25, 0.25) if cell.interaction else (0.6, 0.4, 0.0)
    of_x, of_theta, of_both = (
        _scaled(effect, share * _SIMULATOR_VARIANCE)
        for effect, share in zip((of_x, of_theta, of_both), shares, strict=True)
    )
    return of_x + of_theta + of_both


def _turned(delta: Tensor, curves: Tensor, angle: float) -> Tensor:
    """w Pδ + (1 − w)(I − P)δ, with the slides' weight w."""
    inside = project(curves, delta)
    outside = delta - inside
    along = outside.norm() * math.cos(math.radians(angle))
    weight = along / (inside.norm() * math.sin(math.radians(angle)) + along)
    return _scaled(weight * inside + (1 - weight) * outside, _DISCREPANCY_VARIANCE)


@lru_cache(maxsize=256)
def _maximin(seed: int) -> Tensor:
    """θ's level for each level of x, by exchanges under Morris and Mitchell's criterion."""
    levels = torch.arange(_SIDE)
    design = Stream(seed, _CPU).uniform(_SIDE).argsort()
    one, other = torch.triu_indices(_SIDE, _SIDE, 1)
    swaps = levels.repeat(len(one) + 1, 1)  # the first changes nothing
    swaps[1:].scatter_(1, torch.stack([one, other], 1), torch.stack([other, one], 1))
    while True:
        rivals = design[swaps]
        squared = (one - other).square() + (rivals[:, one] - rivals[:, other]).square()
        crowding = squared.double().pow(-8).sum(-1)
        if crowding.min() >= crowding[0] * (1 - 1e-9):
            return design
        design = rivals[crowding.argmin()]
