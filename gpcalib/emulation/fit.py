"""`fit_emulator`: from the user's tables to an emulator."""

import itertools
import math
from collections.abc import Sequence

import torch
from gpytorch.kernels import Kernel

from gpcalib.data.columns import NOT_POSITIVE, Outputs, Space, name_mask, read_log
from gpcalib.data.names import Names, check_choice, check_distinct, listing, locate
from gpcalib.data.tables import Table, TableLike, align, read_table
from gpcalib.emulation.failures import refuse_codes, refuse_failures
from gpcalib.emulation.gp.estimation import Recipe, Training, estimate
from gpcalib.emulation.gp.fitted import FittedEmulator, Labels
from gpcalib.emulation.gp.runs import distinct_rows, merge_roundings
from gpcalib.emulation.log_scales import better_as_logs, log_spaced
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
    kernel: str | Kernel = "matern52",
    mean: str = "constant",
    groups: str | Sequence[Sequence[str]] = "auto",
    nugget: float | None = None,
    stochastic: bool | None = None,
    plain: bool = False,
    log: Names | None = None,
    check_runs: bool = True,
    progress: bool | None = None,
) -> FittedEmulator:
    """Fit Gaussian processes to simulator runs (Module 1). No random numbers are used.

    Args:
        x: the controllable inputs of each run, or `None` if there are none.
        theta: the calibration parameters of each run.
        y: the responses, with NaN where a run failed or lacks one.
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
    inputs, parameters, responses = _read_runs(x, theta, y)
    if check_runs:
        refuse_codes(inputs)
        refuse_codes(parameters)
    choose = log is None and not plain and isinstance(kernel, str)
    stated = read_log(() if log is None else log, inputs.names + parameters.names + responses.names)
    for table in (inputs, parameters, responses):
        logged = name_mask(table.names, stated, table.values)
        table.refuse((table.values <= 0) & logged, NOT_POSITIVE)
    input_space, space = (
        Space.spanning(table.names, table.values).with_log(log_spaced(table) if choose else stated)
        for table in (inputs, parameters)
    )
    for name, low, high in zip(space.names, space.low, space.high, strict=True):
        if low == high:
            raise ValueError(f"theta: column {name!r} never varies, so it cannot be calibrated")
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
    stochastic = _repeats_differ(runs) if stochastic is None else stochastic
    sharing = _read_groups(groups, responses.names)
    recipe = Recipe(snapshot(kernel), mean, sharing, nugget, stochastic, plain, stated)
    with progress_bar("Fitting", None, progress) as bar:
        if choose and (better := better_as_logs(runs, responses, recipe)):
            outputs = Outputs.spanning(responses.names, responses.values, better)
            runs = runs._replace(y=outputs.to_unit(responses.values))
        fits = estimate(runs, recipe, responses.names, bar.update)
    return FittedEmulator(Labels(input_space, space, outputs), runs, recipe, fits)


def _read_runs(x: TableLike, theta: TableLike, y: TableLike) -> list[Table]:
    """The three tables, less the rows with no response at all."""
    parameters, responses = read_table(theta, "theta", "theta"), read_table(y, "y", "y")
    empty = Table("x", responses.values[:, :0], (), None)
    tables = [empty if x is None else read_table(x, "x", "x"), parameters, responses]
    align(*tables[x is None :])
    check_distinct([name for table in tables for name in table.names], "x, theta and y together")
    if not parameters.names or not 0 < len(responses.names) <= _MAX_RESPONSES:
        raise ValueError(f"theta needs at least one column, and y from 1 to {_MAX_RESPONSES}")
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


def _repeats_differ(runs: Training) -> bool:
    distinct, point = distinct_rows(torch.cat([runs.x, runs.theta], -1))
    first = runs.y.new_empty(len(distinct), runs.y.shape[-1]).index_copy(0, point, runs.y)
    return bool(((runs.y - first[point]).abs() > 1e-6).any())
