"""Condensing many readings to estimates of the noise-free values at a few knots.

If every curve that the model could give follows from its values at the knots, those estimates and
their covariance hold all that the readings say about θ and δ. What is left over shows the noise.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.local_scale import MANY_RESPONSES
from gpcalib.model.logs.autoregression import Regression, Series
from gpcalib.model.logs.knots import (
    DISCREPANCY_ERROR,
    LONG,
    MOST_KNOTS,
    Family,
    Knots,
    Pool,
    candidates_among,
    find_knots,
)
from gpcalib.model.logs.survey import best_fits, draws_near, noise_shape, slopes_at_best
from gpcalib.model.measurements import Tables
from gpcalib.numerics.batching import select

__all__ = ["Condensed", "LearnedNoise", "condense"]

MAX_READINGS = 2_000_000
_MOST_KEPT = 5000  # values in the condensed tables, whose covariance is stored whole
_NEAR_ERROR, _FAR_ERROR = 3e-4, 1e-2  # of a curve's distance from the best fit
_WIDE_ERROR = 0.03  # of δ's sd
_UNSEEN = 0.1  # noise sds in all, for a curve's error at every reading together
_DRAWS, _CHECKED, _SLACK, _ATTEMPTS = 96, 12, 10, 3


class LearnedNoise(NamedTuple):
    """One response's, in the user's units. Its variance is `constant`² + (`proportion` × y)²."""

    response: int
    readings: int
    constant: float
    proportion: float
    correlated_share: float
    along: int | None  # the input
    lengthscale: float


class Condensed(NamedTuple):
    tables: Tables
    noise: list[LearnedNoise]


class _Part(NamedTuple):
    readings: Tensor  # the knots, by their numbers among the readings
    values: Tensor  # in the user's units, like the covariance
    covariance: Tensor
    noise: list[LearnedNoise]


@torch.no_grad()
def condense(model: CalibrationModel, tables: Tables) -> Condensed | None:
    """`None` where nothing is long, or the user has said how the errors are correlated."""
    if model.has_stated_correlation or tables.noise_covariance is not None:
        return None
    row, response = tables.y.isfinite().nonzero().mT
    if len(row) > MAX_READINGS:
        raise ValueError(f"y has {len(row)} values, and the limit is {MAX_READINGS}")
    setting, known = distinct_rows(tables.x)[1][row], tables.noise_sd[row, response].isfinite()
    known |= model.noise.is_fixed[response]
    pool = 2 * response + known
    is_long = torch.bincount((pool * len(row) + setting).unique() // len(row)) > LONG
    pools = [pool == number for number in is_long.nonzero()[:, 0]]
    for rest in (~is_long[pool] & known, ~is_long[pool] & ~known):
        # Columns share their noise only if they are points of a curve.
        if len(response[rest].unique()) > MANY_RESPONSES and model.local.along_curve is not None:
            pools.append(rest)
    left, parts = torch.ones_like(known), []
    for members in pools:
        if part := _condense_pool(model, tables, row[members], response[members]):
            parts.append(part._replace(readings=members.nonzero()[part.readings, 0]))
            left &= ~members
    if not parts:
        return None
    kept = torch.cat([*(part.readings for part in parts), left.nonzero()[:, 0]])
    if len(kept) > _MOST_KEPT:
        raise ValueError(
            f"y has {int(left.sum())} values beside its long logs, and the limit is about "
            f"{_MOST_KEPT}; give the means of its repeats, with their noise_sd"
        )
    row, response, count = row[kept], response[kept], len(kept) - int(left.sum())
    y, sd = (tables.y.new_full((len(kept), tables.y.shape[-1]), math.nan) for _ in range(2))
    each = torch.arange(len(kept), device=kept.device), response
    y[each] = torch.cat([*(part.values for part in parts), tables.y[row, response][count:]])
    sd[each] = tables.noise_sd[row, response].where(each[0] >= count, math.nan)
    blank = y.new_zeros(len(kept) - count, len(kept) - count)
    covariance = torch.block_diag(*(part.covariance for part in parts), blank)
    noise = [own for part in parts for own in part.noise]
    return Condensed(Tables(tables.x[row], y, sd, covariance), noise)


def _condense_pool(
    model: CalibrationModel, tables: Tables, row: Tensor, response: Tensor
) -> _Part | None:
    emulator, is_wide = model.emulator, bool((response != response[0]).any())
    series = (
        Series.unordered(len(row), row.device)
        if is_wide
        else Series.of(tables.x[row], emulator.input_space)
    )
    row, response = row[series.order], response[series.order]
    pool = Pool(model, emulator.input_space.to_unit(tables.x[row]), response)
    origin, unit = emulator.centre[response], emulator.scale[response]
    y, every = (tables.y[row, response] - origin) / unit, torch.arange(len(row), device=row.device)
    fixed = model.noise.sd.typical.where(model.noise.is_fixed, math.nan)
    stated = tables.noise_sd[row, response]
    stated = stated.where(stated.isfinite(), fixed[response]) / unit
    is_stated = bool(stated.isfinite().all())

    candidates = candidates_among(every)
    fits = best_fits(pool, y, stated if is_stated else None, candidates)
    centre = pool.means(select(fits, slice(1)), every)[:, 0].nan_to_num(0, 0, 0)
    constant, proportion = stated, 0.0
    if not is_stated:
        constant, proportion = noise_shape(
            series.innovations(y - centre), centre + origin / unit, unit
        )
    weight = 1 / constant.hypot(proportion * (centre + origin / unit))
    knots = _knots(pool, fits, centre, weight, candidates, is_wide)
    if knots is None:
        return None

    regression = Regression(series, knots.basis, (y - centre) * weight)
    slopes = slopes_at_best(pool, fits) * weight[:, None]
    correlation = regression.correlation(Regression(series, slopes, (y - centre) * weight))
    shift, covariance, variance = regression.solve(correlation)
    if is_stated:  # as it stands, unless the readings wander, and by more than that
        variance = max(1.0, variance) if correlation.share else 1.0
    variance = max(variance, 1e-12)
    at, sd = knots.rows, (unit / weight)[knots.rows]
    noise = [
        LearnedNoise(
            j,
            int((response == j).sum()),
            float((constant * unit)[response == j].square().mean() * variance) ** 0.5,
            proportion * variance**0.5,
            correlation.share,
            series.along if correlation.share else None,
            correlation.lengthscale,
        )
        for j in response.unique().tolist()
    ]
    values = (origin + unit * centre)[at] + sd * shift
    return _Part(series.order[at], values, variance * covariance * sd[:, None] * sd, noise)


def _knots(
    pool: Pool,
    fits: dict[str, Tensor],
    centre: Tensor,
    weight: Tensor,
    candidates: Tensor,
    is_wide: bool,
) -> Knots | None:
    """Tried on fresh curves at every reading, and sought again with more of both if they fail."""
    every, draws = torch.arange(len(centre), device=centre.device), _DRAWS
    most, absolute = min(MOST_KNOTS, len(centre) // 2), _UNSEEN / len(centre) ** 0.5
    of_discrepancy = DISCREPANCY_ERROR
    if (
        is_wide
    ):  # each column has errors of its own, from the emulator and δ, which hide smaller ones
        sd = pool.emulator_sd(select(fits, slice(1)), candidates) * weight[candidates]
        absolute, of_discrepancy = max(absolute, float(sd.square().mean().sqrt())), _WIDE_ERROR
    for attempt in range(_ATTEMPTS):
        values, is_near = draws_near(pool.model, fits, draws, 2 * attempt, is_wide)
        relative = torch.where(is_near, _NEAR_ERROR, _FAR_ERROR)
        family = Family(pool, values, centre, weight, relative, absolute, of_discrepancy)
        if (knots := find_knots([family], candidates, most)) is None:
            return None
        fresh = select(
            draws_near(pool.model, fits, _CHECKED, 2 * attempt + 1, is_wide)[0], slice(_CHECKED)
        )
        trial = family._replace(values=fresh, relative=relative[:_CHECKED])
        curves = trial.curves(every)
        errors = ((curves - knots.basis @ curves[knots.rows]) / trial.allowed(curves)).square()
        if errors.mean(0).quantile(0.75) < _SLACK**2:
            return knots
        worst = errors.sum(-1).topk(min(len(every), 1024)).indices[::8]
        candidates, draws = torch.cat([candidates, worst]).unique(), 3 * draws
    return None
