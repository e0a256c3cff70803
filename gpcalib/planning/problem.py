"""A batch of replicates, as a set of densities for the per-replicate methods."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.conditional import Targets
from gpcalib.calibration.likelihood import Errors, Likelihood
from gpcalib.calibration.measurements import Measurements
from gpcalib.calibration.priors import Values
from gpcalib.numerics.batching import select
from gpcalib.planning.experiment import Experiment, Proposal

__all__ = ["Problem"]


class Problem(NamedTuple):
    """Methods take values as `len(rows) x count x length`, each against its own replicate.

    Attributes:
        truth: the generating θ, scaled.
        errors: each replicate's own estimate of φ, under the modular method.
    """

    experiment: Experiment
    likelihood: Likelihood
    targets: Targets | None
    proposal: Proposal
    data: Measurements
    truth: Tensor
    errors: Errors | None = None

    def rows(self, index: Tensor | tuple[Tensor, None]) -> "Problem":
        data = self.data._replace(means=self.data.means[index], squares=self.data.squares[index])
        errors = self.errors and Errors._make(t if t is None else t[index] for t in self.errors)
        return self._replace(data=data, truth=self.truth[index], errors=errors)

    def log_likelihood(self, values: Values, rows: Tensor) -> Tensor:
        return self._in_chunks(Problem._log_likelihood, values, rows)

    def predictions(self, values: Values, rows: Tensor) -> Tensor:
        """The targets' conditional means and variances, stacked in the last dimension."""
        return self._in_chunks(Problem._predictions, values, rows)

    def _log_likelihood(self, values: Values) -> Tensor:
        return self.likelihood.log_prob(self.data, values, errors=self.errors)

    def _predictions(self, values: Values) -> Tensor:
        assert self.targets is not None
        likelihood = self.likelihood
        y, moments = likelihood.layout.arrange(self.data.means), likelihood.moments(values["theta"])
        mean, covariance = self.targets.predict(
            moments, self.errors or likelihood.errors(values), y
        )
        return torch.stack([mean[..., 0], covariance[..., 0, 0]], -1)

    def _in_chunks(
        self, function: Callable[["Problem", Values], Tensor], values: Values, rows: Tensor
    ) -> Tensor:
        count, size = values["theta"].shape[1], self.likelihood.chunk()
        step, results = max(1, size // count), []
        for start in range(0, len(rows), step):
            own, problem = slice(start, start + step), self.rows((rows[start : start + step], None))
            pieces = [select(values, (own, slice(i, i + size))) for i in range(0, count, size)]
            results.append(torch.cat([function(problem, piece) for piece in pieces], 1))
        return torch.cat(results)
