"""What a loop was told of the problem, which turns its journal into tables and a model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from gpcalib.data.columns import Space, frame_of
from gpcalib.data.long_tables import spread_out
from gpcalib.data.names import check_distinct
from gpcalib.data.tables import TableLike, by_name, read_columns
from gpcalib.emulation.curves.reading import GridLike
from gpcalib.emulation.fit import fit_emulator
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.parameters import read_prior
from gpcalib.planning.runs.journal import Journal

__all__ = ["Study"]


class Study:
    """It holds no runs itself.

    Args:
        space, inputs: the columns `[x, θ]` of a run, and how many of them are inputs.
        beliefs: arguments of `CalibrationModel`.
    """

    def __init__(
        self,
        space: Space,
        inputs: int,
        responses: tuple[str, ...],
        grid: GridLike | None,
        log: tuple[str, ...],
        beliefs: dict[str, Any],
    ) -> None:
        check_distinct(
            [*space.names, *responses, "error"], "inputs, parameters, responses and 'error'"
        )
        self.space, self.inputs, self.responses = space, inputs, responses
        self.grid, self.log, self.beliefs = grid, log, dict(beliefs)
        by_name(beliefs.get("noise_sd"), responses, "noise_sd", "response")
        # Runs that succeed may span less than the ranges, and a default prior would follow them.
        prior = read_prior(beliefs.get("prior"), self._columns(slice(inputs, None)))
        self.beliefs["prior"] = prior.beliefs

    def _columns(self, some: slice) -> Space:
        space = self.space
        return replace(space, names=space.names[some], low=space.low[some], high=space.high[some])

    @property
    def header(self) -> dict[str, Any]:
        axes = {
            str(n): np.ravel(v).tolist()
            for n, v in dict({} if self.grid is None else self.grid).items()
        }
        columns = {"columns": self.space.names, "levels": self.space.levels}
        return columns | {"responses": self.responses, "grid": axes}

    def check_measurements(self, x: TableLike, y: TableLike) -> None:
        """What can be checked before any run is spent."""
        read_columns(
            spread_out(x if y is None else y, self.responses, None)[0],
            self.responses,
            "y",
            subset=True,
        )
        if self.grid is None:
            self._columns(slice(self.inputs)).read(x, "x")

    def _design(self, journal: Journal) -> pd.DataFrame:
        points = torch.tensor(journal.points, dtype=torch.float64)
        return frame_of(points, self.space.names, self.space.levels)

    def _values(self, journal: Journal) -> np.ndarray:
        """`runs x responses x points`. A curve that stopped early is padded with NaN."""
        longest = max(values.shape[-1] for values in journal.values.values())
        table = np.full((len(journal.points), len(self.responses), longest), np.nan)
        for number, values in journal.values.items():
            table[number, :, : values.shape[-1]] = values
        return table

    def table(self, journal: Journal) -> pd.DataFrame:
        table = self._design(journal).rename_axis("run")
        if self.grid is None:
            table[list(self.responses)] = self._values(journal)[..., 0]
        return table.assign(error=pd.Series(journal.errors, dtype=object))

    def model(self, journal: Journal) -> CalibrationModel:
        design, values = self._design(journal), self._values(journal)
        curves = values[..., 0] if self.grid is None else values
        emulator = fit_emulator(
            design.iloc[:, : self.inputs] if self.inputs else None,
            design.iloc[:, self.inputs :],
            dict(zip(self.responses, curves.swapaxes(0, 1), strict=True)),
            grid=self.grid,
            log=self.log or None,
            progress=False,
        )
        return CalibrationModel(emulator, **self.beliefs)
