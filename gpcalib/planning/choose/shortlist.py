"""The screen's part in a choice (Fig. 4): which few subsets deserve a full forecast."""

from collections.abc import Sequence
from typing import NamedTuple

from gpcalib.data.names import check_count
from gpcalib.model import cost
from gpcalib.model.likelihood import Likelihood
from gpcalib.numerics.progress import Progress
from gpcalib.planning.acquisitions import SubsetAcquisition
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.search import SubsetSearch
from gpcalib.planning.forecast.solve import LONGEST_SIDE
from gpcalib.planning.knowledge import Subset

__all__ = ["Shortlist", "screen_searches", "shortlist_of"]

_SEARCH_NODES, _FINAL_NODES = 32, 512
_FINAL_VALUES = 2**19  # in the matrices of one subset, which bounds the final nodes
_RESCORED = 60
_PROGRESS = 0.2  # its share of what is left
_SEARCH_WORK, _LEAST_EFFORT = 3_000_000, 1000  # matrix entries; subsets
_CONFUSION_EFFORT = 200  # subsets; that score compares every pair of its draws
_TYPICAL_SIZE = 6  # of a subset, where only a budget is given
_SCORE_OVERHEAD = 200  # the work of a score that does not grow with its matrix
_SECOND_SCORE_PACE = 1.5  # it takes a place this much less often than the first: two in five


class Shortlist(NamedTuple):
    subsets: list[Subset]
    scores: dict[Subset, float]  # the local screen's, of every leading subset


def screen_searches(
    acquisition: SubsetAcquisition, candidates: Candidates
) -> tuple[SubsetSearch, SubsetSearch]:
    """Searches on a coarse screen's local score and on its confusion, each with its effort."""
    experiment = acquisition.experiment
    shortest = sorted(candidates.items, key=experiment.lengths.__getitem__)
    design = experiment.design(shortest[: candidates.size or 1])
    cost.check_finishes(Likelihood(experiment.model, design), LONGEST_SIDE, "a forecast")
    screen = acquisition.screen(candidates.items, _SEARCH_NODES)
    size = experiment.matrix_size(shortest[::-1][: candidates.size or _TYPICAL_SIZE])
    effort = max(_LEAST_EFFORT, _SEARCH_WORK // (_SCORE_OVERHEAD + size))
    return (
        SubsetSearch(candidates, screen.local, effort),
        SubsetSearch(candidates, screen.confusion, _CONFUSION_EFFORT),
    )


def shortlist_of(
    acquisition: SubsetAcquisition,
    candidates: Candidates,
    count: int,
    progress: Progress,
    known: Sequence[Subset] = (),
) -> Shortlist:
    """The best by the two scores: three by the local one for every two by confusion.

    Args:
        known: good subsets, from which the search may go on.
    """
    count = check_count(count, "shortlist", 1, 10_000)
    progress.stage(_PROGRESS, 2)
    local, confusion = screen_searches(acquisition, candidates)
    local.visit(known)
    found = local.run()
    progress.finish_task()
    leading = found[: max(_RESCORED, 2 * count)]
    unconfused: Sequence[Subset] = []
    if len(found) > count > 1:
        confusion.visit(leading)
        unconfused = confusion.run(exchange=False)[:count]
        leading = sorted({*leading, *unconfused}, key=lambda subset: (len(subset), subset))
    members = sorted({j for subset in leading for j in subset})
    nodes = min(_FINAL_NODES, _FINAL_VALUES // acquisition.experiment.matrix_size(leading[-1]))
    fine = acquisition.screen(members, max(_SEARCH_NODES, nodes))
    scores = {subset: local.scores[subset] for subset in found}
    scores |= dict(zip(leading, fine.local(leading), strict=True))
    progress.finish_task()
    turns: list[tuple[float, Subset]] = list(enumerate(sorted(leading, key=scores.__getitem__)))
    turns += [(_SECOND_SCORE_PACE * i + 0.5, subset) for i, subset in enumerate(unconfused)]
    return Shortlist(list(dict.fromkeys(subset for _, subset in sorted(turns)))[:count], scores)
