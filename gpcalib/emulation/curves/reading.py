"""Curves as users hold them: a table for each response beside a `grid`, or one long table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.names import check_distinct, listing
from gpcalib.data.tables import Table, read_grid_values, read_table
from gpcalib.emulation.curves.mesh import is_lattice
from gpcalib.emulation.gp.runs import distinct_rows, merge_roundings

__all__ = ["CurveTables", "GridLike", "find_curves", "read_curves", "with_reached_points"]

GridLike: TypeAlias = Mapping[str, Any] | pd.DataFrame

MAX_POINTS, _MAX_AXES, _MAX_VALUES = 100_000, 3, 40_000_000
_LONG_AXIS, _SHORT_AXIS = 24, 8  # levels; with fewer, a Gaussian process interpolates better
_MANY_POINTS = 2000  # from which scattered points are a mesh
_LEAST_RUNS = 4  # that must reach a point
_LEAST_FILLED = 0.25  # of the runs × points


class CurveTables(NamedTuple):
    """One row of `x`, `theta` and `y` for each run, in the user's units."""

    x: Table  # the inputs that are not the grid's
    theta: Table
    y: Tensor  # runs x m x points
    responses: tuple[str, ...]
    grid: Table  # in lexicographic order
    inputs: tuple[str, ...]  # the names of x and the grid, in the emulator's order

    @property
    def is_fine(self) -> bool:
        """Whether the points lie close enough to interpolate between them."""
        levels = sorted(len(axis.unique()) for axis in self.grid.values.mT)
        if not is_lattice(self.grid.values):
            return len(self.grid.values) > _MANY_POINTS
        is_long = levels[-1] >= _LONG_AXIS and levels[0] >= _SHORT_AXIS
        return is_long or len(self.grid.values) > _MANY_POINTS

    def label(self, response: int, point: int) -> str:
        place = zip(self.grid.names, self.grid.values[point].tolist(), strict=True)
        return f"{self.responses[response]} at " + ", ".join(f"{n}={v:g}" for n, v in place)

    def long(self) -> list[Table]:
        """x, θ and y with one row for each point of each run."""
        runs, points = len(self.y), len(self.grid.values)
        x, theta = (t.values.repeat_interleave(points, 0) for t in (self.x, self.theta))
        x = torch.cat([x, self.grid.values.repeat(runs, 1)], -1)
        labels = None if self.theta.labels is None else self.theta.labels.repeat(points)
        return [
            self.x._replace(values=x, names=self.inputs, labels=labels),
            self.theta._replace(values=theta, labels=labels),
            Table("y", self.y.mT.flatten(0, 1), self.responses, labels),
        ]


def read_curves(y: Any, grid: GridLike) -> tuple[list[Table], tuple[str, ...], Table]:
    """Each response's `runs x points` table, their names, and the grid's points in that order."""
    if not isinstance(grid, Mapping | pd.DataFrame) or not 0 < len(axes := dict(grid)) <= _MAX_AXES:
        raise ValueError(f"grid must map the names of 1 to {_MAX_AXES} inputs to their values")
    if not isinstance(y, Mapping):
        y = {"y0": y}
    names = tuple(map(str, y))
    if not names or sum(math.prod(np.shape(each)) for each in y.values()) > _MAX_VALUES:
        raise ValueError(f"y must hold at least one response, and at most {_MAX_VALUES} values")
    tables = [
        read_grid_values(each, f"y[{n!r}]") for n, each in zip(names, y.values(), strict=True)
    ]
    shapes = [tuple(np.shape(each)[1:]) for each in y.values()]
    points = _points(axes, shapes[0], names[0])
    for name, shape in zip(names, shapes, strict=True):
        if shape != shapes[0]:
            raise ValueError(
                f"y[{name!r}] has {_size(shape)} points, but y[{names[0]!r}] has "
                f"{_size(shapes[0])}; all the responses must share the grid"
            )
    return tables, names, points


def _size(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "no"


def _points(axes: dict[Any, Any], shape: tuple[int, ...], response: str) -> Table:
    """From each point's coordinates, or from the axes of a lattice whose last varies fastest."""
    tables = [read_table({name: np.ravel(v)}, "grid", "") for name, v in axes.items()]
    for table in tables:
        table.require_complete(torch.ones(len(table.values), dtype=torch.bool))
    values, count = [table.values[:, 0] for table in tables], math.prod(shape)
    lengths, names = tuple(map(len, values)), tuple(map(str, axes))
    check_distinct(names, "grid")
    if count > MAX_POINTS:
        raise ValueError(
            f"y[{response!r}] has {count} points in each run; the limit is {MAX_POINTS}"
        )
    if set(lengths) == {count}:
        points = torch.stack(values, -1)
    elif shape in (lengths, (math.prod(lengths),)):
        points = torch.cartesian_prod(*values)
    else:
        raise ValueError(
            f"grid has {_size(lengths)} values of {listing(names)}, but y[{response!r}] has "
            f"{_size(shape)} points in each run. Give y one row for each run, and no other columns"
        )
    distinct, which = distinct_rows(points)
    if len(distinct) < count:
        repeated = distinct[which.bincount().argmax()].tolist()
        raise ValueError(
            f"grid has the point {dict(zip(names, repeated, strict=True))} more than once"
        )
    for name, axis in zip(names, points.mT, strict=True):
        if axis.min() == axis.max():
            raise ValueError(f"grid: {name!r} never varies; leave it out")
    return Table("grid", merge_roundings(points), names, None)


def with_reached_points(tables: CurveTables) -> CurveTables:
    """Without the ends of the grid that hardly any run reaches."""
    grid = tables.grid.values
    reached = tables.y.isfinite().sum(0) >= min(_LEAST_RUNS, len(tables.y))
    inside = grid[reached.all(0)]
    kept = (
        ((grid >= inside.amin(0)) & (grid <= inside.amax(0))).all(-1)
        if len(inside) > 1
        else reached.any(0)
    )
    for response, point in (~reached & kept).nonzero()[:1].tolist():
        raise ValueError(
            f"y has fewer than {_LEAST_RUNS} runs of {tables.label(response, point)!r}; "
            "leave that point out of the grid"
        )
    if kept.all():
        return tables
    return tables._replace(y=tables.y[..., kept], grid=tables.grid._replace(values=grid[kept]))


def find_curves(x: Table, theta: Table, y: Table) -> CurveTables | None:
    """A long table's curves, if its runs share many values of some inputs."""
    rows, run = len(x.values), distinct_rows(theta.values)[1]
    levels = [len(column.unique()) for column in x.values.mT]
    # Along an axis, the same θ meets most of the levels.
    shared = [
        j
        for j, column in enumerate(x.values.mT)
        if x.names[j] not in x.levels
        and _SHORT_AXIS <= levels[j] <= rows / 2
        and len(distinct_rows(torch.stack([run.to(column), column], -1))[0])
        >= _LEAST_FILLED * levels[j] * (int(run.max()) + 1)
    ]
    axes = sorted(sorted(shared, key=lambda j: (-levels[j], x.names[j]))[:_MAX_AXES])
    if not axes:
        return None
    others = [j for j in range(len(x.names)) if j not in axes]
    points, point = distinct_rows(x.values[:, axes])
    runs, run = distinct_rows(torch.cat([x.values[:, others], theta.values], -1))
    cell = run * len(points) + point
    # Repeated cells are a stochastic simulator's, whose scatter the ordinary emulator learns.
    if rows < _LEAST_FILLED * len(runs) * len(points) or len(points) > MAX_POINTS:
        return None
    if len(cell.unique()) < len(
        distinct_rows(torch.cat([cell[:, None], y.values.nan_to_num()], -1))[0]
    ):
        return None
    curves = y.values.new_full((len(runs), len(y.names), len(points)), torch.nan)
    curves[run, :, point] = y.values
    first = run.new_zeros(len(runs)).scatter_reduce(
        0, run, torch.arange(rows).to(run), "amin", include_self=False
    )
    labels = None if y.labels is None else y.labels[first.cpu().numpy()]
    found = CurveTables(
        x._replace(
            values=runs[:, : len(others)], names=tuple(x.names[j] for j in others), labels=labels
        ),
        theta._replace(values=runs[:, len(others) :], labels=labels),
        curves,
        y.names,
        Table("x", points, tuple(x.names[j] for j in axes), None),
        x.names,
    )
    return found if found.is_fine else None
