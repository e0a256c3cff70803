"""How far the measurements lie from reality, and from the simulator on its own."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd
from torch import Tensor

from gpcalib import plots
from gpcalib.calibration.prediction import Predictor, horizontal
from gpcalib.data.columns import Space
from gpcalib.data.display import Tabular
from gpcalib.data.experiments import Experiments
from gpcalib.model.measurements import Tables
from gpcalib.numerics.random import even_share
from gpcalib.plots.types import Panels

__all__ = ["Misfit", "misfit_of"]

_MOST_ROWS = 1000


@dataclass(frozen=True, repr=False, eq=False)
class Misfit(Tabular):
    """The measurements less three predictions of them, each `rows x m` in the user's units.

    Attributes:
        reality: the simulator with its discrepancy, over the posterior.
        simulator, best_fit: the simulator alone, at θ's posterior mean and at `best_fit()`.
    """

    inputs: Space
    responses: tuple[str, ...]
    x: Tensor
    experiments: Experiments
    reality: Tensor
    simulator: Tensor
    best_fit: Tensor

    def to_frame(self) -> pd.DataFrame:
        """The root mean squares, for each measured response."""
        names = "reality", "simulator", "best_fit"
        columns = {name: getattr(self, name).square().nanmean(0).sqrt().tolist() for name in names}
        return pd.DataFrame(columns, pd.Index(self.responses, name="response"))

    def plot(self, axes: "Panels | None" = None, *, along: str | None = None) -> np.ndarray:
        """The residuals from reality and from the simulator, one axes for each response."""
        places, _, axis = horizontal(
            self.x, self.inputs.names, self.inputs.levels, self.inputs.bounds, along
        )
        values = np.stack([each.cpu().numpy() for each in (self.reality, self.simulator)])
        found = plots.Series(places, self.experiments.of_row, values)
        return plots.residuals(found, self.experiments.labels, axis, self.responses, axes)

    def _caption(self) -> str:
        return "Root mean square misfit of reality, and of the simulator alone at two values of θ"


def misfit_of(
    predictor: Predictor,
    tables: Tables,
    experiments: Experiments,
    fitted: Callable[[np.ndarray], Tensor],
    thetas: tuple[Tensor, Tensor],
) -> Misfit:
    rows, model = even_share(len(tables.x), _MOST_ROWS), predictor.model
    x, y = tables.x[rows], tables.y[rows]
    reality = fitted(rows)
    fits, kept = (
        [reality, *(predictor.simulated(x, theta) for theta in thetas)],
        y.isfinite().any(0),
    )
    own, names = (
        experiments._replace(of_row=experiments.of_row[rows]),
        tuple(compress(model.responses, kept)),
    )
    return Misfit(model.emulator.input_space, names, x, own, *((y - fit)[:, kept] for fit in fits))
