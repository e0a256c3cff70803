"""The Monte Carlo loop of Fig. 3, for several subsets on common random numbers."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gpcalib.data.names import check_choice, check_count
from gpcalib.numerics.executors import map_shared
from gpcalib.numerics.random import substream
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.forecast.outcomes import Outcomes
from gpcalib.planning.forecast.result import Forecast
from gpcalib.planning.forecast.solve import simulate_and_solve
from gpcalib.planning.knowledge import Experiment, Subset

__all__ = ["Forecaster", "check_replicates"]

_BATCH = 1600
_BATCH_VALUES = 2**24
_MAX_REPLICATES = 1_000_000
_JACKKNIFE_GROUPS = 25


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
    truth = experiment.draw(len(rows), substream(seed, 0), rows.start)
    if theta is not None:
        truth["theta"] = theta[[row % len(theta) for row in rows]]
    return simulate_and_solve(
        experiment, subset, criterion, method, truth, substream(seed, 1, rows.start)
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

    def extend(self, subsets: Sequence[Subset], total: int, bar: tqdm | None = None) -> None:
        """Bring each subset up to `total` replicates."""
        batches = []
        for subset in subsets:
            size = min(_BATCH, max(2, _BATCH_VALUES // self.experiment.side(len(subset)) ** 2))
            starts = range(self.count(subset), total, size)
            batches += [(subset, range(start, min(start + size, total))) for start in starts]
        if bar is not None:
            bar.total = bar.n + len(batches)
        run = partial(
            _run_batch, self.experiment, self.criterion, self.method, self.theta, self.seed
        )
        done = map_shared(run, batches, self.executor, lambda: bar is None or bar.update())
        owners = [subset for subset, _ in batches]
        parts = {subset: [self.outcomes[subset]] if self.count(subset) else [] for subset in owners}
        for subset, part in zip(owners, done, strict=True):
            parts[subset].append(part)
        self.outcomes |= {subset: Outcomes.join(each) for subset, each in parts.items()}

    def forecast(self, subset: Subset) -> Forecast:
        """In the user's units."""
        experiment, outcomes = self.experiment, self.outcomes[subset]
        model, unit, widen = experiment.model, experiment.unit, experiment.widen
        return Forecast(
            model.parameters,
            tuple(model.responses[j] for j in subset),
            widen(unit, 1),
            widen(outcomes.covariance.mean(0) * unit[:, None] * unit, 2),
            widen(outcomes.stderr() * unit[:, None] * unit, 2),
            widen(outcomes.covariance.diagonal(dim1=-2, dim2=-1) * unit.square(), 1),
            widen(outcomes.error * unit, 1),
            widen(outcomes.rank, 1, fill=0.5),
        )

    def work(self, subset: Subset, total: int) -> float:
        """What bringing a subset up to `total` replicates would take, at most."""
        return float(self.outcomes[subset].work.mean()) * (total - self.count(subset))

    def value(self, subset: Subset, count: int | None = None) -> float:
        """The criterion of Eq. 10, over the first `count` replicates."""
        outcomes = self.outcomes[subset].first(count or self.count(subset))
        return float(self.criterion(outcomes.covariance.mean(0), outcomes.prediction.mean()))

    def stderr(self, subset: Subset, against: Subset | None = None) -> float:
        """Of the criterion, or of its difference from another subset's on the same replicates."""
        both = [subset] if against is None else [subset, against]
        count = min(map(self.count, both))
        left_out, shared = zip(*(self._jackknife(each, count) for each in both), strict=True)
        values = left_out[0] if against is None else left_out[0] - left_out[1]
        return float(((len(values) - 1) * values.var(correction=0) + sum(shared)).sqrt())

    def _jackknife(self, subset: Subset, count: int) -> tuple[Tensor, Tensor]:
        """The criterion without each group of replicates, and its variance from shared nodes."""
        outcomes = self.outcomes[subset].first(count)

        group = (
            torch.arange(count, device=outcomes.error.device)
            * min(_JACKKNIFE_GROUPS, count)
            // count
        )
        outside = (group != group.unique()[:, None]).double()
        outside /= outside.sum(-1, keepdim=True)

        def left_out(values: Tensor) -> Tensor:
            return torch.tensordot(outside, values, 1)

        mean, shift = outcomes.covariance.mean(0), (outcomes.shared_error.mean(0) / count).sqrt()
        # A prediction's variance is taken to share the covariance's relative error.
        stretch = torch.stack([mean.new_ones(()), 1 + shift.trace() / mean.trace()])
        pair = torch.stack([mean, mean + shift.diagonal().diag()])
        change = self.criterion(pair, outcomes.prediction.mean() * stretch).diff()[0]
        values = self.criterion(left_out(outcomes.covariance), left_out(outcomes.prediction))
        return values, change**2
