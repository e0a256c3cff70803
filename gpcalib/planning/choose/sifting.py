"""Cutting a long list of items down to a pool that one screen can hold.

A screen holds the covariance among all its items. So the list is dealt into random hands, and the
best subset so far meets each hand in turn, exchanging members with it.
"""

import numpy as np

from gpcalib.numerics.progress import Progress
from gpcalib.planning.acquisitions import SubsetAcquisition
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.shortlist import screen_searches
from gpcalib.planning.knowledge import Subset

__all__ = ["sift"]

_HAND = 128  # entries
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
        every_size: keep the items of the whole cost front of the first hand, too.
    """
    optional, size = sorted(candidates.optional), candidates.size or 1
    entries = acquisition.experiment.side(optional) - acquisition.experiment.side(())
    count = min(entries // _HAND, len(optional) // max(_FEWEST_ITEMS, 2 * size))
    if count < 2:
        return candidates, []
    shuffled = np.random.default_rng(acquisition.seed).permutation(optional).tolist()
    best = candidates.cheapest(max(size, len(candidates.required)))
    kept, former = {*shuffled[:_UNSIFTED], *best}, list[int]()
    progress.stage(_PROGRESS, count)
    for hand in range(count):
        pool = candidates.among([*best, *shuffled[hand::count]])
        search, before = screen_searches(acquisition, pool)[0], best
        best = search.improve(best) if hand else search.run(every_size=every_size)[0]
        former += set(before) - set(best)
        if every_size and not hand:
            kept.update(*search.front(search.scores))
        progress.finish_task()
    return candidates.among([*kept, *best, *former[-_UNSIFTED:]]), [best]
