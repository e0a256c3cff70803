"""The cheapest subset whose forecast meets a target, where the criterion is 1.

The screen finds the cheapest subset below a level. Linearising flatters a subset, so each forecast
then corrects the level by how far it lay from the screen.
"""

import math

from gpcalib.numerics.progress import Progress
from gpcalib.planning.acquisitions import SubsetAcquisition
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.search import SubsetSearch
from gpcalib.planning.choose.shortlist import screen_searches, shortlist_of
from gpcalib.planning.choose.sifting import sift
from gpcalib.planning.forecast.solve import LONGEST_SIDE
from gpcalib.planning.knowledge import Subset

__all__ = ["cheapest_that_meets"]

_FORECASTS = 12
_AMPLE, _DOUBLINGS = 4, 4  # times the dearest item; and further gains, each like the last
_RESOLUTION = 0.03  # of the cost, to which the least budget is sought
_DOUBT = 1.0  # standard errors, by which a forecast must clear the target
_CLEARLY = 2.5  # standard errors; a subset that misses by so many gets no more replicates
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
        prices = [candidates.cost((j,)) for j in candidates.optional]
        self.step, self.dearest = min(filter(None, prices), default=1), max(prices, default=0)
        # Where all prices are whole numbers, budgets between their multiples buy nothing new.
        every = [*candidates.costs, *(c for own in candidates.installs for c in own.values())]
        self.quantum = math.gcd(*map(int, every)) * all(float(c).is_integer() for c in every)
        self.tried: dict[float, tuple[Subset, SubsetSearch]] = {}

    def best(self, budget: float) -> tuple[Subset, SubsetSearch]:
        """With the search that found it."""
        budget = (
            max(self.least, self.quantum * math.floor(budget / self.quantum + 1e-6))
            if self.quantum
            else budget
        )
        if budget not in self.tried:
            self.progress.stage(0.05)
            pool, known = sift(self.acquisition, self.candidates.within(budget), Progress())
            search = screen_searches(self.acquisition, pool)[0]
            search.visit(known)
            self.tried[budget] = search.run()[0], search
            self.progress.finish_task()
        return self.tried[budget]

    def cheapest_below(self, level: float, low: float, most: float) -> tuple[Subset, SubsetSearch]:
        """From the budgets `low` to `most`: the cheapest subset below `level`, or else the best."""

        def pruned(budget: float) -> Subset | None:
            subset, search = self.best(budget)
            return search.prune(subset, level) if search.scores[subset] <= level else None

        high, cost, before = low, self.candidates.cost, math.inf
        while (found := pruned(high)) is None:
            subset, search = self.best(high)
            if high >= most or self.is_hopeless(subset, before, search.scores[subset], level):
                return subset, search
            # Once the size is at its limit, only dearer items can help.
            further = most if len(subset) == self.candidates.largest else 2 * high
            low, high, before = high, min(most, max(further, self.step)), search.scores[subset]
        while cost(found) - low > _RESOLUTION * cost(found):
            if (cheaper := pruned(middle := (low + cost(found)) / 2)) is None:
                low = middle
            else:
                found, high = cheaper, middle
        return found, self.best(high)[1]

    def is_hopeless(self, subset: Subset, before: float, value: float, level: float) -> bool:
        """Whether it is too long to double, or its last doubling gained far too little."""
        if 2 * self.acquisition.experiment.side(subset) > LONGEST_SIDE:
            return True
        affords_any = self.candidates.cost(subset) >= _AMPLE * self.dearest
        return affords_any and value - _DOUBLINGS * (before - value) > level


def cheapest_that_meets(
    acquisition: SubsetAcquisition, candidates: Candidates, progress: Progress
) -> tuple[dict[Subset, float], dict[Subset, float]]:
    """That subset with its criterion, and the screen's scores."""
    budgets, forecaster = _Budgets(acquisition, candidates, progress), acquisition.forecaster
    values: dict[Subset, float] = {}
    scores: dict[Subset, float] = {}

    def error_that_matters(subset: Subset) -> float:
        misses_clearly = forecaster.value(subset) - _CLEARLY * forecaster.stderr(subset) > 1
        return 0.0 if misses_clearly else forecaster.relative_error(subset)

    def bound(subset: Subset) -> float:
        if subset not in values:
            (values[subset],) = acquisition.evaluate([subset], progress, 0.4, error_that_matters)
        return values[subset] + _DOUBT * forecaster.stderr(subset)

    level, low, most = 1.0, budgets.least, budgets.most  # the budgets that are worth trying next
    ceiling = most  # or what is a little cheaper than a subset that meets the target
    for _ in range(_FORECASTS):
        subset, search = budgets.cheapest_below(level, low, most)
        if subset in values:  # the screen has nothing new at that level, so the budget must move
            subset, search = budgets.best((low + most) / 2)
            subset, search = budgets.best(most) if subset in values else (subset, search)
        if subset in values:
            break
        score, tried = scores.setdefault(subset, search.scores[subset]), [subset]
        if bound(subset) > _ASTRAY * score and score <= 1:
            alike = search.candidates.within(candidates.cost(subset))
            listed = shortlist_of(acquisition, alike, _SHORTLIST, Progress())
            scores, tried = listed.scores | scores, [subset, *listed.subsets]
        best, price = min(tried, key=bound), candidates.cost(subset)
        level = score / bound(best)
        if bound(best) <= 1:
            ceiling = most = (1 - _RESOLUTION) * min(price, candidates.cost(best))
        elif score > 1 or (price >= ceiling):
            break
        else:
            # How far the screen flatters changes with the size, so go at most twice as far.
            low, most = max(low, price), min(ceiling, max(2 * price, price + budgets.dearest))
        if most < low:
            break
    if meeting := [subset for subset in values if bound(subset) <= 1]:
        best = min(meeting, key=lambda subset: (candidates.cost(subset), values[subset]))
        return {best: values[best]}, scores
    best = min(values, key=values.__getitem__)
    names = [acquisition.experiment.model.free[i] for i in acquisition.criterion.kept]
    table = forecaster.forecast(best).to_frame().iloc[names]
    sds = (f"{r.Index} ± {r.sd:.3g} (to within {r.sd_stderr:.1g})" for r in table.itertuples())
    raise ValueError(
        f"no plan reaches target_sd by more than the Monte Carlo error. The best that was found "
        f"has {len(best)} item(s), costs {candidates.cost(best):g} and gives {', '.join(sds)}"
    )
