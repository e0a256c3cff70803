"""Finding the best subsets under a cheap score, when there may be too many to list."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import TypeVar

from gpcalib.planning.candidates import Candidates
from gpcalib.planning.knowledge import Subset

__all__ = ["SubsetSearch", "pareto_front"]

Item = TypeVar("Item")

_MAX_EXCHANGES = 20
_MAX_DEPTH = 12  # the subset size that the beam's width allows for, where only a budget is given
_FIRST_WIDENING = 4  # of the beam that grows into pairs
_MOST_NEIGHBOURS = 2000  # members times outsiders, up to which every exchange is tried
_FREE = 1e-200  # stands for a price of 0
_TRIED = 6  # beyond that: the weakest members, and the most promising outsiders


def pareto_front(
    items: Iterable[Item], cost: Callable[[Item], float], value: Callable[[Item], float]
) -> list[Item]:
    """Those whose value no cheaper one matches, cheapest first."""
    kept: list[Item] = []
    for item in sorted(items, key=lambda item: (cost(item), value(item))):
        if not kept or value(item) < value(kept[-1]):
            kept.append(item)
    return kept


class SubsetSearch:
    """Scores every allowed subset if that takes about `effort` scores or fewer.

    Otherwise grows the best few of each size, then exchanges members until none helps.

    Attributes:
        scores: every subset that was met, of any size.
    """

    def __init__(
        self, candidates: Candidates, score: Callable[[Sequence[Subset]], list[float]], effort: int
    ) -> None:
        self.candidates, self.score, self.effort = candidates, score, effort
        self.scores: dict[Subset, float] = {}

    def run(self, *, every_size: bool = False, exchange: bool = True) -> list[Subset]:
        """The complete subsets that were met, best first."""
        listed = list(islice(self.candidates.walk(), 2 * self.effort + 1))
        if len(listed) <= 2 * self.effort:
            self.visit(listed if every_size else filter(self.candidates.complete, listed))
        else:
            self._grow()
            if self.candidates.size:  # installation costs can leave the beam short of money
                self.visit([self.candidates.cheapest(self.candidates.size)])
            if exchange:
                self._exchange()
        return self._best(filter(self.candidates.complete, self.scores))

    def prune(self, subset: Subset, level: float) -> Subset:
        """Without the dearest members that it can spare and still score below `level`."""
        while True:
            optional = (j for j in subset if j not in self.candidates.required)
            self.visit(smaller := [tuple(i for i in subset if i != j) for j in optional])
            if not (enough := [s for s in smaller if s and self.scores[s] <= level]):
                return subset
            subset = min(self._best(enough), key=self.candidates.cost)

    def improve(self, subset: Subset) -> Subset:
        """By only the most promising exchanges, from a subset that is already good."""
        self.visit([subset])
        for _ in range(_MAX_EXCHANGES):
            self.visit(rivals := [*self._promising(subset).neighbours(subset)])
            if (best := self._best([subset, *rivals])[0]) == subset:
                break
            subset = best
        return subset

    def _promising(self, subset: Subset) -> Candidates:
        """A choice between the members that give least for their cost and the outsiders' most."""
        candidates = self.candidates
        inside = [j for j in subset if j not in candidates.required]
        outside = [j for j in candidates.optional if j not in subset]

        def by_worth(items: list[int]) -> list[int]:
            if len(items) <= _TRIED:
                return items
            others = [tuple(sorted({*subset} ^ {j})) for j in items]
            worth = map(partial(self._worth, subset), others, self.score(others))
            return [j for _, j in sorted(zip(worth, items, strict=True))]

        leaving = by_worth(inside)[:_TRIED]
        staying = tuple(j for j in subset if j not in leaving)
        return candidates.among([*leaving, *by_worth(outside)[-_TRIED:]], staying)

    def _worth(self, subset: Subset, other: Subset, score: float) -> float:
        """Of the one item by which they differ: what it gains, for its cost if money is short."""
        candidates, gain = self.candidates, abs(self.scores[subset] - score)
        price = abs(candidates.cost(other) - candidates.cost(subset))
        return gain if candidates.budget == math.inf else gain / (price or _FREE)

    def visit(self, subsets: Iterable[Subset]) -> None:
        fresh = sorted(
            {s for s in subsets if s and s not in self.scores}, key=lambda s: (len(s), s)
        )
        self.scores.update(zip(fresh, self.score(fresh), strict=True))

    def _best(self, subsets: Iterable[Subset]) -> list[Subset]:
        return sorted(
            subsets, key=lambda subset: (self.scores[subset], self.candidates.cost(subset), subset)
        )

    def _grow(self) -> None:
        candidates = self.candidates
        depth = candidates.size or int(min(len(candidates.items), _MAX_DEPTH))
        width = max(1, self.effort // (depth * len(candidates.optional)))
        beam = [thrifty := candidates.required]
        self.visit(beam)
        while grown := {new for subset in beam for new in candidates.additions(subset)}:
            self.visit(grown)
            ordered = self._best(grown)
            # Responses that are useless alone can be the best pair, and pairs are cheap to score.
            first = len(ordered[0]) == len(candidates.required) + 1
            beam = ordered[: _FIRST_WIDENING * width if first else width]
            if candidates.priced and (candidates.size is None or candidates.budget < math.inf):
                front = self.front(ordered)
                beam += front[:: max(1, len(front) // width)]
                beam.append(thrifty := self._best_value(thrifty))

    def _best_value(self, subset: Subset) -> Subset:
        """With the item added that gains the most for its cost, if any can be."""
        if not (grown := list(self.candidates.additions(subset))):
            return subset
        self.visit(grown)
        if not subset:  # which has no score, so the worst single item stands in
            worst = max(map(self.scores.__getitem__, grown))
            return max(
                grown, key=lambda s: (worst - self.scores[s]) / (self.candidates.cost(s) or _FREE)
            )
        return max(grown, key=lambda s: self._worth(subset, s, self.scores[s]))

    def front(self, subsets: Iterable[Subset]) -> list[Subset]:
        return pareto_front(subsets, self.candidates.cost, self.scores.__getitem__)

    def _neighbours(self, subset: Subset) -> Iterable[Subset]:
        candidates = self.candidates
        removals = len(subset) * (1 if candidates.size else max(1, len(subset) // 2))
        is_small = removals * len(candidates.optional) <= _MOST_NEIGHBOURS
        return (candidates if is_small else self._promising(subset)).neighbours(subset)

    def _exchange(self) -> None:
        candidates = self.candidates
        tried: set[Subset] = set()
        for _ in range(_MAX_EXCHANGES):
            ordered = self._best(s for s in self.scores if len(s) == (candidates.size or len(s)))
            width = max(1, self.effort // (4 * len(ordered[0]) * len(candidates.optional)))
            # Under a budget, a subset with money left may lead once it has spent it.
            with_money_left = [] if candidates.size else self.front(ordered)[-4 * width - 4 :]
            leaders = {*ordered[:width], *with_money_left} - tried
            if not leaders:
                return
            self.visit([new for subset in leaders for new in self._neighbours(subset)])
            tried |= leaders
