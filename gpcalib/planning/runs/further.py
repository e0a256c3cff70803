"""`next_runs`: where to run the simulator next."""

import warnings
from collections.abc import Callable

import pandas as pd
import torch
from botorch.optim import optimize_acqf_discrete
from torch import Tensor

from gpcalib.data.columns import frame_of, name_mask
from gpcalib.data.names import Names, check_count
from gpcalib.data.tables import TableLike
from gpcalib.numerics.parallel import LIBRARY_LOCK
from gpcalib.numerics.progress import progress_bar
from gpcalib.numerics.random import Stream, sobol, substream
from gpcalib.planning.knowledge import ModelOrPosterior
from gpcalib.planning.runs.acquisition import RunAcquisition

__all__ = ["ENOUGH", "next_runs", "propose"]

ENOUGH = 0.05
"""The emulator's share of θ's variance, below which further runs would not help."""

_MOST_RUNS = 1000
_NEAR, _SPREAD = 192, 16


@torch.inference_mode(False)
def next_runs(
    model: ModelOrPosterior,
    count: int,
    *,
    x: TableLike = None,
    responses: Names | None = None,
    pending: TableLike = None,
    crossed_with: TableLike = None,
    seed: int | None = 0,
    progress: bool | None = None,
) -> pd.DataFrame:
    """The runs that would most reduce what the emulator adds to the uncertainty in θ, best first.

    They lie within the simulated ranges and any constraint, and away from the runs that were NaN in
    the table given to `fit_emulator`. For curves, the grid's inputs are left out. The table's
    `attrs["emulator_share"]` is about the most of θ's variance that runs could still remove. If
    that is under 5%, a warning says that more would not help.

    Args:
        model: a `Posterior`; or before any measurement, a `CalibrationModel`.
        x, responses: an experiment that is still to be made, which the runs should serve too. `x`
            may be a list as in `select_measurements`. With a model, the default is every response
            over the inputs' ranges.
        pending: runs that have been started, with the inputs and parameters.
        crossed_with: a table of some inputs, if one run gives all its rows at once. Each of the
            `count` runs then has a row for every one of those.
    """
    count = check_count(count, "count", 1, _MOST_RUNS)
    acquisition = RunAcquisition(model, x, responses, crossed_with=crossed_with, seed=seed)
    space = acquisition.space
    if pending is not None and len(pending):
        acquisition.set_X_pending(space.settings(pending, "pending").unique(dim=0))
    if (share := acquisition.share) < ENOUGH:
        warnings.warn(
            f"more runs would not help: they could remove at most {share:.1%} of the variance "
            "of the parameters. What is left comes from the noise and the discrepancy",
            stacklevel=3,
        )
    with progress_bar("Choosing runs", count, progress) as bar:
        table = propose(acquisition, count, bar.update)
    if crossed_with is not None:
        whole = acquisition.whole
        points = torch.cat(acquisition.points(space.settings(table)), -1)
        table = frame_of(whole.as_given(points), whole.names, whole.levels)
    table.attrs["emulator_share"] = share
    return table


def propose(acquisition: RunAcquisition, count: int, on_run: Callable[[], object]) -> pd.DataFrame:
    """One at a time, each with those before it pending."""
    space = acquisition.space
    before = acquisition.X_pending
    chosen = space.low.new_empty(0, len(space)) if before is None else before
    for number in range(count):
        choices = _choices(acquisition, substream(acquisition.seed, number))
        with LIBRARY_LOCK:
            best, _ = optimize_acqf_discrete(acquisition, 1, choices)
        acquisition.set_X_pending(chosen := torch.cat([chosen, best]))
        on_run()
    return frame_of(chosen[-count:], space.names, space.levels)


def _choices(acquisition: RunAcquisition, seed: int) -> Tensor:
    """Plausible θ at the measured settings, and a few points from anywhere.

    Following the gradient from these does worse. It finds far runs that tell much only if the
    emulator's length scales are right.
    """
    space, whole, (theta, doubts) = acquisition.space, acquisition.whole, acquisition.stakes
    stream = Stream(seed, space.low.device)
    burdened = stream.resample(acquisition.burden.log1p().clamp_min(1e-300).log(), _NEAR // 2)
    theta = torch.cat([theta[burdened], acquisition.knowledge.draw(_NEAR // 2, seed)["theta"]])
    x = doubts[0].x[stream.integers(len(doubts[0].x), _NEAR)]
    near = torch.cat([x, acquisition.model.parameter_space.to_unit(theta)], -1)
    near = near[:, name_mask(whole.names, space.names, x)]
    unit = torch.cat([near, sobol(_SPREAD, len(space), seed).to(near)]).clamp(0, 1)
    return space.as_given(unit * (space.high > space.low))
