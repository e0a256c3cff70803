"""Reading the simulator's runs, as plain columns or as curves."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpcalib.data.names import check_distinct, listing
from gpcalib.data.tables import Table, TableLike, align, read_table
from gpcalib.emulation.curves.reading import (
    CurveTables,
    GridLike,
    find_curves,
    read_curves,
    with_reached_points,
)
from gpcalib.emulation.gp.runs import distinct_rows, merge_roundings

__all__ = ["RunTables", "read_runs"]

_MAX_RESPONSES = 2000


class RunTables(NamedTuple):
    x: Table
    theta: Table
    y: Table


Failed = dict[str, Tensor]
"""The columns of x and θ in the runs that gave no response at all, in the user's units."""


def read_runs(
    x: TableLike, theta: TableLike, y: TableLike, grid: GridLike | None, *, as_curves: bool
) -> tuple[RunTables | CurveTables, Failed]:
    """However they are laid out, fine curves come out as such if `as_curves`, and else as rows."""
    if grid is None:
        rows = _usable(tables := _read_rows(x, theta, y))
        if as_curves and (curves := find_curves(*rows)) is not None:
            return with_reached_points(curves), _failed(tables)
        return rows, _failed(tables)
    curves, failed = _read_gridded(x, theta, y, grid)
    is_kept = as_curves and curves.is_fine
    return with_reached_points(curves) if is_kept else _usable(curves.long()), failed


def _failed(tables: Sequence[Table]) -> Failed:
    x, theta, y = tables
    design = torch.cat([x.values.cpu(), theta.values.cpu()], -1)
    rows = design[y.values.isnan().all(-1).cpu() & design.isfinite().all(-1)]
    return dict(zip(x.names + theta.names, rows.mT, strict=True)) if len(rows) else {}


def _read_design(
    x: TableLike, theta: TableLike, y: Sequence[Table], names: Sequence[str]
) -> list[Table]:
    """x and θ, whose rows must be those of each table in `y`. `names` are all the other columns."""
    parameters = read_table(theta, "theta", "theta")
    empty = Table("x", parameters.values[:, :0], (), None)
    tables = [empty if x is None else read_table(x, "x", "x", categories=True), parameters]
    align(*tables[x is None :], *y)
    check_distinct([*tables[0].names, *parameters.names, *names], "x, theta and y together")
    if not parameters.names or not 0 < len(names) <= _MAX_RESPONSES:
        raise ValueError(f"theta needs at least one column, and y from 1 to {_MAX_RESPONSES}")
    return tables


def _read_rows(x: TableLike, theta: TableLike, y: TableLike) -> list[Table]:
    if isinstance(y, Mapping) and any(np.ndim(values) > 1 for values in y.values()):
        raise ValueError("y holds a table for a response; say where its columns lie, with grid=")
    responses = read_table(y, "y", "y")
    return [*_read_design(x, theta, [responses], responses.names), responses]


def _read_gridded(
    x: TableLike, theta: TableLike, y: TableLike, grid: GridLike
) -> tuple[CurveTables, Failed]:
    tables, names, points = read_curves(y, grid)
    design = _read_design(x, theta, tables, points.names + names)
    order = distinct_rows(points.values)[1].argsort()
    values = torch.stack([table.values[:, order] for table in tables], 1)
    has_any = values.isfinite().any(-1).double()
    design.append(Table("y", has_any / has_any, names, None))
    inputs, parameters, _ = _usable(design)
    values, device = values[has_any.any(-1)], parameters.values.device
    points = points._replace(values=points.values[order].to(device))
    columns = inputs.names + points.names
    return CurveTables(inputs, parameters, values.to(device), names, points, columns), _failed(
        design
    )


def _usable(tables: list[Table]) -> RunTables:
    """x, θ and y, less the rows with no response at all."""
    responses = tables[2]
    kept = responses.values.isfinite().any(-1)
    empty_columns = responses.values.isnan().all(0).tolist()
    if kept.any() and any(empty_columns):
        names = listing(itertools.compress(responses.names, empty_columns))
        raise ValueError(f"y: column {names} is empty (NaN) in every run; drop it")
    if kept.sum() < 2:
        raise ValueError(f"too few runs: y has {int(kept.sum())} rows with a response")
    for table in tables[:2]:
        table.require_complete(kept)
    device = next((t.values.device for t in tables if not t.values.is_cpu), kept.device)
    tables = [table.rows(kept, device) for table in tables]
    x, theta = (table._replace(values=merge_roundings(table.values)) for table in tables[:2])
    return RunTables(x, theta, tables[2])
