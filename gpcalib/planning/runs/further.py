"""`next_runs`: where to run the simulator next."""

import warnings
from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.columns import Space, frame_of, name_mask
from gpcalib.data.names import Names, check_count
from gpcalib.data.tables import TableLike
from gpcalib.numerics.progress import progress_bar
from gpcalib.numerics.random import Stream, sobol, substream
from gpcalib.planning.climbing import climb
from gpcalib.planning.knowledge import ModelOrPosterior
from gpcalib.planning.runs.acquisition import RunAcquisition

__all__ = ["ENOUGH", "next_runs", "propose"]

ENOUGH = 0.05
"""The emulator's share of θ's variance, below which further runs would not help."""

_MOST_RUNS = 1000
_NEAR, _SPREAD, _RESTARTS, _ITERATIONS = 192, 64, 3, 12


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
    `attrs["emulator_share"]` is roughly the share of θ's variance that runs could still remove. If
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
            f"more runs would not help: they could remove only about {share:.1%} of the variance "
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
        tried = _starts(acquisition, space, substream(acquisition.seed, number)).unsqueeze(-2)
        with torch.no_grad():
            value, best = acquisition(space.from_unit(tried)).topk(_RESTARTS)
        unit = tried[best[0]]
        if value[0] > 0:
            found, reached = climb(acquisition, space, tried[best], _ITERATIONS, float(value[0]))
            unit = found if reached > value[0] else unit
        chosen = torch.cat([chosen, space.as_given(unit)])
        acquisition.set_X_pending(chosen)
        on_run()
    return frame_of(chosen[-count:], space.names, space.levels)


def _starts(acquisition: RunAcquisition, space: Space, seed: int) -> Tensor:
    """On the unit scale: plausible θ at the measured settings, and some points from anywhere."""
    stream, (theta, doubts) = Stream(seed, space.low.device), acquisition.stakes
    x = doubts[0].x[stream.integers(len(doubts[0].x), _NEAR)]
    drawn = theta[stream.resample(acquisition.burden.log1p().clamp_min(1e-300).log(), _NEAR)]
    whole = acquisition.whole
    x = whole.from_unit(torch.cat([x, torch.zeros_like(drawn)], -1))[:, : x.shape[-1]]
    near = space.to_unit(torch.cat([x, drawn], -1)[:, name_mask(whole.names, space.names, x)])
    spread = sobol(_SPREAD, len(space), seed).to(near)
    return torch.cat([near, spread]).clamp(0, 1) * (space.high > space.low)
