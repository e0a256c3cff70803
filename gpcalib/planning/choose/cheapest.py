"""The cheapest subset whose forecast meets a target, where the criterion is 1.

The screen finds the cheapest subset below a level. Linearising flatters a subset, so each forecast
then corrects the level by how far it lay from the screen.
"""

from gpcalib.numerics.progress import Progress
from gpcalib.planning.acquisitions import SubsetAcquisition
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.search import SubsetSearch
from gpcalib.planning.choose.shortlist import screen_searches, shortlist_of
from gpcalib.planning.choose.sifting import sift
from gpcalib.planning.forecast.solve import LONGEST_SIDE
from gpcalib.planning.knowledge import Subset

__all__ = ["cheapest_that_meets"]

_FORECASTS = 8
_RESOLUTION = 0.03  # of the cost, to which the least budget is sought
_DOUBT = 1.0  # standard errors, by which a forecast must clear the target
_SHORTLIST = 2  # the best by each of the screen's two scores
_ASTRAY = 2.0  # a forecast over its score, which suggests distant θ that give the same responses


class _Budgets:
    """The screen's best subset at each budget that has been tried."""

    def __init__(
        self, acquisition: SubsetAcquisition, candidates: Candidates, progress: Progress
    ) -> None:
        self.acquisition, self.candidates, self.progress = acquisition, candidates, progress
        self.least = candidates.cost(candidates.cheapest(max(1, len(candidates.required))))
        self.most = min(candidates.budget, candidates.cost(tuple(candidates.items)))
        self.tried: dict[float, tuple[Subset, float]] = {}
        self.pools: dict[float, Candidates] = {}

    def best(self, budget: float) -> tuple[Subset, float]:
        """With its score."""
        if budget not in self.tried:
            self.progress.stage(0.05)
            pool, known = sift(self.acquisition, self.candidates.within(budget), Progress())
            search: SubsetSearch = screen_searches(self.acquisition, pool)[0]
            search.visit(known)
            subset, self.pools[budget] = search.run()[0], pool
            self.tried[budget] = subset, search.scores[subset]
            self.progress.finish_task()
        return self.tried[budget]

    def least_for(self, level: float) -> float:
        """The least budget whose best subset scores below `level`, or else the greatest."""
        low, high, cost = self.least, self.least, self.candidates.cost
        step = min(
            (c for j in self.candidates.optional if (c := self.candidates.costs[j])), default=1
        )
        while self.best(high)[1] > level:
            subset = self.best(high)[0]
            is_longest = 2 * self.acquisition.experiment.side(subset) > LONGEST_SIDE
            if high >= self.most or len(subset) == self.candidates.largest or is_longest:
                return high
            low, high = high, min(self.most, max(2 * high, step))
        while (top := cost(self.best(high)[0])) - low > _RESOLUTION * top:
            middle = (low + top) / 2
            low, high = (middle, high) if self.best(middle)[1] > level else (low, middle)
        return high


def cheapest_that_meets(
    acquisition: SubsetAcquisition, candidates: Candidates, progress: Progress
) -> tuple[dict[Subset, float], dict[Subset, float]]:
    """That subset with its criterion, and the screen's scores."""
    budgets, forecaster = _Budgets(acquisition, candidates, progress), acquisition.forecaster
    values: dict[Subset, float] = {}
    scores: dict[Subset, float] = {}
    level, count = 1.0, 1

    def bound(subset: Subset) -> float:
        return values[subset] + _DOUBT * forecaster.stderr(subset)

    for _ in range(_FORECASTS):
        budget = budgets.least_for(level)
        subset, score = budgets.best(budget)
        listed = shortlist_of(acquisition, budgets.pools[budget], count, Progress(), [subset])
        if not (fresh := [each for each in listed.subsets if each not in values]):
            if score > level or min(map(bound, values)) <= 1:
                break
            level = min(level, score) * (1 - _RESOLUTION)
            continue
        values |= zip(fresh, acquisition.evaluate(fresh, progress, 0.4), strict=True)
        scores |= listed.scores
        excess = min(map(bound, listed.subsets)) / score
        if excess > _ASTRAY and count == 1:
            count = _SHORTLIST
        else:
            level = 1 / excess
    if meeting := [subset for subset in values if bound(subset) <= 1]:
        best = min(meeting, key=lambda subset: (candidates.cost(subset), values[subset]))
        return {best: values[best]}, scores
    best = min(values, key=values.__getitem__)
    names = [acquisition.experiment.model.free[i] for i in acquisition.criterion.kept]
    sds = forecaster.forecast(best).to_frame()["sd"].iloc[names]
    raise ValueError(
        f"no plan reaches target_sd. The best that was found has {len(best)} item(s), costs "
        f"{candidates.cost(best):g} and gives "
        + ", ".join(f"{name} ± {sd:.3g}" for name, sd in sds.items())
    )
