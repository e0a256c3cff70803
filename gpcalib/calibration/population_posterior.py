"""The result of calibrating a population of specimens."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib.calibration.export import Predictive
from gpcalib.calibration.population import PopulationProgram
from gpcalib.calibration.posterior import Estimates, Posterior
from gpcalib.calibration.prediction import Prediction, Predictor
from gpcalib.data.categories import label_of
from gpcalib.data.experiments import Experiments, Labels
from gpcalib.data.names import locate
from gpcalib.data.tables import TableLike
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.conditional import Targets
from gpcalib.model.measurements import Measurements, Tables
from gpcalib.model.priors import Values
from gpcalib.model.specimens.common import design_at
from gpcalib.model.specimens.pieces import Specimens
from gpcalib.numerics.batching import in_chunks
from gpcalib.numerics.gaussian import Gaussian
from gpcalib.numerics.random import Stream, sobol_normal
from gpcalib.samplers.adaptive import SamplerRecord

__all__ = ["PopulationPosterior"]

_MISFIT_DRAWS = 32


class PopulationPosterior(Posterior):
    """A `Posterior` whose θ is the population's mean.

    Attributes:
        specimens: their labels, as text, in the order in which they first appear.
        between: draws of the covariance between specimens, `n x v x v`, in the order of `varying`.
    """

    def __init__(
        self,
        model: CalibrationModel,
        tables: Tables,
        draws: Values,
        estimates: Estimates,
        record: SamplerRecord | None,
        membership: Specimens,
        knots: tuple[Tensor, Tensor],
    ) -> None:
        super().__init__(model, tables, "bayes", draws, estimates, record)
        assert model.scatter is not None
        self.membership, self.knots, self.scatter = membership, knots, model.scatter
        self.specimens, self.between = membership.labels, model.scatter.between(self._every)

    @property
    def _every(self) -> Values:
        return {name: value.flatten(0, 1) for name, value in self.draws.items()}

    @cached_property
    def data(self) -> Measurements:
        design = design_at(*self.knots)
        return Measurements(design, 0 * design.known, 0 * design.known)

    @property
    def specimen_samples(self) -> Tensor:
        """Draws of each specimen's θ, `n x specimens x r`."""
        every = self._every
        return self.scatter.theta(every, every["scores"].unflatten(-1, (len(self.specimens), -1)))

    def specimen_summary(self, level: float = 0.95) -> pd.DataFrame:
        """One row for each varying parameter of each specimen."""
        index = pd.MultiIndex.from_product(
            [self.specimens, self.scatter.names], names=["specimen", "parameter"]
        )
        return self._table(
            self.specimen_samples[..., self.scatter.positions].flatten(1), index, level
        )

    def scatter_summary(self, level: float = 0.95) -> pd.DataFrame:
        """The sds and correlations between specimens."""
        names, sd = self.scatter.names, self.between.diagonal(dim1=-2, dim2=-1).sqrt()
        one, other = torch.triu_indices(len(names), len(names), 1).tolist()
        labels = [f"sd of {name}" for name in names]
        labels += [
            f"correlation of {names[i]} and {names[j]}" for i, j in zip(one, other, strict=True)
        ]
        correlations = self.between[:, one, other] / sd[:, one] / sd[:, other]
        return self._table(
            torch.cat([sd, correlations], -1), pd.Index(labels, name="parameter"), level
        )

    def predictor(self, draws: int, specimen: Any = None) -> Predictor:
        values, shape = self.thinned(draws), (len(self.specimens), -1)
        scores = values.pop("scores").unflatten(-1, shape)
        if specimen is None:
            own = sobol_normal(len(scores), scores.shape[-1], 0).to(scores)
        else:
            own = scores[
                :, locate(label_of(specimen) or "", self.specimens, "specimen", "specimen")[0]
            ]
        return _SpecimenPredictor(self.model, self.data, values | {"scores": own}, self.method)

    def predict(
        self,
        x: TableLike = None,
        *,
        quantity: str = "reality",
        level: float = 0.95,
        draws: int = 1000,
        specimen: Any = None,
    ) -> Prediction:
        """As for any posterior: for the `specimen` with this label, or by default for a new one."""
        predictor, shown = self.predictor(draws, specimen), self.tables
        if specimen is not None:
            own = self.membership.of_row == self.specimens.index(label_of(specimen))
            shown = shown._replace(x=shown.x[own], y=shown.y[own])
        return self._prediction(predictor, x, quantity, level, shown)

    def experiments(self, stated: Labels = None) -> Experiments:
        if stated is not None:
            return super().experiments(stated)
        return Experiments(self.membership.of_row.cpu().numpy(), list(self.specimens))

    def _typical(self, draws: int) -> Predictor:
        """Of a specimen at the population's centre."""
        found = self.predictor(draws)
        return found.at(found.draws | {"scores": 0 * found.draws["scores"]})

    def _fitted(self, rows: np.ndarray) -> Tensor:
        """Each row with its own specimen's θ."""
        x, specimen = self.tables.x[rows], self.membership.of_row[rows]
        found = x.new_empty(len(x), len(self.model.responses))
        for number in specimen.unique().tolist():
            predictor = self.predictor(_MISFIT_DRAWS, self.specimens[number])
            found[specimen == number] = predictor.marginals(x[specimen == number], "reality", 0.5)[
                0
            ]
        return found

    def program(self, model: CalibrationModel) -> PopulationProgram:
        return PopulationProgram(model, self.tables, self.membership)

    @torch.no_grad()
    def _predictive(self) -> Predictive:
        """Given each draw of the specimens' θ and of δ, and any reading just before."""
        program, emulator, every = self.program(self.model), self.model.emulator, self._every
        marginal, pieces = program.marginal, program.marginal.pieces
        order = (pieces.row * emulator.num_outputs + pieces.response)[pieces.valid].argsort()
        row, response, y = (t[pieces.valid][order] for t in (pieces.row, pieces.response, pieces.y))

        def moments(values: Values) -> tuple[Tensor, ...]:
            scores = values["scores"].unflatten(-1, (pieces.count, -1))
            found = marginal.readings(
                values | {"theta": values["drifted_theta"]}, scores, values["common"]
            )
            return tuple(part[:, pieces.valid][:, order] for part in found)

        mean, sd = in_chunks(moments, program.chunk, every)
        centre, unit = emulator.centre[response], emulator.scale[response]
        drawn = mean + sd * Stream(0, y.device).normal(*mean.shape)
        log_density = torch.distributions.Normal(mean, sd, False).log_prob(y) - unit.log()
        return Predictive(row, response, centre + unit * y, centre + unit * drawn, log_density)

    def _shown(self) -> pd.DataFrame:
        return pd.concat([super()._shown(), self.scatter_summary()])

    def _caption(self) -> str:
        return f"{super()._caption()}: the mean and scatter of {len(self.specimens)} specimens"


class _SpecimenPredictor(Predictor):
    """Conditions on each draw's common errors, and then moves from the mean θ to the specimen's."""

    def _given(self, targets: Targets, values: Values) -> Gaussian:
        likelihood, scatter, design = targets.likelihood, self.model.scatter, self.data.design
        assert scatter is not None
        drifted = values | {"theta": values["drifted_theta"]}
        grid = likelihood.emulate(drifted["theta"])
        at_knots = likelihood.mean(drifted, grid)[:, likelihood.local, design.setting]
        found = targets.given(drifted, grid, at_knots + values["common"])

        def simulated(own: Values) -> Tensor:
            theta = scatter.theta(own, own["scores"].unsqueeze(-2)).squeeze(-2)
            return targets.cells.read(likelihood.simulate(theta).simulated)

        wanted = values if targets.quantity == "simulator" else drifted
        instead = (
            simulated(values)
            if targets.quantity == "discrepancy"
            else targets.cells.read(grid.simulated)
        )
        return Gaussian(found.mean + simulated(wanted) - instead, found.covariance)
