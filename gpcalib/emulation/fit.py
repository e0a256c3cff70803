"""`fit_emulator`: from the user's tables to an emulator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpcalib.data.columns import NOT_POSITIVE, Outputs, Space, name_mask, read_log
from gpcalib.data.names import Names, check_choice, check_distinct, locate
from gpcalib.data.tables import Table, TableLike
from gpcalib.emulation.curves.emulator import CurveEmulator
from gpcalib.emulation.curves.fit import fit_curves
from gpcalib.emulation.curves.reading import CurveTables, GridLike
from gpcalib.emulation.failures import refuse_codes, refuse_failures
from gpcalib.emulation.gp.estimation import Recipe, Training, estimate
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.emulation.log_scales import Labels, better_as_logs, log_spaced
from gpcalib.emulation.reading import RunTables, read_runs
from gpcalib.emulation.wrappers import Ranges
from gpcalib.kernels.separable import SeparableKernel
from gpcalib.numerics.copying import snapshot
from gpcalib.numerics.progress import progress_bar

__all__ = ["fit_emulator"]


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
    ranges: Ranges | None = None,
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
        ranges: `(low, high)` for any numeric inputs or parameters that are meant to reach further
            than these runs do. The default prior and `next_runs` then cover all of that.
        check_runs: refuse a value that would wreck the emulator, such as -999 for a failed run.
        progress: show a bar always, never, or by default once the fit proves long.
    """
    check_choice(mean, ("constant", "linear"), "mean")
    if nugget is not None and not 0 <= nugget < math.inf:
        raise ValueError(f"nugget must be a non-negative number or None, not {nugget!r}")
    is_usual = isinstance(kernel, str) and not plain
    tables, failed = read_runs(x, theta, y, grid, as_curves=is_usual and str(groups) == "auto")
    if isinstance(tables, CurveTables):
        columns, names, values = [tables.x, tables.theta, tables.grid], tables.responses, tables.y
    else:
        columns, names, values = [tables.x, tables.theta], tables.y.names, tables.y.values
    choose = log is None and is_usual
    stated = read_log(() if log is None else log, [*(n for t in columns for n in t.names), *names])
    spaces = [_space(table, None if choose else stated, check_runs) for table in columns]
    spaces[:2] = _widened(spaces[:2], ranges, stated)
    for name, low, high in zip(spaces[1].names, *spaces[1].bounds, strict=True):
        if low == high:
            raise ValueError(f"theta: column {name!r} never varies, so it cannot be calibrated")
    if isinstance(kernel, SeparableKernel):
        if kernel.num_responses != len(names) or kernel.active_dims is not None:
            raise ValueError(
                f"kernel must have y's {len(names)} responses, and any active_dims "
                "in its spatial kernel"
            )
        groups = "shared" if groups == "auto" else groups  # as one Σ⊗R says
    if stochastic is None:
        stochastic = _repeats_differ(tables.x.values, tables.theta.values, values.flatten(1))
    sharing, levels = _read_groups(groups, names), spaces[0].level_counts
    recipe = Recipe(snapshot(kernel), mean, sharing, nugget, stochastic, plain, stated, levels)
    with progress_bar("Fitting", None, progress) as bar:
        emulator = (
            fit_curves(tables, spaces, recipe, choose, check_runs, bar.update)
            if isinstance(tables, CurveTables)
            else _fit_columns(tables, spaces, recipe, choose, check_runs, bar.update)
        )
    emulator.failed = failed
    return emulator


def _fit_columns(
    tables: RunTables,
    spaces: Sequence[Space],
    recipe: Recipe,
    choose_logs: bool,
    check_runs: bool,
    on_done: Callable[[], object],
) -> FittedEmulator:
    (inputs, parameters), y = spaces, tables.y
    y.refuse((y.values <= 0) & name_mask(y.names, recipe.log, y.values), NOT_POSITIVE)
    outputs = Outputs.spanning(y.names, y.values, recipe.log)
    runs = Training(
        inputs.to_unit(tables.x.values),
        parameters.to_unit(tables.theta.values),
        outputs.to_unit(y.values),
    )
    if check_runs:
        refuse_failures(runs.x, runs.theta, y)
    if choose_logs and (better := better_as_logs(runs, y, recipe)):
        outputs = Outputs.spanning(y.names, y.values, better)
        runs = runs._replace(y=outputs.to_unit(y.values))
    fits = estimate(runs, recipe, y.names, on_done)
    return FittedEmulator(Labels(inputs, parameters, outputs), runs, recipe, fits)


def _space(table: Table, log: Sequence[str] | None, check_runs: bool) -> Space:
    """`log=None` leaves the choice of log scales to the values."""
    if check_runs:
        refuse_codes(table)
    log = log_spaced(table) if log is None else log
    table.refuse((table.values <= 0) & name_mask(table.names, log, table.values), NOT_POSITIVE)
    return Space.spanning(table).with_log(log)


def _widened(spaces: Sequence[Space], ranges: Ranges | None, log: Sequence[str]) -> list[Space]:
    """A range that reaches zero overrules a log scale that was only guessed."""
    stated = Space.stated(ranges, "ranges", spaces[0].low.device)
    numeric = [name for space in spaces for name in space.names if name not in space.levels]
    locate(stated.names, numeric, "ranges", "numeric column")
    found = []
    for space in spaces:
        low, high = space.bounds.clone()
        for name, *ends in zip(stated.names, *stated.bounds, strict=True):
            if name in space.names:
                i = space.names.index(name)
                low[i], high[i] = low[i].minimum(ends[0]), high[i].maximum(ends[1])
        kept = [n for n in space.log if n in log or low[space.names.index(n)] > 0]
        found.append(replace(space, low=low, high=high).with_log(kept))
    return found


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
