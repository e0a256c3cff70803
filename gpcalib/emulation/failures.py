"""Finding values that would wreck an emulator, such as a code for a run that failed.

A long tail must not be mistaken for one. So a suspect, which is a round number among precise ones
or lies beyond a gap that the column's own tail cannot explain, is refused only if an emulator of
the other runs, on the scale that suits them best, is sure that it should be something else.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpcalib.data.columns import Outputs
from gpcalib.data.tables import Table
from gpcalib.emulation.gp.estimation import Recipe, Training, estimate
from gpcalib.emulation.gp.runs import distinct_rows

__all__ = ["refuse_codes", "refuse_failures"]

_REMEDY = (
    "If it marks a failed run, make it NaN. If it is real, fit a transform of the response, such "
    "as its logarithm, or pass check_runs=False"
)
_LEAST_ROWS = 8
_MOST_FAILED = 0.45  # share of the rows
_TAIL = 10  # spacings that measure how long a tail is
_UNLIKELY, _IMPLAUSIBLE = 1e-2, 1e-6  # chances that a Pareto tail leaves such a gap
_LONG_TAIL = 0.5  # Hill's index from which the variance is infinite
_MOST_EXAMINED = 6  # suspects; each costs two small fits
_PILOT_ROWS = 150
_SURE = 5.0  # sds
_GOOD_EMULATOR = 0.3  # held-out error over the spread
_REGIME_SHARE = 0.12  # of the rows; a smaller corner of one round value is taken to have failed
_SWITCH, _ABSURD = 10, 1000  # ranges of the other values; for a round value, and for any others
_OVERFLOW = 1e150  # its square is not a float
_INTEGER_LIMITS = {2.0**bits - less for bits in (15, 16, 31, 32, 63, 64) for less in (0, 1)}
_LEAST_SURPRISE = 0.25  # a suspect that lies nearer a linear trend than this is not worth a fit
_ROUND_SHARE = 0.25  # in a column with more round values than this, roundness is no evidence
_SEPARATED = 0.95  # the area under the ROC curve at which rows count as one region of the inputs


class _Suspect(NamedTuple):
    rows: np.ndarray  # a mask
    round: bool
    chance: float  # of so wide a gap between these and the other values


def refuse_codes(table: Table) -> None:
    """In x or θ, where nothing predicts a value, only the classic codes can be recognised."""
    for column, values in enumerate(table.values.cpu().numpy().T):
        for suspect in _suspects(values):
            if suspect.chance < _UNLIKELY and _is_code(values[suspect.rows]).all():
                problem = "which looks like a code for a missing value; drop those rows"
                _refuse(table, column, suspect.rows, problem + ", or pass check_runs=False")


def refuse_failures(x: Tensor, theta: Tensor, y: Table) -> None:
    """`x` and `theta` are on the unit scale."""
    y.refuse(y.values.abs() > _OVERFLOW, f"too large to compute with. {_REMEDY}")
    points, setting = torch.cat([x, theta], -1).cpu().numpy(), distinct_rows(x)[1].cpu().numpy()
    ranked = []
    for column, values in enumerate(y.values.cpu().numpy().T):
        suspects = _suspects(values)
        far = [each.rows for each in suspects if each.chance < _UNLIKELY**2]
        for suspect in suspects:
            others = np.isfinite(values) & ~np.any([suspect.rows, *far], 0)
            # What every run gives at a setting, such as a starting value, is no failure.
            shared = np.bincount(setting[suspect.rows]).max() > 1
            if shared and not np.isin(setting[suspect.rows], setting[others]).any():
                continue
            ranked.append(
                (_linear_surprise(points, values, suspect.rows, others), column, suspect, others)
            )
    ranked.sort(key=lambda each: (each[2].chance >= _UNLIKELY, not each[2].round, -each[0]))
    for surprise, column, suspect, others in ranked[:_MOST_EXAMINED]:
        if surprise > _LEAST_SURPRISE or suspect.chance < _UNLIKELY:
            expected = _expected(x, theta, y.values[:, column].cpu().numpy(), suspect, others)
            if expected is not None:
                problem = f"but the other runs lead one to expect about {expected:.3g}. {_REMEDY}"
                _refuse(y, column, suspect.rows, problem)


def _refuse(table: Table, column: int, rows: np.ndarray, problem: str) -> None:
    bad = torch.zeros_like(table.values, dtype=torch.bool)
    bad[torch.from_numpy(rows), column] = True
    table.refuse(bad, problem if rows.sum() == 1 else f"like {rows.sum() - 1} more, {problem}")


def _is_code(values: np.ndarray) -> np.ndarray:
    def one(size: float) -> bool:
        nines = f"{size:.6g}".split("e")[0].replace(".", "").rstrip("0")
        return size >= 1e20 or size in _INTEGER_LIMITS or (size >= 99 and set(nines) == {"9"})

    return np.array([one(abs(float(value))) for value in values])


def _is_round(values: np.ndarray) -> np.ndarray:
    """With at most two significant digits."""
    scaled = values / 10 ** np.floor(np.log10(np.abs(values) + (values == 0)) - 1)
    return np.abs(scaled - scaled.round()) < 1e-9


def _suspects(values: np.ndarray) -> list[_Suspect]:
    levels, repeats = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(levels) < _LEAST_ROWS:
        return []
    precise, most = _is_round(levels).mean() < _ROUND_SHARE, _MOST_FAILED * repeats.sum()

    def stands_out(chosen: np.ndarray) -> bool:
        return bool((_is_code(chosen) | (precise & _is_round(chosen))).all())

    found, ends = [], set()
    for sign in (1, -1):
        ordered = (sign * levels)[::-sign]
        counts = np.flatnonzero(repeats[::-sign].cumsum() <= most)[: max(1, len(levels) // 5)] + 1
        chances = [_gap_chance(ordered, count) for count in counts]
        least = min(chances, default=1.0)
        for count, chance in zip(counts, chances, strict=True):
            chosen = sign * ordered[:count]
            if chance == least < _UNLIKELY / count or (count == 1 and stands_out(chosen)):
                found.append(_Suspect(np.isin(values, chosen), stands_out(chosen), chance * count))
                ends |= set(chosen)
    # A code can also lie among the real values.
    for value in {0.0, -1.0, -99.0, 999.0, -999.0, 9999.0, -9999.0} & set(levels) - ends:
        if precise and (values == value).sum() <= most:
            found.append(_Suspect(values == value, True, 1.0))
    return found


def _gap_chance(descending: np.ndarray, count: int) -> float:
    """That a Pareto tail like the one below leaves so wide a gap under its `count` largest values.

    Its spacings on a log scale, each times its rank, are independent and exponential (Rényi).
    """
    rest = descending[count:]
    tail = min(_TAIL, len(rest) // 2)
    origin = rest[min(len(rest) - 1, max(len(rest) * 3 // 4, tail + 1))]
    spacings = -np.diff(np.log(descending[count - 1 : count + tail + 1] - origin))
    typical = (spacings[1:] * np.arange(1, tail + 1)).mean()
    return float((1 + spacings[0] / (typical * tail + 1e-300)) ** -tail)


def _spread(values: np.ndarray) -> float:
    return float(np.subtract(*np.quantile(np.unique(values), [0.84, 0.16]))) / 2


def _linear_surprise(
    points: np.ndarray, values: np.ndarray, rows: np.ndarray, others: np.ndarray
) -> float:
    """How far a plane through the other runs misses the suspects, in spreads: a cheap ranking."""
    basis = np.c_[np.ones(len(points)), points]
    body = np.clip(values[others], *np.quantile(values[others], [0.1, 0.9]))
    predicted = basis[rows] @ np.linalg.lstsq(basis[others], body)[0]
    predicted = predicted.clip(values[others].min(), values[others].max())
    return float(np.median(np.abs(predicted - values[rows]))) / _spread(values[others])


def _expected(
    x: Tensor, theta: Tensor, values: np.ndarray, suspect: _Suspect, others: np.ndarray
) -> float | None:
    """What the first suspect should have been, or `None` if the suspects may be real."""
    rows = np.flatnonzero(suspect.rows)[:_PILOT_ROWS]
    body, found, points = values[others], values[rows], torch.cat([x, theta], -1).cpu().numpy()
    if others.sum() < points.shape[-1] + _LEAST_ROWS // 2 + 1:
        return float(np.median(body)) if suspect.chance < _IMPLAUSIBLE else None
    gap = np.maximum(found - body.max(), body.min() - found).max() / np.ptp(body)
    # A region of its own is a regime, such as a reaction that never starts, unless it is absurd.
    regime = (
        gap < _SWITCH and suspect.rows.mean() > _REGIME_SHARE if suspect.round else gap < _ABSURD
    )
    if regime and len(rows) > 1 and _contiguous(points, suspect.rows, others):
        return None
    (low, middle, high), error = _predict(x, theta, values, others, rows)
    if _is_code(found).all() and suspect.round and suspect.chance < _UNLIKELY:
        return float(middle[0])
    # A response that is clamped at a round value is predicted to lie at it, or beyond it.
    low, middle, high = (
        part.clip(min(body.min(), found.min()), max(body.max(), found.max()))
        for part in (low, middle, high)
    )
    wrong = (found < low) | (found > high)
    harmful = wrong & (np.abs(found - middle) > _spread(body) / 2)
    # The peak of a long tail lies where the other runs are already at their highest.
    outward = np.sign(found[0] - np.median(body))
    top = np.sort(outward * (body - np.median(body)))[::-1]
    tail = max(2, min(_TAIL, len(top) // 4), len(top) // 6)
    reaches = top[tail] > 0 and top[0] > 2.5 * _spread(body)
    if gap > 0 and reaches and np.log(top[:tail] / top[tail]).mean() > _LONG_TAIL:
        harmful &= outward * (middle - np.median(body)) < top[tail]
    convincing = suspect.round or suspect.chance < _IMPLAUSIBLE or error < _GOOD_EMULATOR
    most = harmful.mean() >= 0.5 or (harmful.any() and wrong.mean() >= 0.9)
    return float(middle[0]) if convincing and most else None


def _contiguous(points: np.ndarray, rows: np.ndarray, others: np.ndarray) -> bool:
    """Whether a plane nearly separates the rows from the others."""
    known = rows | others
    basis = np.c_[np.ones(known.sum()), points[known]]
    score = basis @ np.linalg.lstsq(basis, rows[known].astype(float))[0]
    if rows.sum() <= points.shape[-1] / 2:
        return False
    return bool((score[rows[known], None] > score[others[known]][:1000]).mean() > _SEPARATED)


def _predict(
    x: Tensor, theta: Tensor, values: np.ndarray, others: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, float]:
    """The bounds and middle of the prediction at `rows`, and the held-out error over the spread.

    They come from the plain scale or a logarithmic one, whichever has the greater evidence.
    """
    kept = np.flatnonzero(others)
    distance = (torch.cat([x, theta], -1)[kept] - 0.5).square().sum(-1).argsort().cpu().numpy()
    kept = kept[distance[np.linspace(0, len(kept) - 1, min(len(kept), _PILOT_ROWS)).astype(int)]]
    body = values[kept]
    # Far from zero asinh is the logarithm, and it also serves values of either sign.
    one_sign = (body > 0).all() or (body < 0).all()
    unit = np.abs(body).min() / 100 if one_sign else np.quantile(np.abs(body[body != 0]), 0.25)
    results = []
    for warped, inverse, log_slope in (
        (body, lambda each: each, 0.0),
        (
            np.arcsinh(body / unit),
            lambda w: unit * np.sinh(w.clip(-700, 700)),
            -np.log(np.hypot(body, unit)).mean(),
        ),
    ):
        y = x.new_tensor(warped)[:, None]
        outputs = Outputs.spanning(("y",), y)
        runs = Training(x[kept], theta[kept], outputs.to_unit(y))
        (fit,) = estimate(runs, Recipe("matern52", "constant", "shared", None, False, False), ["y"])
        mean, variance = fit.process.predict(x[rows, None], theta[rows, None])
        sd = ((variance.clamp_min(0) + fit.process.nugget) * fit.sigma).sqrt().flatten()
        band = outputs.from_unit(mean.flatten() + _SURE * sd * sd.new_tensor([[-1], [0], [1]]))
        loss = (
            float(fit.process.losses()) / fit.process.runs.dof + math.log(outputs.scale) - log_slope
        )
        error = float(fit.process.held_out()[0][0].square().nanmean().sqrt())
        results.append((loss, inverse(band.cpu().numpy()), error))
    return min(results, key=lambda result: result[0])[1:]
