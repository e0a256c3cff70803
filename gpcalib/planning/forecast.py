"""`preposterior`: the posterior covariance to expect from an experiment not yet done."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from gpcalib import plots
from gpcalib.data.display import Tabular
from gpcalib.data.names import listing
from gpcalib.data.tables import TableLike
from gpcalib.numerics.parallel import progress_bar
from gpcalib.numerics.random import resolve_seed
from gpcalib.planning.criteria import Criterion
from gpcalib.planning.experiment import Experiment, Source
from gpcalib.planning.study import Study, Subset, check_replicates

__all__ = ["Forecast", "preposterior"]

_ROUNDS = (400, 800, 1600, 3200, 6400)
_SD_TOLERANCE = 0.02


@dataclass(frozen=True, repr=False, eq=False)
class Forecast(Tabular):
    """Eq. 10 and its audit, in the user's units.

    Attributes:
        covariance, stderr: the expected posterior covariance and its Monte Carlo error, `r x r`.
        variances: each replicate's posterior variances, `replicates x r`.
        errors: each replicate's posterior mean less its true θ.
        ranks: each replicate's posterior probability below its true θ.
    """

    parameters: tuple[str, ...]
    responses: tuple[str, ...]
    prior_sd: Tensor
    covariance: Tensor
    stderr: Tensor
    variances: Tensor
    errors: Tensor
    ranks: Tensor

    @classmethod
    def of(cls, study: Study, subset: Subset) -> "Forecast":
        experiment, outcomes = study.experiment, study.outcomes[subset]
        model, unit, widen = experiment.model, experiment.unit, experiment.widen
        return cls(
            model.parameters,
            tuple(model.responses[j] for j in subset),
            widen(unit, 1),
            widen(outcomes.covariance.mean(0) * unit[:, None] * unit, 2),
            widen(outcomes.stderr() * unit[:, None] * unit, 2),
            widen(outcomes.covariance.diagonal(dim1=-2, dim2=-1) * unit.square(), 1),
            widen(outcomes.error * unit, 1),
            widen(outcomes.rank, 1, fill=0.5),
        )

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
        return self.errors.square().mean(0).sqrt()

    @property
    def rmse_stderr(self) -> Tensor:
        return (self.errors.square().std(0) / (2 * self.rmse * self.replicates**0.5)).nan_to_num()

    @property
    def coverage(self) -> Tensor:
        """The share of the central 95% intervals that held the true θ."""
        return ((self.ranks - 0.5).abs() <= 0.475).double().mean(0)

    def to_frame(self) -> pd.DataFrame:
        """One row for each parameter."""
        names = "prior_sd", "sd", "sd_stderr", "rmse", "rmse_stderr", "coverage"
        index = pd.Index(self.parameters, name="parameter")
        return pd.DataFrame({name: getattr(self, name).tolist() for name in names}, index)

    def plot(self, axes: Any = None) -> Any:
        """A histogram of the replicates' posterior sds, for each uncertain parameter."""
        shown = self.prior_sd.nonzero().flatten().tolist()
        sds, mean = (t[..., shown].cpu().numpy() for t in (self.variances.sqrt(), self.sd))
        return plots.replicate_sds(sds, mean, [self.parameters[i] for i in shown], axes)

    def _caption(self) -> str:
        return f"Forecast for {listing(self.responses)}, from {self.replicates} replicates"


@torch.inference_mode(False)
def preposterior(
    model: Source,
    x: TableLike,
    responses: Any,
    *,
    method: str = "bayes",
    replicates: int | None = None,
    theta: TableLike = None,
    seed: int | None = 0,
    progress: bool | None = None,
    executor: Executor | None = None,
) -> Forecast:
    """Simulate the experiment many times, calibrate each, and average (Fig. 3, Eq. 10).

    Args:
        model: a `CalibrationModel`, or a `Posterior` to add measurements to.
        x: the planned settings, which may repeat, or `None` if there are no inputs.
        responses: the names of those to measure at every setting.
        method: `"bayes"` or `"modular"`, as in `calibrate`. Under `"modular"` the model's stated
            hyperparameters only generate the data.
        replicates: by default, from 400 up to 6400 until each sd's Monte Carlo error is under 2%.
        theta: generate the data at this θ, or at these rows in turn, as in Fig. 8.
        executor: runs the batches of replicates; by default this process's threads do.
    """
    experiment = Experiment(model, x)
    subset = experiment.locate_responses(responses)
    fixed = (
        None
        if theta is None
        else experiment.model.emulator.parameter_space.settings(theta, "theta")
    )
    criterion = Criterion(experiment, "trace")
    study = Study(experiment, criterion, method, resolve_seed(seed), executor=executor, theta=fixed)
    replicates = check_replicates(replicates)
    with progress_bar("Forecasting", None, progress) as bar:
        for total in [replicates] if replicates else _ROUNDS:
            study.extend([subset], total, bar)
            forecast = Forecast.of(study, subset)
            if torch.all(forecast.sd_stderr <= _SD_TOLERANCE * forecast.sd):
                break
    return forecast
