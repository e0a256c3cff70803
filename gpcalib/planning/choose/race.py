"""Deciding among the shortlisted subsets with as few replicates as will do.

The screen's scores have almost no Monte Carlo error, but leave out the nonlinearity. The forecasts
leave out nothing, but are noisy. Each gap to the best is therefore the screen's, moved towards the
forecasts' as far as those can be told from chance (an empirical Bayes estimate).
"""

from typing import NamedTuple

import numpy as np

from gpcalib.numerics.progress import Progress
from gpcalib.planning.forecast.forecaster import FEWEST, Forecaster
from gpcalib.planning.knowledge import Subset

__all__ = ["RESOLUTION", "Standing", "race", "standings"]

RESOLUTION = 0.02
"""Of the best criterion: subsets that are closer than this are as good as each other."""

_MOST_REPLICATES, _MOST_AT_FIRST = 1600, 256
_TRIFLE, _ROUND_WORK = 2e7, 6e8  # the second is about five seconds of one core
_LEADERS = 3  # subsets that are forecast whatever it takes
_ORDINARY_EXCESS = 1.2  # a forecast over its score, from unknown φ and mild nonlinearity alone
_DOUBT = 1.5  # standard errors
_SCREEN_ERROR = 0.015  # the least by which scores are taken to be off, beyond what they all share
_FURTHEST_PULL = 2.0  # standard errors, so that a subset which the screen misjudges stands out
_MEDIAN_SQUARE = 0.455  # of a standard normal


class Standing(NamedTuple):
    """A subset's criterion, and the doubt that is its own, as a share of that."""

    value: float
    doubt: float


def race(
    forecaster: Forecaster, screen: dict[Subset, float], progress: Progress, *, all_of_them: bool
) -> dict[Subset, Standing]:
    """Forecast the `screen`'s subsets in rounds, for as long as the best is in doubt.

    Unless `all_of_them` are wanted, costly ones enter only if their scores give them a chance.
    """
    total, work = _trial(forecaster, next(iter(screen)), progress)
    is_cheap = (len(screen) - _LEADERS) * work <= _ROUND_WORK
    entering = list(screen)[: None if all_of_them or is_cheap else _LEADERS]
    first, settled = total, set[Subset]()
    while True:
        forecaster.extend(dict.fromkeys(entering, first), progress, 0.6)
        found = standings(forecaster, {s: screen[s] for s in screen if forecaster.count(s)})
        best = min(found, key=found.__getitem__)
        level, own_doubt = found[best]
        to_beat = level - RESOLUTION * abs(level)
        # Linearising flatters a subset, so only one whose score is well below that might beat it.
        hopes = {s: score + (_ORDINARY_EXCESS - 1) * abs(score) for s, score in screen.items()}
        if entering := [s for s in screen if s not in found and hopes[s] < to_beat][:_LEADERS]:
            continue
        racing = [
            subset
            for subset, (value, doubt) in found.items()
            if subset == best or value - _DOUBT * np.hypot(doubt, own_doubt) * abs(level) < to_beat
        ]
        further = min(2 * total, _MOST_REPLICATES)
        work = sum(_work(forecaster, s, further) for s in racing)
        if len(racing) > 1 and further > total and work <= _ROUND_WORK:
            forecaster.extend(dict.fromkeys(racing, total := further), progress, 0.4)
        elif best in settled or len(settled) > 1:
            return found
        else:
            # The best's own forecast is the answer, and more replicates may yet unseat it.
            settled.add(best)
            count = forecaster.count(best)
            most = count + max(FEWEST, int(_ROUND_WORK / forecaster.work(best)[1]))
            forecaster.refine({best: count}, min(most, _MOST_REPLICATES), progress)


def _trial(forecaster: Forecaster, leader: Subset, progress: Progress) -> tuple[int, float]:
    """How many replicates each subset should start with, and their work.

    Where they share most of it, more are nearly free.
    """
    forecaster.extend({leader: FEWEST}, progress, 0.15)
    shared, each = forecaster.work(leader)
    wanted = FEWEST * (forecaster.relative_error(leader) / (2 * RESOLUTION)) ** 2
    free, total = min(max(shared, _TRIFLE) / each, wanted, _MOST_AT_FIRST), FEWEST
    if free >= 4 * FEWEST:
        del forecaster.outcomes[leader]  # only equal batches have common random numbers
        total = 2 ** int(np.log2(free))
    return total, shared + each * total


def _work(forecaster: Forecaster, subset: Subset, total: int) -> float:
    (shared, each), count = forecaster.work(subset), forecaster.count(subset)
    return shared + each * (total - count) if total > count else 0.0


def standings(forecaster: Forecaster, screen: dict[Subset, float]) -> dict[Subset, Standing]:
    """Each subset is compared with the most studied one, on the replicates that they share."""
    anchor = min(screen, key=lambda subset: (-forecaster.count(subset), forecaster.value(subset)))
    level, positive = forecaster.value(anchor), forecaster.criterion.positive
    if len(screen) == 1 or not level:
        return {subset: Standing(forecaster.value(subset), 0.0) for subset in screen}
    scores, unit = np.array([*screen.values()]), 1 if positive else abs(level)
    expected = np.log(scores / screen[anchor]) if positive else (scores - screen[anchor]) / unit
    gap, stderr = np.array([forecaster.gap(subset, anchor) for subset in screen]).T / unit
    counts = np.array([forecaster.count(subset) for subset in screen])
    # A few replicates may understate their own scatter, but not the median of all the subsets'.
    scatter = stderr**2 * counts / 2
    usual = np.median(scatter[[subset != anchor for subset in screen]])
    noise = np.maximum(scatter, usual) / np.minimum(counts, np.sort(counts)[-2])
    surprise = gap - expected - np.median(gap - expected)
    real = max(_SCREEN_ERROR**2, np.median(surprise**2) / _MEDIAN_SQUARE - 2 * np.median(noise))
    pull, furthest = noise / (noise + real), _FURTHEST_PULL * np.sqrt(noise)
    gap -= np.clip(pull * surprise, -furthest, furthest)
    gap -= gap[list(screen).index(anchor)]
    values = level * np.exp(gap) if positive else level + unit * gap
    return dict(zip(screen, map(Standing, values.tolist(), np.sqrt(pull * real)), strict=True))
