"""Cutting a long list of items down to a pool that one screen can hold.

A screen holds the covariance among all its items. So the list is dealt into random hands, and the
best subset so far meets each hand in turn, exchanging members with it.
"""

import math
from itertools import accumulate

import numpy as np

from gpcalib.numerics.progress import Progress
from gpcalib.planning.acquisitions import SubsetAcquisition
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.search import pareto_front
from gpcalib.planning.choose.shortlist import screen_searches
from gpcalib.planning.knowledge import Subset

__all__ = ["sift"]

_HAND, _MOST_ENTRIES = 128, 1000  # entries in a hand: as a rule, and where items are long
_FEWEST_ITEMS = 16  # in a hand, and twice the size if that is more
_UNSIFTED = 32  # items that stay whatever their scores, since those cannot see aliasing
_PROGRESS = 0.3  # its share of what is left


def sift(
    acquisition: SubsetAcquisition,
    candidates: Candidates,
    progress: Progress,
    *,
    every_size: bool = False,
) -> tuple[Candidates, list[Subset]]:
    """The choice among the pool, and the best subset that was found, if there was any sifting.

    Args:
        every_size: keep the items on the cost front of all that was scored, too.
    """
    optional, size, lengths = (
        sorted(candidates.optional),
        candidates.size or 1,
        acquisition.experiment.lengths,
    )
    entries = sum(lengths[j] for j in optional)
    count = min(entries // _HAND, len(optional) // max(_FEWEST_ITEMS, 2 * size))
    if (count := min(max(count, math.ceil(entries / _MOST_ENTRIES)), len(optional))) < 2:
        return candidates, []

    def few(items: list[int]) -> list[int]:
        totals = accumulate(lengths[j] for j in items[:_UNSIFTED])
        return [j for j, total in zip(items, totals, strict=False) if total <= _MOST_ENTRIES / 2]

    shuffled = np.random.default_rng(acquisition.seed).permutation(optional).tolist()
    best = candidates.cheapest(max(size, len(candidates.required)))
    kept, former, front = {*few(shuffled), *best}, list[int](), dict[Subset, float]()
    progress.stage(_PROGRESS, count)
    for hand in range(count):
        pool = candidates.among([*best, *shuffled[hand::count]])
        search, before = screen_searches(acquisition, pool)[0], best
        best = search.improve(best) if hand else search.run(every_size=every_size)[0]
        former += set(before) - set(best)
        if every_size:
            search.visit(pool.additions(pool.required))
            front |= search.scores
            front = {s: front[s] for s in pareto_front(front, candidates.cost, front.__getitem__)}
        progress.finish_task()
    return candidates.among(kept.union(best, few(former[::-1]), *front)), [best]
