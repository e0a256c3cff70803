"""The result of forecasting one experiment."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from torch import Tensor

from gpcalib import plots
from gpcalib.data.display import Tabular
from gpcalib.data.names import listing
from gpcalib.plots.types import Panels

__all__ = ["Forecast"]


@dataclass(frozen=True, repr=False, eq=False)
class Forecast(Tabular):
    """Eq. 10 and its audit, in the user's units.

    Attributes:
        covariance, stderr: the expected posterior covariance and its Monte Carlo error, `r x r`.
        variances: each replicate's posterior variances, `replicates x r`.
        errors: each replicate's posterior mean less its true θ.
        ranks: each replicate's posterior probability below its true θ.
        weights: how much each replicate counts, with a mean of 1. They differ under the default
            discrepancy, whose rare large values matter most and so are simulated more often.
        assumptions, seed: what it rests on, in words for a `report`, and the seed that was used.
    """

    parameters: tuple[str, ...]
    responses: tuple[str, ...]
    prior_sd: Tensor
    covariance: Tensor
    stderr: Tensor
    variances: Tensor
    errors: Tensor
    ranks: Tensor
    weights: Tensor
    assumptions: dict[str, str] = field(default_factory=dict)
    seed: int | None = None

    @property
    def replicates(self) -> int:
        return len(self.errors)

    @property
    def sd(self) -> Tensor:
        return self.covariance.diagonal().sqrt()

    @property
    def sd_stderr(self) -> Tensor:
        return (self.stderr.diagonal() / (2 * self.sd)).nan_to_num()

    @property
    def rmse(self) -> Tensor:
        """The real error of the posterior mean. An honest method's matches `sd`."""
        return self._average(self.errors.square()).sqrt()

    @property
    def rmse_stderr(self) -> Tensor:
        scatter = (self.weights[:, None] * (self.errors.square() - self.rmse.square())).std(0)
        return (scatter / (2 * self.rmse * self.replicates**0.5)).nan_to_num()

    @property
    def coverage(self) -> Tensor:
        """The share of the central 95% intervals that held the true θ."""
        return self._average(((self.ranks - 0.5).abs() <= 0.475).double())

    def _average(self, values: Tensor) -> Tensor:
        return self.weights @ values / self.replicates

    def to_frame(self) -> pd.DataFrame:
        """One row for each parameter."""
        names = "prior_sd", "sd", "sd_stderr", "rmse", "rmse_stderr", "coverage"
        index = pd.Index(self.parameters, name="parameter")
        return pd.DataFrame({name: getattr(self, name).tolist() for name in names}, index)

    @property
    def uncertain(self) -> pd.DataFrame:
        """The same, without any parameters that are held fixed."""
        return self.to_frame().query("prior_sd > 0")

    def plot(self, axes: "Panels | None" = None) -> np.ndarray:
        """A histogram of the replicates' posterior sds, for each uncertain parameter."""
        shown = self.prior_sd.nonzero().flatten().tolist()
        sds, mean = (t[..., shown].cpu().numpy() for t in (self.variances.sqrt(), self.sd))
        names, weights = [self.parameters[i] for i in shown], self.weights.cpu().numpy()
        return plots.replicate_sds(sds, weights, mean, names, axes)

    def _caption(self) -> str:
        return f"Forecast for {listing(self.responses)}, from {self.replicates} replicates"
