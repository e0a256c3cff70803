"""`design_runs`: where to run the simulator first."""

from collections.abc import Callable, Mapping

import pandas as pd
import torch
from scipy.stats import qmc
from torch import Tensor

from gpcalib.data.columns import Space, frame_of, name_mask, read_log
from gpcalib.data.names import Names, check_count, check_distinct
from gpcalib.data.tables import TableLike, is_named
from gpcalib.emulation.gp.runs import MAX_RUNS
from gpcalib.emulation.wrappers import Ranges
from gpcalib.numerics.random import resolve_seed, sobol

__all__ = ["Constraint", "design_runs", "meets", "stated_space"]

Constraint = Callable[[Mapping[str, Tensor]], Tensor]

_MOST_IMPROVED = 500  # runs; more fill the space well enough as they fall
_TRIED, _MOST_TRIED = 200, 2**18  # points for each run, under a constraint; and in all


def design_runs(
    *,
    inputs: Ranges | None = None,
    parameters: Ranges,
    runs: int,
    log: Names = (),
    constraint: Constraint | None = None,
    crossed_with: TableLike = None,
    seed: int | None = 0,
) -> pd.DataFrame:
    """A table of first runs for the simulator, with the inputs' columns and then the parameters'.

    It is a Latin hypercube, which SciPy makes as even as it can, and it reaches both ends of every
    range. Under a constraint it is the first of Sobol's points that meet it.

    Args:
        inputs, parameters: each one's `(low, high)`, or for a category the list of its labels.
        runs: how many. Ten for each column is usual, or four if `next_runs` will add more.
        log: the columns to spread on a log scale.
        constraint: maps `{name: tensor}` to a Boolean tensor that says which runs are possible.
        crossed_with: a table of further inputs. Every run is repeated at each of its rows, which
            suits a simulator that gives many settings at once.
    """
    space, seed = stated_space(inputs, parameters, log), resolve_seed(seed)
    runs = check_count(runs, "runs", 2, MAX_RUNS)
    if constraint is None:
        improve = "random-cd" if runs <= _MOST_IMPROVED else None
        cube = qmc.LatinHypercube(len(space), scramble=False, optimization=improve, seed=seed)
        unit = torch.tensor(cube.random(runs))
        stretched = (runs * unit - 0.5).round() / (runs - 1)
        unit = unit.where(name_mask(space.names, list(space.levels), unit), stretched)
    else:
        unit = sobol(min(_TRIED * runs, _MOST_TRIED), len(space), seed)
        unit = unit[met := meets(constraint, space.names, space.from_unit(unit))][:runs]
        if len(unit) < runs:
            raise ValueError(f"constraint holds for only {met.double().mean():.2%} of the ranges")
    table = frame_of(space.as_given(unit), space.names, space.levels)
    if crossed_with is None:
        return table
    if not is_named(crossed_with):
        raise TypeError("crossed_with must name its columns, as a DataFrame or a mapping does")
    settings = pd.DataFrame(crossed_with).rename(columns=str)
    check_distinct([*settings, *space.names], "crossed_with, inputs and parameters together")
    if settings.empty or settings.isna().any(axis=None):
        raise ValueError("crossed_with must have at least one row, and no empty cell")
    return table.merge(settings, how="cross")[[*settings, *table]]


def stated_space(inputs: Ranges | None, parameters: Ranges, log: Names) -> Space:
    """Of the columns `[x, θ]`."""
    device = torch.device("cpu")
    x, theta = (
        Space.stated(inputs, "inputs", device),
        Space.stated(parameters, "parameters", device),
    )
    if not len(theta):
        raise ValueError("parameters must have at least one name")
    check_distinct(names := x.names + theta.names, "inputs and parameters together")
    return x.joined(theta, names).with_log(read_log(log, names))


def meets(constraint: Constraint, names: tuple[str, ...], points: Tensor) -> Tensor:
    met = constraint(dict(zip(names, points.unbind(-1), strict=True)))
    if not isinstance(met, Tensor) or met.dtype != torch.bool or met.shape != points.shape[:-1]:
        raise ValueError("constraint must return a Boolean tensor shaped like each column")
    return met
