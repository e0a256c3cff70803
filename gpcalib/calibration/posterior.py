"""The result of a calibration."""

import math
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib import plots
from gpcalib.calibration.best_fit import BestFit, best_fit
from gpcalib.calibration.export import Predictive, to_arviz
from gpcalib.calibration.flags import Flag, quick_flags
from gpcalib.calibration.misfit import Misfit, misfit_of
from gpcalib.calibration.prediction import Prediction, Predictor, Reality
from gpcalib.calibration.predictive import draw_readings, held_out_log_density
from gpcalib.calibration.program import Program
from gpcalib.data.categories import label_of
from gpcalib.data.display import Tabular
from gpcalib.data.experiments import Experiments, Labels, along, experiments_in
from gpcalib.data.names import Names, check_choice, check_count, listing, locate
from gpcalib.data.tables import TableLike
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.conditional import QUANTITIES
from gpcalib.model.correlations import response_correlations
from gpcalib.model.likelihood import Likelihood
from gpcalib.model.logs.condensing import Condensed, LearnedNoise
from gpcalib.model.measurements import Measurements, Readings, Tables
from gpcalib.model.priors import Values
from gpcalib.numerics.random import resolve_seed, seeded
from gpcalib.plots.types import Panels
from gpcalib.samplers.adaptive import SamplerRecord

__all__ = ["Estimates", "Posterior"]

_QUICK_DRAWS, _MOST_CORRELATED = 64, 30
_DECADES = 1.5


class Estimates(NamedTuple):
    mean: Tensor
    covariance: Tensor
    ess: Tensor
    r_hat: Tensor


class Posterior(Tabular):
    """Draws of θ and of the hyperparameters, in the user's units.

    Attributes:
        samples: θ, `n x r`.
        mean, covariance, sd: θ's moments.
        ess, r_hat: for each parameter, the worse of the figures for its location and its spread.
            Quadrature has no chains, so its `r_hat` is NaN.
        record: what ran and what it measured, or `None` if loaded from a file of format 1.
        draws: every site of the Pyro program, each `chains x draws x length`. `discrepancy_sd` and
            `noise_sd` hold every response's, and give the typical size of those that vary with x.
    """

    def __init__(
        self,
        model: CalibrationModel,
        tables: Tables,
        method: str,
        draws: Values,
        estimates: Estimates,
        record: SamplerRecord | None = None,
        offset: Tensor | None = None,
        condensed: Condensed | None = None,
    ) -> None:
        self.record, self.offset, self.condensed = record, offset, condensed
        self.model, self.tables, self.method, self.draws = model, tables, method, draws
        self.mean, self.covariance, self.ess, self.r_hat = estimates
        self.samples, self.sd = draws["theta"].flatten(0, 1), self.covariance.diagonal().sqrt()

    @cached_property
    def _readings(self) -> Readings:
        return Readings(
            self.model, self.condensed.tables if self.condensed else self.tables, self.offset
        )

    @cached_property
    def data(self) -> Measurements:
        return self._readings.data

    @property
    def contraction(self) -> Tensor:
        """1 − posterior variance / prior variance: near 0 where the data said nothing."""
        return 1 - self.covariance.diagonal() / self.model.prior_covariance.diagonal()

    def interval(self, level: float = 0.95) -> Tensor:
        """The central interval of each parameter, `2 x r`."""
        _check_level(level)
        return self.samples.quantile(self.samples.new_tensor([1 - level, 1 + level]) / 2, dim=0)

    def summary(self, level: float = 0.95, *, terms: bool = False) -> pd.DataFrame:
        """One row for each parameter, and with `terms` for their unknowns too, such as a gain."""
        table = self._table(self.samples, pd.Index(self.model.parameters, name="parameter"), level)
        figures = {"mean": self.mean, "sd": self.sd, "contraction": self.contraction}
        figures |= {"ess": self.ess.round(), "r_hat": self.r_hat}
        rows = [table.assign(**{name: figure.tolist() for name, figure in figures.items()})]
        for name in (name for term in self.model.terms if terms for name in term.priors()):
            if (prior := self.model.priors[name]).size:
                own = self.draws[name].flatten(0, 1)
                row = self._table(own, pd.Index([name], name="parameter"), level)
                rows.append(
                    row.assign(contraction=float(1 - own.var() / prior.reference_draws.var()))
                )
        return pd.concat(rows)

    @staticmethod
    def _table(samples: Tensor, index: pd.Index, level: float) -> pd.DataFrame:
        _check_level(level)
        array = samples.cpu().numpy()
        ends = {
            f"{50 * (1 + sign * level):.4g}%": np.quantile(array, (1 + sign * level) / 2, 0)
            for sign in (-1, 1)
        }
        return pd.DataFrame({"mean": array.mean(0), "sd": array.std(0, ddof=1)} | ends, index)

    def learned_noise(self) -> pd.DataFrame:
        """What each long log showed of its noise, of variance `constant`² + (`proportion` × y)².

        The `correlated_share` of that wanders `along` an input, with this `lengthscale`.
        """
        table = pd.DataFrame(
            self.condensed.noise if self.condensed else [], columns=LearnedNoise._fields
        )
        table["along"] = table["along"].map(dict(enumerate(self.model.labels("input"))))
        table["response"] = table["response"].map(dict(enumerate(self.model.responses)))
        return table.set_index("response")

    def to_frame(self) -> pd.DataFrame:
        """The samples of θ, one column for each parameter."""
        return pd.DataFrame(self.samples.cpu().numpy(), columns=self.model.parameters, copy=True)

    def thinned(self, count: int) -> Values:
        """Up to `count` evenly spaced draws of every site."""
        count = min(check_count(count, "draws", 2, 10**9), len(self.samples))
        kept = torch.arange(count, device=self.samples.device) * len(self.samples) // count
        return {name: value.flatten(0, 1)[kept] for name, value in self.draws.items()}

    def predictor(self, draws: int) -> Predictor:
        return Predictor(self.model, self.data, self.thinned(draws), self.method)

    def predict(
        self,
        x: TableLike = None,
        *,
        quantity: str = "reality",
        level: float = 0.95,
        draws: int = 1000,
    ) -> Prediction:
        """Every response at the settings `x`, measured or not, integrated over the posterior.

        Args:
            quantity: `"reality"` (η + δ), the calibrated `"simulator"` (η), the `"discrepancy"`
                (δ), or a new `"measurement"` (η + δ + ε, with the model's noise).
            draws: how many posterior draws to mix.
        """
        return self._prediction(self.predictor(draws), x, quantity, level, self.tables)

    def _prediction(
        self, predictor: Predictor, x: TableLike, quantity: str, level: float, shown: Tables
    ) -> Prediction:
        check_choice(quantity, QUANTITIES, "quantity")
        _check_level(level)
        space = self.model.emulator.input_space
        settings = space.settings(x)
        mean, sd, lower, upper = predictor.marginals(settings, quantity, level)
        names = (space.names, self.model.responses)
        measured = (shown.x.clone(), shown.y.clone())
        has_both = quantity == "reality" and self.model.delta and not self.model.varying
        alone = predictor.simulated(settings, self.mean) if has_both else None
        band = mean, sd, lower, upper
        return Prediction(
            quantity, level, *names, settings, *band, measured, space.levels, space.bounds, alone
        )

    def best_fit(
        self,
        x: TableLike = None,
        *,
        responses: Names | None = None,
        draws: int = 200,
        seed: int | None = 0,
    ) -> BestFit:
        """The θ that brings the simulator alone nearest to reality, with its uncertainty.

        Put this θ into the simulator if you will use that without a discrepancy. The fit is by
        least squares, with each response in units of its spread.

        Args:
            x, responses: where the simulator should be good; by default, where you measured. Of
                over 256 values, an even share is used.
        """
        return best_fit(self._typical(draws), self.tables, x, responses, resolve_seed(seed))

    def misfit(self, *, experiments: Labels = None) -> Misfit:
        """The residuals from reality and from the simulator alone, at up to 1000 of the rows.

        Args:
            experiments: a label for each measured row, which colours the plot.
        """
        thetas = self.mean, self.best_fit().theta
        grouped = self.experiments(experiments)
        return misfit_of(self._typical(2), self.tables, grouped, self._fitted, thetas)

    def _typical(self, draws: int) -> Predictor:
        return self.predictor(draws)

    def _fitted(self, rows: np.ndarray) -> Tensor:
        """Reality's mean at some measured rows."""
        return self.predictor(_QUICK_DRAWS).marginals(self.tables.x[rows], "reality", 0.5)[0]

    def reality(self, *, draws: int = 128) -> Reality:
        """The real system as a BoTorch `Model` over x, for optimising it."""
        return Reality(self.predictor(draws))

    def to_arviz(self, *, predictive: bool = True) -> Any:
        """ArviZ's `InferenceData` (0.x) or `DataTree` (1.x) of θ and the uncertain sites.

        Where a parameter has the name of a site or dimension, that gets an underscore added. ArviZ
        reserves `chain` and `draw`, so there the parameter does.

        Args:
            predictive: add the `measurements`, simulated ones, and each one's log density given
                the others, for `plot_ppc` and `loo`. It takes two evaluations for each draw.
        """
        self.model.check_unchanged()
        return to_arviz(self.model, self.draws, self._predictive() if predictive else None)

    def _predictive(self) -> Predictive:
        predictor, readings = self.predictor(len(self.samples)), self._readings
        likelihood = Likelihood(self.model, readings.design, coupled=predictor.coupled)
        given = readings, likelihood, predictor.sampled, predictor.draws
        with seeded(0, self.model.device):
            drawn = draw_readings(*given)
        return Predictive(
            readings.row, readings.response, readings.values, drawn, held_out_log_density(*given)
        )

    def experiments(self, stated: Labels = None) -> Experiments:
        """Which measured rows belong together, by these labels or else by their settings."""
        x, space = self.tables.x.cpu().numpy(), self.model.emulator.input_space
        if stated is None:
            x, names = (x, space.names) if len(space) else (np.zeros((len(x), 1)), ("",))
            return experiments_in(x, names, space.levels, along(x))
        cells = [label_of(cell) for cell in np.ravel(np.asarray(stated))]
        if len(cells) != len(x) or None in cells:
            raise ValueError(
                f"experiments must hold a label for each of the {len(x)} measured rows, "
                "as table[column] does"
            )
        of_row, labels = pd.factorize(np.array(cells, dtype=object))
        return Experiments(of_row, list(labels))

    def program(self, model: CalibrationModel) -> Program:
        """Of the same measurements under a similar model, for the default method."""
        return Program(model, self.tables, "bayes", self.condensed)

    def plot(self, axes: "Panels | None" = None, *, parameters: Names | None = None) -> np.ndarray:
        """Each parameter's posterior against its prior."""
        return plots.marginals(*self._for_plot(parameters), axes)

    def plot_pairs(
        self, axes: "Panels | None" = None, *, parameters: Names | None = None
    ) -> np.ndarray:
        """Every pair of parameters against the prior, with the marginals on the diagonal."""
        return plots.pairs(*self._for_plot(parameters), axes)

    def plot_correlations(
        self, axes: "Panels | None" = None, *, responses: Names | None = None
    ) -> np.ndarray:
        """How up to 30 responses move together: in the simulator as θ varies, and in δ."""
        names = self.model.responses
        shown = sorted(
            locate(names if responses is None else responses, names, "responses", "response")
        )
        if not 1 < len(shown) <= _MOST_CORRELATED:
            raise ValueError(f"this plot takes 2 to {_MOST_CORRELATED} responses, not {len(shown)}")
        found = response_correlations(self.model, self.thinned(_QUICK_DRAWS), shown)
        matrices = {name: matrix.cpu().numpy() for name, matrix in found.items()}
        return plots.correlations(matrices, [names[j] for j in shown], axes)

    def _for_plot(self, parameters: Names | None) -> tuple[Any, Any, list[str]]:
        """A parameter whose prior spans decades is shown by its logarithm."""
        model = self.model
        shown, prior = model.locate_parameters(parameters), model.prior_samples
        logged = model.local.logarithmic & (model.local.range > _DECADES * math.log(10))
        drawn, prior = (t.log10().where(logged, t)[:, shown].cpu() for t in (self.samples, prior))
        names = [
            f"log10 {name}" if log else name
            for name, log in zip(model.parameters, logged, strict=True)
        ]
        return drawn.numpy(), prior.numpy(), [names[i] for i in shown]

    @cached_property
    def flags(self) -> list[Flag]:
        """Those of `check`'s flags that take no time to find."""
        return quick_flags(self.model, self.samples, self.tables)

    def _footnote(self) -> str:
        more = f" (and {len(self.flags) - 1} more)" * (len(self.flags) > 1)
        return f"Take care: {self.flags[0].words}{more}. See gc.check." if self.flags else ""

    def _shown(self) -> pd.DataFrame:
        return self.summary(terms=True)

    def _caption(self) -> str:
        count = int(self.tables[1].isfinite().sum())
        names = listing(compress(self.model.responses, self.tables.y.isfinite().any(0)), 6)
        return f"Posterior from {count} measurements of {names} (method {self.method!r})"


def _check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, not {level!r}")
