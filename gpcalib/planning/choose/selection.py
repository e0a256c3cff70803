"""`select_responses`: screen the subsets (Fig. 4), then forecast the best of them (Fig. 3)."""

from concurrent.futures import Executor

import torch
from tqdm.auto import tqdm

from gpcalib.data.names import Names, check_choice
from gpcalib.data.tables import PerName, TableLike
from gpcalib.model.known_noise import NoiseCovariance
from gpcalib.numerics.parallel import progress_bar
from gpcalib.planning.acquisitions import ResponseSubsetAcquisition
from gpcalib.planning.candidates import Candidates
from gpcalib.planning.choose.ranking import Ranking, rank
from gpcalib.planning.choose.shortlist import shortlist_of
from gpcalib.planning.criteria import CriterionLike
from gpcalib.planning.knowledge import ModelOrPosterior, Subset

__all__ = ["select_responses"]

_ROUNDS = (100, 400, 1600)
_SMALL_SUBSET, _FIRST_OF_LARGE = 5, 25  # a replicate of a larger subset is costly, so it gets fewer
_ROUND_WORK = 4e9  # about half a minute of one core
_CLEAR_LOSS = 3.0  # standard errors
_RESOLUTION = 0.02  # of the best criterion
_LEVEL_TOLERANCE = 0.06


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
        noise_covariance: as in `calibrate`, for a table with `x`'s rows and all the responses.
        replicates: for every shortlisted subset. By default they grow to at most 1600, while
            that is cheap and some rival could still be the best. Clear losers stop early.
        shortlist: how many subsets pass the screen.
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
    with progress_bar("Choosing", None, progress) as bar:
        subsets, scores = shortlist_of(acquisition, candidates, shortlist)
        if replicates is None:
            _race(acquisition, subsets, bar)
        else:
            acquisition.evaluate(subsets, bar=bar)
    return rank(acquisition.forecaster, candidates, subsets, scores)


def _race(acquisition: ResponseSubsetAcquisition, subsets: list[Subset], bar: tqdm) -> None:
    """Forecast the subsets in rounds, dropping the clear losers after each."""
    forecaster, large = acquisition.forecaster, len(subsets[0]) > _SMALL_SUBSET
    for total in (_FIRST_OF_LARGE, *_ROUNDS) if large else _ROUNDS:
        if forecaster.outcomes and sum(forecaster.work(s, total) for s in subsets) > _ROUND_WORK:
            return
        values = dict(zip(subsets, acquisition.evaluate(subsets, total, bar), strict=True))
        best = min(subsets, key=values.__getitem__)
        # A rival stays while it might still be better by more than the resolution.
        to_beat = values[best] - _RESOLUTION * abs(values[best])
        hopes = {
            s: values[s] - _CLEAR_LOSS * forecaster.stderr(s, best) for s in subsets if s != best
        }
        subsets = [best, *(subset for subset, hope in hopes.items() if hope < to_beat)]
        if len(subsets) == 1 and forecaster.stderr(best) <= _LEVEL_TOLERANCE * abs(values[best]):
            return
