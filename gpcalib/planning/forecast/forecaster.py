"""The Monte Carlo loop of Fig. 3, for several subsets on common random numbers."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import torch
from torch import Tensor

from gpcalib.data.names import check_choice, check_count
from gpcalib.numerics.executors import map_shared
from gpcalib.numerics.progress import Progress
from gpcalib.numerics.random import substream
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.experiments import Experiment
from gpcalib.planning.forecast.outcomes import Outcomes
from gpcalib.planning.forecast.result import Forecast
from gpcalib.planning.forecast.solve import replicate_work, simulate_and_solve
from gpcalib.planning.knowledge import Subset

__all__ = ["FEWEST", "Forecaster", "check_replicates"]

_BATCH = 1600
_BATCH_VALUES = 2**24
_MAX_REPLICATES = 1_000_000
FEWEST, _AMPLE = 16, 256  # replicates in a first round
_TOLERANCE = 0.04  # of a criterion, which is 2% in an sd
_GROWTH, _MARGIN = 8, 1.2  # the most in one round; and on the replicates that seem to be needed


def check_replicates(replicates: int | None) -> int | None:
    return None if replicates is None else check_count(replicates, "replicates", 2, _MAX_REPLICATES)


def _run_batch(
    experiment: Experiment,
    criterion: Criterion,
    method: str,
    theta: Tensor | None,
    seed: int,
    batch: tuple[Subset, range],
) -> Outcomes:
    subset, rows = batch
    truth, weight = experiment.weighted_draws(len(rows), substream(seed, 0), rows.start)
    if theta is not None:
        truth["theta"] = theta[[row % len(theta) for row in rows]]
    own, is_controlled = substream(seed, 1, rows.start), theta is None and method == "bayes"
    return simulate_and_solve(
        experiment, subset, criterion, method, truth, weight, own, is_controlled
    )


class Forecaster:
    """Holds each subset's outcomes, and adds replicates on request.

    Batches and their seeds depend on nothing but the requests, so no result depends on who
    computes it.

    Args:
        theta: rows of θ to cycle through, in place of draws from the prior.
    """

    def __init__(
        self,
        experiment: Experiment,
        criterion: Criterion,
        method: str,
        seed: int,
        *,
        executor: Executor | None = None,
        theta: Tensor | None = None,
    ) -> None:
        check_choice(method, ("bayes", "modular"), "method")
        if method == "modular" and experiment.past is not None:
            raise ValueError("method='modular' plans from a model, not from a posterior")
        self.experiment, self.criterion, self.method = experiment, criterion, method
        self.seed, self.executor, self.theta = seed, executor, theta
        self.outcomes: dict[Subset, Outcomes] = {}

    def count(self, subset: Subset) -> int:
        return len(self.outcomes[subset].error) if subset in self.outcomes else 0

    def extend(self, totals: dict[Subset, int], progress: Progress, share: float) -> None:
        """Bring each subset up to its total of replicates, as a `share` of the progress left."""
        batches = []
        for subset, total in totals.items():
            size = min(_BATCH, max(2, _BATCH_VALUES // self.experiment.matrix_size(subset)))
            starts = range(self.count(subset), total, size)
            batches += [(subset, range(start, min(start + size, total))) for start in starts]
        progress.stage(share, len(batches))
        run = partial(
            _run_batch, self.experiment, self.criterion, self.method, self.theta, self.seed
        )
        done = map_shared(run, batches, self.executor, progress.finish_task)
        owners = [subset for subset, _ in batches]
        parts = {subset: [self.outcomes[subset]] if self.count(subset) else [] for subset in owners}
        for subset, part in zip(owners, done, strict=True):
            parts[subset].append(part)
        self.outcomes |= {subset: Outcomes.join(each) for subset, each in parts.items()}

    def affordable(self, subset: Subset, work: float, least: int = FEWEST) -> int:
        """How many replicates to start with: what `work` buys even if all are hard to solve."""
        count = work / replicate_work(self.experiment, subset)
        return max(least, min(_AMPLE, 2 ** round(math.log2(count))))

    def refine(
        self,
        firsts: dict[Subset, int],
        most: int,
        progress: Progress,
        share: float = 1.0,
        error: Callable[[Subset], float] | None = None,
    ) -> None:
        """From these totals up to `most`, until each subset's relative `error` is within 4%.

        By default that is the criterion's.
        """
        totals, error = firsts, error or self.relative_error
        while totals:
            self.extend(totals, progress, share / 2)
            needs = {s: (error(s) / _TOLERANCE) ** 2 for s in totals if self.count(s) < most}
            totals = {
                subset: min(most, self.count(subset) * _doublings(_MARGIN * need))
                for subset, need in needs.items()
                if need > 1
            }

    def forecast(self, subset: Subset) -> Forecast:
        """In the user's units."""
        experiment, outcomes = self.experiment, self.outcomes[subset]
        model, unit, widen = experiment.model, experiment.unit, experiment.widen
        covariance, _, shared_variance = outcomes.estimate()
        stderr = (_jackknife_variance(covariance) + shared_variance).sqrt()
        return Forecast(
            model.parameters,
            tuple(model.responses[j] for j in experiment.responses(subset)),
            widen(unit, 1),
            widen(covariance[0] * unit[:, None] * unit, 2),
            widen(stderr * unit[:, None] * unit, 2),
            widen(outcomes.variances * unit.square(), 1),
            widen(outcomes.error * unit, 1),
            widen(outcomes.rank, 1, fill=0.5),
            outcomes.weight / outcomes.weight.mean(),
            dict(experiment.assumptions),
            self.seed,
        )

    def work(self, subset: Subset) -> tuple[float, float]:
        """What another batch has tended to take: however small it is, and for each replicate."""
        outcomes = self.outcomes[subset]
        return float(outcomes.shared_work.mean()), max(1.0, float(outcomes.work.mean()))

    def value(self, subset: Subset) -> float:
        """The criterion of Eq. 10."""
        covariance, prediction, _ = self.outcomes[subset].estimate()
        return float(self.criterion(covariance[0], prediction[0]))

    def stderr(self, subset: Subset) -> float:
        """Of the criterion."""
        values, shared = self._jackknife(subset, self.count(subset))
        return float((_jackknife_variance(values) + shared).sqrt())

    def gap(self, subset: Subset, other: Subset) -> tuple[float, float]:
        """How much less utility it has, on the replicates that they share, and the error."""
        count, utility = min(self.count(subset), self.count(other)), self.criterion.utility
        both = [self._jackknife(each, count) for each in (subset, other)]
        gaps = utility(both[1][0]) - utility(both[0][0])
        shared = sum((utility(v[0] + own.sqrt()) - utility(v[0])) ** 2 for v, own in both)
        return float(gaps[0]), float((_jackknife_variance(gaps) + shared).sqrt())

    def relative_error(self, subset: Subset) -> float:
        return self.stderr(subset) / (abs(self.value(subset)) or math.inf)

    def _jackknife(self, subset: Subset, count: int) -> tuple[Tensor, Tensor]:
        """The criterion at each row of the `Estimate`, and its variance from shared nodes."""
        estimate = self.outcomes[subset].first(count).estimate()
        mean, shift = estimate.covariance[0], estimate.shared_variance.sqrt()
        # A prediction's variance is taken to share the covariance's relative error.
        stretch = torch.stack([mean.new_ones(()), 1 + shift.trace() / mean.trace()])
        pair = torch.stack([mean, mean + shift.diagonal().diag()])
        change = self.criterion(pair, estimate.prediction[0] * stretch).diff()[0]
        return self.criterion(estimate.covariance, estimate.prediction), change**2


def _jackknife_variance(rows: Tensor) -> Tensor:
    return (len(rows) - 2) * rows[1:].var(0, correction=0)


def _doublings(factor: float) -> int:
    """Sobol points are most even in powers of two."""
    return min(_GROWTH, 2 ** math.ceil(math.log2(factor)))
