"""Finding the best subsets under a cheap score, when there may be too many to list."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from gpcalib.planning.options import Options
from gpcalib.planning.study import Subset

__all__ = ["SubsetSearch"]

_MAX_EXCHANGES = 20


class SubsetSearch:
    """Scores every allowed subset if that takes about `effort` scores or fewer.

    Otherwise grows the best few of each size, then exchanges members until none helps.

    Attributes:
        scores: every subset that was met, of any size.
    """

    def __init__(
        self, options: Options, score: Callable[[Sequence[Subset]], list[float]], effort: int
    ) -> None:
        self.options, self.score, self.effort = options, score, effort
        self.scores: dict[Subset, float] = {}

    def run(self, *, every_size: bool = False, exchange: bool = True) -> list[Subset]:
        """The complete subsets that were met, best first."""
        listed = list(islice(self.options.walk(), 2 * self.effort + 1))
        if len(listed) <= 2 * self.effort:
            self.visit(listed if every_size else filter(self.options.complete, listed))
        else:
            self._grow()
            if exchange:
                self._exchange()
        return self._best(filter(self.options.complete, self.scores))

    def visit(self, subsets: Iterable[Subset]) -> None:
        fresh = sorted(
            {s for s in subsets if s and s not in self.scores}, key=lambda s: (len(s), s)
        )
        self.scores.update(zip(fresh, self.score(fresh), strict=True))

    def _best(self, subsets: Iterable[Subset]) -> list[Subset]:
        return sorted(
            subsets, key=lambda subset: (self.scores[subset], self.options.cost(subset), subset)
        )

    def _grow(self) -> None:
        options = self.options
        depth = options.size or int(min(len(options.candidates), 12))
        width = max(1, self.effort // (depth * len(options.optional)))
        beam = [options.required]
        self.visit(beam)
        while grown := {new for subset in beam for new in options.additions(subset)}:
            self.visit(grown)
            ordered = self._best(grown)
            # Responses that are useless alone can be the best pair, and pairs are cheap to score.
            first = len(ordered[0]) == len(options.required) + 1
            beam = ordered[: 4 * width if first else width]
            if options.priced and (options.size is None or options.budget < math.inf):
                front = self.front(ordered)
                beam += front[:: max(1, len(front) // width)]

    def front(self, subsets: Iterable[Subset]) -> list[Subset]:
        """Those that no cheaper one matches, cheapest first."""
        kept: list[Subset] = []
        for subset in sorted(subsets, key=lambda s: (self.options.cost(s), self.scores[s])):
            if not kept or self.scores[subset] < self.scores[kept[-1]]:
                kept.append(subset)
        return kept

    def _exchange(self) -> None:
        options = self.options
        tried: set[Subset] = set()
        for _ in range(_MAX_EXCHANGES):
            ordered = self._best(s for s in self.scores if len(s) == (options.size or len(s)))
            width = max(1, self.effort // (4 * len(ordered[0]) * len(options.optional)))
            # Under a budget, a subset with money left may lead once it has spent it.
            thrifty = [] if options.size else self.front(ordered)[-4 * width - 4 :]
            leaders = {*ordered[:width], *thrifty} - tried
            if not leaders:
                return
            self.visit(new for subset in leaders for new in options.neighbours(subset))
            tried |= leaders
