"""What a loop was told of the problem, which turns its journal into tables and a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.columns import Space, frame_of
from gpcalib.data.long_tables import spread_out
from gpcalib.data.names import check_distinct
from gpcalib.data.tables import CellError, TableLike, by_name, read_columns
from gpcalib.emulation.base import Emulator
from gpcalib.emulation.curves.reading import GridLike
from gpcalib.emulation.fit import fit_emulator
from gpcalib.emulation.gp.fitted import FittedEmulator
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
        self.parameters = space.only(space.names[inputs:])
        # Stated, since the default would be log-uniform if the runs came to look log-spaced.
        self.beliefs["prior"] = read_prior(beliefs.get("prior"), self.parameters).beliefs
        axes = dict({} if grid is None else grid).items()
        self.axes = {str(name): np.ravel(values).tolist() for name, values in axes}

    @property
    def header(self) -> dict[str, Any]:
        columns = {"columns": self.space.names, "levels": self.space.levels}
        return columns | {"responses": self.responses, "grid": self.axes}

    def feasible(self, columns: Mapping[str, Tensor]) -> Tensor:
        """The model's constraint, which sees only the parameters."""
        return self.beliefs["constraint"]({name: columns[name] for name in self.parameters.names})

    def check_measurements(self, x: TableLike, y: TableLike) -> None:
        """What can be checked before any run is spent."""
        values = spread_out(x if y is None else y, self.responses, None)[0]
        read_columns(values, self.responses, "y", subset=True)
        if self.grid is None:
            self.space.only(self.space.names[: self.inputs]).read(x, "x")

    def crossing(self, model: CalibrationModel) -> pd.DataFrame | None:
        """The points of a grid that is so coarse that the emulator takes them as plain inputs."""
        emulator = model.emulator
        if not self.axes or not isinstance(emulator, FittedEmulator):
            return None
        space = emulator.input_space
        settings = frame_of(space.from_unit(emulator.runs.x), space.names, space.levels)
        return settings[list(self.axes)].drop_duplicates()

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
        """A run whose values the fit refuses, such as a code of -999, is recorded as failed."""
        while True:
            try:
                return CalibrationModel(self._fit(journal), **self.beliefs)
            except CellError as error:
                if error.argument != "y":
                    raise
                journal.write(run=int(error.row), error=str(error).split(". ")[0])

    def _fit(self, journal: Journal) -> Emulator:
        ends = zip(self.space.names, self.space.bounds.mT.tolist(), strict=True)
        design, values = self._design(journal), self._values(journal)
        curves = values[..., 0] if self.grid is None else values
        return fit_emulator(
            design.iloc[:, : self.inputs] if self.inputs else None,
            design.iloc[:, self.inputs :],
            dict(zip(self.responses, curves.swapaxes(0, 1), strict=True)),
            grid=self.grid,
            log=self.log or None,
            ranges={name: own for name, own in ends if name not in self.space.levels},
            progress=False,
        )
