"""Module 1 on standardised runs: groups, their hyperparameters, and their Σ."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpcalib.emulation.gp.families import Family, ProductFamily, UserFamily
from gpcalib.emulation.gp.process import Process
from gpcalib.emulation.gp.runs import Runs, arrange, distinct_rows
from gpcalib.emulation.gp.search import MAX_STORED, Search
from gpcalib.kernels.separable import SeparableKernel

__all__ = ["Group", "Recipe", "Training", "condition", "estimate"]

_LEAST_DOF = 3
_EXACT_FIT = 1e-11  # of a response's spread: rounding error
_LEAST_RESCALING = 0.25  # held-out errors may at most halve a stated sd


class Training(NamedTuple):
    """The runs on the unit scale, with NaN in `y` where a response is missing."""

    x: Tensor
    theta: Tensor
    y: Tensor


class Recipe(NamedTuple):
    """The options of `fit_emulator`."""

    kernel: str | Kernel
    mean: str
    groups: str | list[list[int]]
    nugget: float | None
    stochastic: bool
    plain: bool
    log: tuple[str, ...] = ()  # as stated
    levels: tuple[int, ...] = ()  # the inputs' `level_counts`

    def family(self, runs: Training) -> Family:
        inputs, parameters = runs.x.shape[-1], runs.theta.shape[-1]
        if isinstance(self.kernel, Kernel):
            spatial = (
                self.kernel.spatial if isinstance(self.kernel, SeparableKernel) else self.kernel
            )
            return UserFamily(spatial, inputs + parameters, runs.y.device)
        return ProductFamily(self.kernel, inputs, parameters, self.levels)

    def arrange(self, runs: Training, responses: list[int], *, cross: bool = True) -> Runs:
        cross = cross and isinstance(self.kernel, str)
        return arrange(
            runs.x, runs.theta, runs.y[:, responses], self.mean, self.levels, cross=cross
        )


class Group(NamedTuple):
    """Responses that share one R."""

    responses: list[int]
    process: Process
    sigma: Tensor
    shrinkage: float


def condition(runs: Training, recipe: Recipe, responses: list[int], raw: Tensor) -> Process:
    """The process of some responses, at known hyperparameters."""
    with torch.no_grad():
        return Process(recipe.arrange(runs, responses), recipe.family(runs), raw)


def estimate(
    runs: Training, recipe: Recipe, names: Sequence[str], on_done: Callable[[], object] = lambda: 0
) -> list[Group]:
    """Responses can share an R only if the same runs have them, so those are split first."""
    search = Search(recipe.family(runs), recipe.nugget, recipe.plain, on_done)
    stated = [list(range(len(names)))] if isinstance(recipe.groups, str) else recipe.groups
    sharing = recipe.groups if isinstance(recipe.groups, str) else "shared"
    pattern = distinct_rows(runs.y.isnan().mT)[1].tolist()
    pools = [
        [j for j in group if pattern[j] == kind]
        for group in stated
        for kind in sorted({pattern[j] for j in group})
    ]
    rows = len(distinct_rows(runs.theta)[0])
    most = len(names) if sharing != "shared" else len(pools)
    if sharing != "auto" and most * rows**2 > MAX_STORED:
        raise ValueError(f"groups: {most} groups of {rows} runs are too many to hold; share more")
    arranged = [_usable(runs, recipe, pool, names) for pool in pools]
    fits = []
    for pool, whole in zip(pools, arranged, strict=True):
        for columns, raw in _search(search, whole, sharing):
            with torch.no_grad():
                process = Process(whole._replace(y=whole.y[:, columns]), search.family, raw)
            sigma, shrinkage = _sigma(process, recipe.plain)
            fits.append(Group([pool[column] for column in columns], process, sigma, shrinkage))
    return sorted(fits, key=lambda fit: min(fit.responses))


def _usable(runs: Training, recipe: Recipe, pool: list[int], names: Sequence[str]) -> Runs:
    present = runs.y[:, pool[0]].isfinite()
    columns = torch.cat([runs.x, runs.theta], -1)[present]
    found = len(distinct_rows(columns)[0])
    terms = 1 + columns.shape[-1] * (recipe.mean == "linear")
    needed = max(terms + _LEAST_DOF, columns.shape[-1] + 2)
    if recipe.plain:
        needed = max(needed, terms + len(pool))
    if found < needed:
        raise ValueError(
            f"too few runs: y has {found} distinct runs of {names[pool[0]]!r}, "
            f"and this emulator needs at least {needed}"
        )
    return recipe.arrange(runs, pool)


def _search(search: Search, runs: Runs, sharing: str) -> list[tuple[list[int], Tensor]]:
    """Responses that the mean fits exactly say nothing about R, and join the first group."""
    misfit = runs.y - runs.basis @ torch.linalg.lstsq(runs.basis, runs.y, driver="gels").solution
    exact = misfit.abs().amax(0) < _EXACT_FIT
    exactly_fitted = exact.nonzero().flatten().tolist()
    columns = (~exact).nonzero().flatten().tolist()
    if not columns:
        return [(exactly_fitted, search.starts(runs.y)[0])]
    found = search.fit(runs._replace(y=runs.y[:, columns]), sharing)
    groups = [([columns[i] for i in group], raw) for group, raw in found]
    groups[0][0].extend(exactly_fitted)
    return groups


def _sigma(process: Process, plain: bool) -> tuple[Tensor, float]:
    """Σ and its shrinkage. Unless `plain`, each variance is corrected for optimism."""
    dof = process.runs.dof
    if plain:
        return process.scatter / dof, 0.0
    errors, variance = process.held_out()
    scores = errors / variance.sqrt().unsqueeze(-1)
    by_cell, by_run = (each[each.isfinite().all(-1)] for each in scores)
    shrinkage = _best_shrinkage(process.scatter, by_cell, dof)
    # Held-out errors raise a variance in full, but lower it only halfway on the log scale:
    # they do not test the places between runs, where a kink can hide.
    ratio = torch.cat([by_cell, by_run]).square().mean(0) * dof / process.scatter.diagonal()
    ratio = torch.maximum(ratio, ratio.sqrt()).clamp_min(_LEAST_RESCALING)
    # Akaike's final prediction error allows for the hyperparameters having seen those errors.
    fitted = min(max(1, len(process.raw) / process.size), dof / 3)
    stretch = (ratio * (dof + fitted) / (dof - fitted) / dof).sqrt()
    return process.shrunk_scatter(shrinkage) * stretch[:, None] * stretch, shrinkage


def _best_shrinkage(scatter: Tensor, scores: Tensor, dof: int) -> float:
    """The shrinkage under which the other cells best predict each cell's standardised errors.

    Leaving out a cell with errors z takes zzᵀ from the scatter, so the score is in closed form.
    """
    sd = (scatter.diagonal() / dof).sqrt()
    values, vectors = torch.linalg.eigh(scatter / sd[:, None] / sd)
    levels = torch.logspace(-4, 0, 17, dtype=sd.dtype, device=sd.device).unsqueeze(-1)
    share = (1 - levels) / (dof - 1)
    spectrum = share * values.clamp_min(0) + levels
    distance = (1 / spectrum) @ ((scores / sd) @ vectors).square().mT
    left = (1 - share * distance).clamp_min(1e-12)
    loss = spectrum.log().sum(-1) + (left.log() + distance / left).mean(-1)
    return float(levels[loss.argmin()])
