"""Finding the best subsets under a cheap score, when there may be too many to list."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

from gpcalib.planning.candidates import Candidates
from gpcalib.planning.knowledge import Subset

__all__ = ["SubsetSearch", "pareto_front"]

Item = TypeVar("Item")

_MAX_EXCHANGES = 20
_MAX_DEPTH = 12  # the subset size that the beam's width allows for, where only a budget is given
_FIRST_WIDENING = 4  # of the beam that grows into pairs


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
            if exchange:
                self._exchange()
        return self._best(filter(self.candidates.complete, self.scores))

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
        beam = [candidates.required]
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

    def front(self, subsets: Iterable[Subset]) -> list[Subset]:
        return pareto_front(subsets, self.candidates.cost, self.scores.__getitem__)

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
            self.visit(new for subset in leaders for new in candidates.neighbours(subset))
            tried |= leaders
