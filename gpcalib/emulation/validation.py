"""The result of cross-validating an emulator."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib import plots
from gpcalib.data.display import Tabular
from gpcalib.plots.types import Panels

__all__ = ["CrossValidation"]


@dataclass(frozen=True, repr=False, eq=False)
class CrossValidation(Tabular):
    """Held-out errors in the user's units, `rows x m`, with NaN for a missing or repeated row.

    Attributes:
        simulated: the responses of the rows that have any.
        errors: simulated minus predicted.
        sd: the emulator's own sd for each held-out prediction, nugget included.
    """

    responses: tuple[str, ...]
    simulated: Tensor
    errors: Tensor
    sd: Tensor
    spread: Tensor

    @property
    def standardised(self) -> Tensor:
        """Errors over their sds; an honest emulator's have a root mean square near 1."""
        return self.errors / self.sd

    @property
    def rmse(self) -> Tensor:
        return self.errors.square().nanmean(0).sqrt()

    @property
    def coverage(self) -> Tensor:
        """The share of each response's errors inside the 95% interval."""
        inside = (self.standardised.abs() < 1.959964).double()
        return inside.masked_fill(self.errors.isnan(), torch.nan).nanmean(0)

    def to_frame(self) -> pd.DataFrame:
        """One row for each response."""
        columns = {
            "rmse": self.rmse,
            "rmse / spread": self.rmse / self.spread,
            "standardised rms": self.standardised.square().nanmean(0).sqrt(),
            "coverage": self.coverage,
        }
        index = pd.Index(self.responses, name="response")
        return pd.DataFrame({name: value.tolist() for name, value in columns.items()}, index)

    def plot(self, axes: "Panels | None" = None) -> np.ndarray:
        """Predicted against simulated, with 95% intervals; one axes for each response."""
        simulated, errors, sd = (t.cpu().numpy() for t in (self.simulated, self.errors, self.sd))
        return plots.held_out(simulated, simulated - errors, sd, self.responses, axes)

    def _caption(self) -> str:
        return "Cross-validation, leaving out one run at a time"
