"""`run_and_calibrate`: design, run, fit, calibrate and add runs, for a Python function."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from gpcalib.calibration.calibrate import calibrate
from gpcalib.calibration.posterior import Posterior
from gpcalib.data.display import Tabular
from gpcalib.data.names import Names, check_count, listing
from gpcalib.data.tables import TableLike
from gpcalib.emulation.curves.reading import GridLike
from gpcalib.emulation.gp.runs import MAX_RUNS
from gpcalib.emulation.wrappers import Ranges
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.numerics.errors import ConvergenceError
from gpcalib.numerics.progress import progress_bar
from gpcalib.numerics.random import resolve_seed, substream
from gpcalib.planning.runs.acquisition import RunAcquisition
from gpcalib.planning.runs.dispatch import Job, make_runs
from gpcalib.planning.runs.first import design_runs, stated_space
from gpcalib.planning.runs.further import ENOUGH, propose
from gpcalib.planning.runs.journal import Journal
from gpcalib.planning.runs.study import Study

__all__ = ["Campaign", "run_and_calibrate"]

_FIRST_PER_COLUMN, _FEWEST = 4, 10
_GROWTH, _LEAST_BATCH = 0.25, 4
_ROUND_ESS = 200
_BELIEFS = "prior", "discrepancy", "noise_sd", "constraint", "terms"


@dataclass(frozen=True, repr=False, eq=False)
class Campaign(Tabular):
    """The result of `run_and_calibrate`.

    Attributes:
        runs: each one's inputs, parameters and responses (but for curves), and its `error` if it
            failed.
        shares: the emulator's share of θ's variance after each round, by the runs so far.
        converged: whether the loop stopped because the emulator had ceased to matter.
    """

    posterior: Posterior
    runs: pd.DataFrame
    shares: pd.Series
    converged: bool

    @property
    def failures(self) -> pd.DataFrame:
        return self.runs[self.runs["error"].notna()].dropna(axis=1, how="all")

    def to_frame(self) -> pd.DataFrame:
        """The posterior's summary."""
        return self.posterior.summary()

    def _caption(self) -> str:
        errors, share = self.runs["error"].dropna(), self.shares.iloc[-1]
        words = f"After {len(self.runs)} runs, " + (
            "the emulator no longer matters"
            if self.converged
            else f"the budget is spent. More could remove up to {share:.0%} of the variance"
        )
        return words + (
            f". {len(errors)} failed, first with {errors.iloc[0]}" if len(errors) else ""
        )


@torch.inference_mode(False)
def run_and_calibrate(
    simulator: Callable[[np.ndarray, np.ndarray], Any],
    x: TableLike,
    y: TableLike = None,
    *,
    inputs: Ranges | None = None,
    parameters: Ranges,
    responses: Sequence[str],
    runs: int,
    path: str | os.PathLike[str] | None = None,
    grid: GridLike | None = None,
    log: Names = (),
    first: int | None = None,
    batch: int | None = None,
    tolerance: float = ENOUGH,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
    **beliefs: Any,
) -> Campaign:
    """Calibrate a slow Python function with as few runs of it as will do.

    It makes a first design, and then fits, calibrates and adds the `next_runs` in rounds. It stops
    at the budget, or once the emulator's share of θ's variance is below `tolerance` in two rounds.

    Args:
        simulator: `f(x, theta)` takes one run as two 1-D NumPy arrays. It returns a number for each
            response, in order or by name. A run has failed if it raises, or gives only NaN or
            a code such as -999.
        x, y: the measurements, as in `calibrate`.
        inputs, parameters, responses, log: as in `as_emulator`.
        runs: the most to make, failed ones and any that are already in `path` included.
        path: a file in which each run is saved as it ends. The same call resumes from it.
        grid: as in `fit_emulator`, if each response is a curve. Leave its inputs out of `inputs`.
        first, batch: how many runs to begin with, and to add in each round. By default four for
            each column, and then a quarter more at a time. Make `batch` the number of workers.
        executor: makes the runs; by default this thread does, one by one.
        beliefs: `prior`, `discrepancy`, `noise_sd`, `constraint` and `terms`, as in
            `CalibrationModel`. An unstated prior covers the parameter's whole range.
    """
    if not callable(simulator):
        raise TypeError(f"simulator must be a function f(x, theta), not {type(simulator).__name__}")
    if unknown := beliefs.keys() - _BELIEFS:
        raise TypeError(f"run_and_calibrate takes no {listing(unknown)}")
    if not (isinstance(tolerance, Real) and 0 <= tolerance < 1):
        raise ValueError(f"tolerance must be from 0 to below 1, not {tolerance!r}")
    names = (responses,) if isinstance(responses, str) else tuple(map(str, responses))
    log = (log,) if isinstance(log, str) else tuple(map(str, log))
    spread = [name for name in log if name not in (*names, *(() if grid is None else grid))]
    space, seed = stated_space(inputs, parameters, spread), resolve_seed(seed)
    study = Study(space, len(space) - len(parameters), names, grid, log, beliefs)
    study.check_measurements(x, y)
    runs = check_count(runs, "runs", _FEWEST, MAX_RUNS)
    usual = max(_FEWEST, _FIRST_PER_COLUMN * max(len(space), *space.level_counts, 0))
    first = check_count(min(runs, usual) if first is None else first, "first", _FEWEST // 2, runs)
    batch = None if batch is None else check_count(batch, "batch", 1, runs)
    journal = Journal(path, study.header)
    if journal.unfinished and len(journal.points) > runs:
        raise ValueError(f"runs is {runs}, but path has already planned {len(journal.points)}")
    job = Job(simulator, study.inputs, names, math.prod(map(len, study.axes.values())))
    design = partial(design_runs, inputs=inputs, parameters=parameters, log=spread)
    design = partial(design, constraint=study.feasible if beliefs.get("constraint") else None)

    def plan(table: pd.DataFrame) -> None:
        journal.write(planned=space.settings(table).tolist())

    def next_round() -> CalibrationModel | None:
        """Make the runs that are planned, and plan more. The model, once no more are wanted."""
        make_runs(job, journal, executor, bar.update)
        count = len(journal.points)
        if count and not journal.values:
            reason = journal.errors[0]
            journal.write(retry=True)  # once the function has been mended
            hint = ". A category comes as its position in its list, so use int(x[i])"
            raise ValueError(
                f"simulator failed in every run, first with {reason}{hint * bool(space.levels)}"
            )
        if len(journal.values) < max(first, _FEWEST) // 2 and count + 1 < runs:
            plan(design(runs=min(first, runs - count), seed=seed + count))
            return None
        model, own = study.model(journal), substream(seed, count)
        options: dict[str, Any] = {"crossed_with": study.crossing(model), "seed": own}
        try:
            rough = calibrate(model, x, y, ess=_ROUND_ESS, seed=own, progress=False)
            acquisition = RunAcquisition(rough, **options)
        except ConvergenceError:  # a poor emulator can make a posterior of many modes
            acquisition = RunAcquisition(model, x, **options)
        journal.write(runs=count, share=acquisition.share)
        if _has_converged(journal, tolerance) or count >= runs:
            return model
        more = min(runs - count, batch or max(_LEAST_BATCH, math.ceil(_GROWTH * count)))
        plan(propose(acquisition, more, lambda: None))
        return None

    done = len(journal.points) - len(journal.unfinished)
    try:
        with progress_bar("Runs", max(runs, done), progress, initial=done) as bar:
            while (model := next_round()) is None:
                pass
        posterior = calibrate(model, x, y, seed=seed, progress=progress)
    except BaseException as error:
        if journal.values:
            vars(error)["runs"] = study.table(journal)
            error.add_note("The runs so far are in this error's attribute `runs`.")
        if path is not None and journal.unfinished:
            error.add_note("Make the same call again to go on.")
        raise
    shares = pd.Series(journal.shares, name="share").rename_axis("runs")
    return Campaign(posterior, study.table(journal), shares, _has_converged(journal, tolerance))


def _has_converged(journal: Journal, tolerance: float) -> bool:
    """One round could be fooled by an emulator that trusts itself too much."""
    latest = [*journal.shares.values()][-2:]
    return len(latest) == 2 and max(latest) < tolerance
