"""`fit_emulator`: from the user's tables to an emulator."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpcalib.data.columns import NOT_POSITIVE, Outputs, Space, name_mask, read_log
from gpcalib.data.names import Names, check_choice, check_distinct, listing, locate
from gpcalib.data.tables import Table, TableLike, align, read_table
from gpcalib.emulation.curves.emulator import CurveEmulator
from gpcalib.emulation.curves.fit import fit_curves, with_reached_points
from gpcalib.emulation.curves.reading import CurveTables, GridLike, find_curves, read_curves
from gpcalib.emulation.failures import refuse_codes, refuse_failures
from gpcalib.emulation.gp.estimation import Recipe, Training, estimate
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.emulation.gp.runs import distinct_rows, merge_roundings
from gpcalib.emulation.log_scales import Labels, better_as_logs, log_spaced
from gpcalib.kernels.separable import SeparableKernel
from gpcalib.numerics.copying import snapshot
from gpcalib.numerics.progress import progress_bar

__all__ = ["fit_emulator"]

_MAX_RESPONSES = 2000


@torch.inference_mode(False)
def fit_emulator(
    x: TableLike,
    theta: TableLike,
    y: TableLike,
    *,
    grid: GridLike | None = None,
    kernel: str | Kernel = "matern52",
    mean: str = "constant",
    groups: str | Sequence[Sequence[str]] = "auto",
    nugget: float | None = None,
    stochastic: bool | None = None,
    plain: bool = False,
    log: Names | None = None,
    check_runs: bool = True,
    progress: bool | None = None,
) -> FittedEmulator | CurveEmulator:
    """Fit Gaussian processes to simulator runs (Module 1). No random numbers are used.

    Args:
        x: the controllable inputs of each run, or `None` if there are none. A column of words, or
            of pandas's category type, is a category.
        theta: the calibration parameters of each run.
        y: the responses, with NaN where a run failed or lacks one.
        grid: for curves or fields, the values of 1 to 3 inputs along them, by name: each point's
            coordinates, or the axes of a lattice. `y` then maps each response to a table of
            `runs x points`, with NaN after a run stopped. A long table of the same curves gives the
            same `CurveEmulator`. A coarse grid, or any `groups`, `plain` or kernel of your own,
            gives one Gaussian process over all the columns instead.
        kernel: `"matern52"`, `"rbf"` (Eq. 3), or a GPyTorch kernel over `[x, θ]` scaled to the
            unit cube: one with one output, or a `SeparableKernel` of all the responses. The kernel
            is copied, and the copy's parameters are fitted. Σ is always estimated afresh.
        mean: `"constant"` or `"linear"`.
        groups: which responses share an R: `"auto"` (by evidence), `"shared"`, `"separate"`, or
            lists of names. Responses missing from different runs never share one.
        nugget: the ratio of white variance to the process's. It is estimated by default.
        stochastic: whether the nugget is simulation noise, which calibration can ignore, or real
            variation too rough to emulate. By default it is noise only if repeated runs differ.
        plain: maximise Eq. 4 with no priors, shrinkage or correction of the variance. With
            `kernel="rbf"` and `groups="shared"` that is the paper's emulator.
        log: the inputs, parameters and responses to fit on a log scale; `[]` for none. By default
            they are the inputs and parameters whose runs were spread on a log scale, and the
            responses that span decades and are fitted better so. With `plain` or a kernel of your
            own, the default is none. All values still go in and come out in your units.
        check_runs: refuse a value that would wreck the emulator, such as -999 for a failed run.
        progress: show a bar always, never, or by default once the fit proves long.
    """
    check_choice(mean, ("constant", "linear"), "mean")
    if nugget is not None and not 0 <= nugget < math.inf:
        raise ValueError(f"nugget must be a non-negative number or None, not {nugget!r}")
    may_expand = (
        isinstance(kernel, str) and isinstance(groups, str) and groups == "auto" and not plain
    )
    if grid is None:
        inputs, parameters, responses = _read_runs(x, theta, y)
        curves = find_curves(inputs, parameters, responses) if may_expand else None
    else:
        curves = _read_gridded(x, theta, y, grid)
        if not (may_expand and curves.is_fine):
            (inputs, parameters, responses), curves = _usable(curves.long()), None
    if curves is not None:
        curves = with_reached_points(curves)
    columns = [inputs, parameters] if curves is None else [curves.x, curves.theta, curves.grid]
    names = responses.names if curves is None else curves.responses
    choose = log is None and not plain and isinstance(kernel, str)
    stated = read_log(() if log is None else log, [*(n for t in columns for n in t.names), *names])
    spaces = [_space(table, None if choose else stated, check_runs) for table in columns]
    input_space, space = spaces[:2]
    for name, low, high in zip(space.names, space.low, space.high, strict=True):
        if low == high:
            raise ValueError(f"theta: column {name!r} never varies, so it cannot be calibrated")
    recipe = Recipe(
        snapshot(kernel), mean, "auto", nugget, False, plain, stated, input_space.level_counts
    )
    if curves is not None:
        stochastic = (
            _repeats_differ(curves.x.values, curves.theta.values, curves.y.flatten(1))
            if stochastic is None
            else stochastic
        )
        recipe, three = recipe._replace(stochastic=stochastic), (input_space, space, spaces[2])
        with progress_bar("Fitting", None, progress) as bar:
            return fit_curves(
                curves, three, recipe, choose_logs=choose, check_runs=check_runs, on_done=bar.update
            )
    responses.refuse(
        (responses.values <= 0) & name_mask(names, stated, responses.values), NOT_POSITIVE
    )
    outputs = Outputs.spanning(responses.names, responses.values, stated)
    runs = Training(
        input_space.to_unit(inputs.values),
        space.to_unit(parameters.values),
        outputs.to_unit(responses.values),
    )
    if check_runs:
        refuse_failures(runs.x, runs.theta, responses)
    if isinstance(kernel, SeparableKernel):
        if kernel.num_responses != len(responses.names) or kernel.active_dims is not None:
            raise ValueError(
                f"kernel must have y's {len(responses.names)} responses, and any active_dims "
                "in its spatial kernel"
            )
        groups = "shared" if groups == "auto" else groups  # as one Σ⊗R says
    stochastic = _repeats_differ(*runs) if stochastic is None else stochastic
    sharing = _read_groups(groups, responses.names)
    recipe = recipe._replace(groups=sharing, stochastic=stochastic)
    with progress_bar("Fitting", None, progress) as bar:
        if choose and (better := better_as_logs(runs, responses, recipe)):
            outputs = Outputs.spanning(responses.names, responses.values, better)
            runs = runs._replace(y=outputs.to_unit(responses.values))
        fits = estimate(runs, recipe, responses.names, bar.update)
    return FittedEmulator(Labels(input_space, space, outputs), runs, recipe, fits)


def _space(table: Table, log: Sequence[str] | None, check_runs: bool) -> Space:
    """`log=None` leaves the choice of log scales to the values."""
    if check_runs:
        refuse_codes(table)
    log = log_spaced(table) if log is None else log
    table.refuse((table.values <= 0) & name_mask(table.names, log, table.values), NOT_POSITIVE)
    return Space.spanning(table).with_log(log)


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


def _read_runs(x: TableLike, theta: TableLike, y: TableLike) -> list[Table]:
    if isinstance(y, Mapping) and any(np.ndim(values) > 1 for values in y.values()):
        raise ValueError("y holds a table for a response; say where its columns lie, with grid=")
    responses = read_table(y, "y", "y")
    return _usable([*_read_design(x, theta, [responses], responses.names), responses])


def _read_gridded(x: TableLike, theta: TableLike, y: TableLike, grid: GridLike) -> CurveTables:
    tables, names, points = read_curves(y, grid)
    design = _read_design(x, theta, tables, points.names + names)
    order = distinct_rows(points.values)[1].argsort()
    values = torch.stack([table.values[:, order] for table in tables], 1)
    has_any = values.isfinite().any(-1).double()
    inputs, parameters, _ = _usable([*design, Table("y", has_any / has_any, names, None)])
    values, device = values[has_any.any(-1)], parameters.values.device
    points = points._replace(values=points.values[order].to(device))
    return CurveTables(
        inputs, parameters, values.to(device), names, points, inputs.names + points.names
    )


def _usable(tables: list[Table]) -> list[Table]:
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
    return [*(t._replace(values=merge_roundings(t.values)) for t in tables[:2]), tables[2]]


def _read_groups(
    groups: str | Sequence[Sequence[str]], names: Sequence[str]
) -> str | list[list[int]]:
    if isinstance(groups, str):
        check_choice(groups, ("auto", "shared", "separate"), "groups")
        return groups
    stated = [locate(group, names, "groups", "response") for group in groups]
    listed = [j for group in stated for j in group]
    check_distinct([names[j] for j in listed], "groups")
    return stated + [[j] for j in range(len(names)) if j not in listed]


def _repeats_differ(x: Tensor, theta: Tensor, y: Tensor) -> bool:
    distinct, point = distinct_rows(torch.cat([x, theta], -1))
    if len(distinct) == len(y):
        return False
    first = y.new_empty(len(distinct), y.shape[-1]).index_copy(0, point, y)
    return bool(((y - first[point]).abs() > 1e-6 * y.nan_to_num().std(0)).any())
