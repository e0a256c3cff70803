"""`select_responses`: screen the subsets (Fig. 4), then forecast the best of them (Fig. 3)."""

from collections.abc import Sequence
from concurrent.futures import Executor

import torch

from gpcalib.data.names import Names, check_choice
from gpcalib.data.tables import PerName, TableLike
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.numerics.progress import Progress, progress_in_stages
from gpcalib.planning.acquisitions import ResponseSubsetAcquisition, SubsetAcquisition
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.race import race
from gpcalib.planning.choose.ranking import Ranking, rank
from gpcalib.planning.choose.shortlist import shortlist_of
from gpcalib.planning.criteria import CriterionLike
from gpcalib.planning.knowledge import ModelOrPosterior, Subset

__all__ = ["decide", "select_responses"]

_SHORTLIST, _AFTER_SIFTING = 10, 3  # the leaders of a long list are nearly the same


@torch.inference_mode(False)
def select_responses(
    model: ModelOrPosterior,
    x: TableLike,
    *,
    size: int | None = None,
    costs: PerName[float] = None,
    budget: float | None = None,
    required: Names = (),
    excluded: Names = (),
    criterion: CriterionLike = "trace",
    parameters: Names | None = None,
    method: str = "bayes",
    noise_covariance: NoiseCovariance = None,
    replicates: int | None = None,
    shortlist: int | None = None,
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
        noise_covariance: as in `calibrate`, for a table with `x`'s rows and all the responses.
        replicates: for every shortlisted subset. By default they grow while some rival could
            still beat the best by 2%, and then until the best's criterion is known to 4%.
        shortlist: how many subsets to forecast. By default 10; or where that is slow, 3 and any
            others whose scores give them a chance.
        executor: runs the batches of replicates; by default this process's threads do.
    """
    check_choice(method, ("bayes", "modular"), "method")
    acquisition = ResponseSubsetAcquisition(
        model,
        x,
        criterion=criterion,
        parameters=parameters,
        method=method,
        noise_covariance=noise_covariance,
        replicates=replicates,
        seed=seed,
        executor=executor,
    )
    candidates = Candidates(acquisition.model.responses, size, costs, budget, required, excluded)
    with progress_in_stages("Choosing", progress) as stages:
        values, scores = decide(acquisition, candidates, shortlist, stages)
    return rank(acquisition.forecaster, candidates, values, scores)


def decide(
    acquisition: SubsetAcquisition,
    candidates: Candidates,
    shortlist: int | None,
    progress: Progress,
    known: Sequence[Subset] = (),
) -> tuple[dict[Subset, float], dict[Subset, float]]:
    """The criterion of each subset that was forecast, and the screen's scores."""
    count = (_AFTER_SIFTING if known else _SHORTLIST) if shortlist is None else shortlist
    subsets, scores = shortlist_of(acquisition, candidates, count, progress, known)
    if acquisition.replicates:
        return dict(zip(subsets, acquisition.evaluate(subsets, progress), strict=True)), scores
    screen = {subset: scores[subset] for subset in subsets}
    found = race(acquisition.forecaster, screen, progress, all_of_them=shortlist is not None)
    return {subset: standing.value for subset, standing in found.items()}, scores
