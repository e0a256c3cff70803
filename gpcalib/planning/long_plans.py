"""A plan with very many settings, as estimates at a few knots: what `calibrate` will make of it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.logs.autoregression import Correlation, Regression, Series
from gpcalib.model.logs.condensing import LearnedNoise
from gpcalib.model.logs.knots import MOST_KNOTS, Family, Pool, candidates_among, find_knots
from gpcalib.model.priors import Values
from gpcalib.numerics.batching import select

__all__ = ["DRAWS", "CondensedPlan", "condense_plan"]

DRAWS = 192
# Data are simulated at the knots too, so their errors only misjudge the noise there.
_RELATIVE_ERROR, _LEAST_ERROR = 3e-3, 1e-9
_ROUGH_ERROR = 0.012  # of δ's sd, where the usual error needs too many knots, as in two inputs


class CondensedPlan(NamedTuple):
    settings: Tensor
    covariances: dict[int, Tensor]  # by response: of its estimates, for readings of unit variance


@torch.no_grad()
def condense_plan(
    model: CalibrationModel,
    x: Tensor,
    responses: Sequence[int],
    values: Values,
    learned: Sequence[LearnedNoise],
) -> CondensedPlan | None:
    """Noise is independent, unless earlier logs have shown how a response's wanders.

    Args:
        x: every planned row, in the user's units.
        values: draws of the unknowns.
    """
    series = Series.of(x, model.emulator.input_space)
    x = model.emulator.input_space.to_unit(x[series.order])
    every, families = torch.arange(len(x), device=x.device), []
    relative = torch.full_like(values["theta"][:, 0], _RELATIVE_ERROR)
    for j in responses:
        pool = Pool(model, x, torch.full_like(every, j))
        centre = pool.means(select(values, slice(1)), every)[:, 0].nan_to_num(0, 0, 0)
        families.append(
            Family(pool, values, centre, torch.ones_like(centre), relative, _LEAST_ERROR)
        )
    search = candidates_among(every), min(MOST_KNOTS, len(x) // 2)
    rougher = [
        each._replace(relative=2 * relative, of_discrepancy=_ROUGH_ERROR) for each in families
    ]
    if (knots := find_knots(families, *search) or find_knots(rougher, *search)) is None:
        return None
    regression = Regression(series, knots.basis, families[0].centre)
    covariances = dict.fromkeys(responses, regression.solve(Correlation())[1])
    for noise in learned:
        if noise.correlated_share and noise.along == series.along:
            correlation = Correlation(noise.correlated_share, noise.lengthscale)
            covariances[noise.response] = regression.solve(correlation)[1]
    return CondensedPlan(x[knots.rows], covariances)
