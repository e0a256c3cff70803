"""`select_responses`: screen the subsets (Fig. 4), then forecast the best of them (Fig. 3)."""

from concurrent.futures import Executor
from typing import Any

import torch
from tqdm.auto import tqdm

from gpcalib.calibration.likelihood import check_side
from gpcalib.data.names import check_count
from gpcalib.data.tables import TableLike
from gpcalib.numerics.parallel import progress_bar
from gpcalib.numerics.random import resolve_seed, substream
from gpcalib.planning.criteria import Criterion, CriterionLike
from gpcalib.planning.experiment import Experiment, Source
from gpcalib.planning.options import Options
from gpcalib.planning.ranking import Ranking, rank
from gpcalib.planning.screen import Screen
from gpcalib.planning.search import SubsetSearch
from gpcalib.planning.study import Study, Subset, check_replicates

__all__ = ["race", "screen_search", "select_responses", "shortlisted"]

_SEARCH_NODES, _FINAL_NODES = 32, 512
_RESCORED = 60
_ROUNDS = (100, 400, 1600)
_SMALL_SUBSET = 5
_ROUND_WORK = 4e9  # about half a minute of one core
_CLEAR_LOSS = 3.0  # standard errors
_RESOLUTION = 0.02  # of the best criterion
_LEVEL_TOLERANCE = 0.06


@torch.inference_mode(False)
def select_responses(
    model: Source,
    x: TableLike,
    *,
    size: int | None = None,
    costs: Any = None,
    budget: float | None = None,
    required: Any = (),
    excluded: Any = (),
    criterion: CriterionLike = "trace",
    parameters: Any = None,
    method: str = "bayes",
    replicates: int | None = None,
    shortlist: int = 10,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Ranking:
    """Rank the subsets of responses by how well measuring them at `x` would determine θ.

    Args:
        model: a `CalibrationModel`, or a `Posterior` to choose what to measure next.
        size: how many responses to measure.
        costs, budget: a cost for every response, and the most to spend. Without costs, each is 1.
        required, excluded: responses that every subset, or none, must hold.
        criterion: `"trace"`, `"determinant"`, `"max_eigenvalue"` or a function, of the expected
            posterior covariance divided by the prior's sds; or a `PredictionVariance`.
        parameters: limit the criterion to these. The others stay uncertain.
        method: `"bayes"` or `"modular"`, as in `preposterior`.
        replicates: for every shortlisted subset. By default they grow to at most 1600, while
            that is cheap and some rival could still be the best. Clear losers stop early.
        shortlist: how many subsets pass the screen.
        executor: runs the batches of replicates; by default this process's threads do.
    """
    experiment, seed = Experiment(model, x), resolve_seed(seed)
    options = Options(experiment.model.responses, size, costs, budget, required, excluded)
    judged = Criterion(experiment, criterion, parameters)
    study = Study(experiment, judged, method, seed, executor=executor)
    replicates = check_replicates(replicates)
    shortlist = check_count(shortlist, "shortlist", 1, 10_000)
    with progress_bar("Choosing", None, progress) as bar:
        subsets, scores = shortlisted(experiment, judged, options, shortlist, seed)
        race(study, subsets, replicates, bar)
    return rank(study, options, subsets, scores)


def screen_search(
    experiment: Experiment, criterion: Criterion, options: Options, seed: int
) -> tuple[Screen, SubsetSearch]:
    """A coarse screen, and a search on its local score with as much effort as that allows."""
    check_side(experiment.side(options.size or 1))
    screen = Screen(experiment, criterion, options.candidates, _SEARCH_NODES, substream(seed, 2))
    side = experiment.side(options.size or min(len(options.candidates), 6))
    return screen, SubsetSearch(
        options, screen.local, effort=max(1000, 3_000_000 // (200 + side**2))
    )


def shortlisted(
    experiment: Experiment, criterion: Criterion, options: Options, count: int, seed: int
) -> tuple[list[Subset], dict[Subset, float]]:
    """The best by the two screens in turn, and the local scores of the leading subsets."""
    coarse, search = screen_search(experiment, criterion, options, seed)
    found = search.run()
    leading = found[: max(_RESCORED, 2 * count)]
    distant: list[Subset] = []
    if len(found) > count > 1:
        wide = SubsetSearch(options, coarse.confusion, effort=200)
        wide.visit(leading)
        distant = wide.run(exchange=False)[:count]
        leading = sorted({*leading, *distant}, key=lambda subset: (len(subset), subset))
    members = sorted({j for subset in leading for j in subset})
    nodes = max(_SEARCH_NODES, min(_FINAL_NODES, 2**19 // experiment.side(len(leading[-1])) ** 2))
    fine = Screen(experiment, criterion, members, nodes, substream(seed, 2))
    scores = {subset: search.scores[subset] for subset in found}
    scores |= dict(zip(leading, fine.local(leading), strict=True))
    near = sorted(leading, key=scores.__getitem__)
    turns = [(i, s) for i, s in enumerate(near)] + [
        (1.5 * i + 0.5, s) for i, s in enumerate(distant)
    ]
    return list(dict.fromkeys(subset for _, subset in sorted(turns)))[:count], scores


def race(study: Study, subsets: list[Subset], replicates: int | None, bar: tqdm) -> None:
    """Forecast the subsets, dropping clear losers between rounds unless `replicates` is given."""
    # A replicate of a large subset is dear, so those start with fewer.
    rounds = (25, *_ROUNDS) if len(subsets[0]) > _SMALL_SUBSET else _ROUNDS
    for total in [replicates] if replicates else rounds:
        if study.outcomes and sum(study.work(subset, total) for subset in subsets) > _ROUND_WORK:
            return
        study.extend(subsets, total, bar)
        best = min(subsets, key=study.value)
        level = abs(study.value(best))
        errors = {subset: study.stderr(subset, best) for subset in subsets if subset != best}
        gaps = {subset: study.value(subset) - study.value(best) for subset in errors}
        # A rival stays while it might still be better by more than the resolution.
        rivals = [s for s in errors if gaps[s] - _CLEAR_LOSS * errors[s] < -_RESOLUTION * level]
        if not rivals and study.stderr(best) <= _LEVEL_TOLERANCE * level:
            return
        subsets = [best, *rivals]
