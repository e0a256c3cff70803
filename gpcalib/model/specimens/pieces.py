"""Specimens' readings, cut into pieces of one length so that they are simulated in one batch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.categories import label_of
from gpcalib.data.tables import Table, align
from gpcalib.emulation.gp.runs import occurrence
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.logs.autoregression import Series
from gpcalib.model.measurements import Tables

__all__ = ["MAX_SPECIMENS", "Pieces", "Specimens", "read_specimens"]

MAX_SPECIMENS, _MAX_READINGS = 2000, 50_000
_LONG_SERIES = 30  # readings, from which the noise may be autocorrelated


class Specimens(NamedTuple):
    labels: tuple[str, ...]
    of_row: Tensor  # each measured row's position among them


def read_specimens(stated: Any, sources: Sequence[Any], y: Table) -> Specimens:
    """From one label for each row of `y`, or the name of a column in one of the user's tables."""
    if isinstance(stated, str):
        if not (having := [each for each in sources if hasattr(each, "keys") and stated in each]):
            raise ValueError(f"specimens names {stated!r}, but x has no such column, and nor has y")
        stated = having[0][stated]
    stated = stated.squeeze(axis=1) if isinstance(stated, pd.DataFrame) else stated
    if np.ndim(stated) != 1:
        raise ValueError("specimens must hold one label for each row of y")
    index = stated.index if isinstance(stated, pd.Series) else None
    cells = [label_of(cell) for cell in (stated.tolist() if hasattr(stated, "tolist") else stated)]
    align(y, Table("specimens", torch.empty(len(cells), 0), (), index))
    rows = y.values.isfinite().any(-1).nonzero()[:, 0].tolist()
    if missing := [row for row in rows if cells[row] is None]:
        raise ValueError(f"specimens: row {y.label(missing[0])} has measurements, but no label")
    positions, labels = pd.factorize(np.array([cells[row] for row in rows], dtype=object))
    if len(labels) < 2:
        raise ValueError(
            f"specimens holds only {labels[0]!r}, and a single specimen shows no scatter; "
            "calibrate it without varying, or measure more"
        )
    if len(labels) > MAX_SPECIMENS or y.values.isfinite().sum() > _MAX_READINGS:
        raise ValueError(
            f"the limits are {MAX_SPECIMENS} specimens and {_MAX_READINGS} of their values"
        )
    return Specimens(tuple(labels), torch.from_numpy(positions))


class Pieces:
    """Each is some rows of one specimen. Its *cells* are those rows for each response in turn.

    Attributes:
        x: `pieces x rows x d`, on the unit scale.
        y, known, valid, row: `pieces x cells`: the standardised values, any known variances, which
            cells hold a value, and their rows in the tables.
        gaps: each cell's distance from the reading before it, in median steps. `None` unless the
            series are long.
    """

    def __init__(self, model: CalibrationModel, tables: Tables, specimens: Specimens) -> None:
        emulator, specimen = model.emulator, specimens.of_row.to(model.device)
        self.count, sizes = len(specimens.labels), specimen.bincount()
        self.responses = tables.y.isfinite().any(0).nonzero()[:, 0]
        mean = math.ceil(len(specimen) / self.count)
        length = int(sizes.max()) if sizes.max() <= 1.3 * mean else math.ceil(mean / 3)
        turn = occurrence(specimen)
        keys, piece = (specimen * len(turn) + turn // length).unique(return_inverse=True)
        self.specimen, rows = keys // len(turn), turn.new_full((len(keys), length), -1)
        rows[piece, turn % length] = torch.arange(len(turn), device=turn.device)
        present = (rows >= 0).repeat(1, len(self.responses))
        rows = rows.where(rows >= 0, rows[:, :1])
        self.x = emulator.input_space.to_unit(tables.x)[rows]
        self.row = rows.repeat(1, len(self.responses))
        self.response = self.responses.repeat_interleave(length).expand_as(self.row)
        y, unit = tables.y[self.row, self.response], emulator.scale[self.response]
        self.valid = present & y.isfinite()
        self.y = ((y - emulator.centre[self.response]) / unit).where(self.valid, 0.0)
        self.known = (tables.noise_sd[self.row, self.response] / unit).square().nan_to_num()
        self._link(model, tables, specimen)

    def _link(self, model: CalibrationModel, tables: Tables, specimen: Tensor) -> None:
        cells = self.valid.flatten().nonzero()[:, 0]
        row, response = self.row.flatten()[cells], self.response.flatten()[cells]
        series = Series.of(
            tables.x[row], model.emulator.input_space, specimen[row] * tables.y.shape[-1] + response
        )
        self.gaps: Tensor | None = None
        if len(cells) >= _LONG_SERIES * (1 + np.isinf(series.gaps).sum()):
            cells, gaps = cells[series.order], self.y.new_tensor(series.gaps)
            self.before = torch.zeros_like(self.row).flatten().index_copy(0, cells[1:], cells[:-1])
            steps = gaps / gaps[gaps.isfinite()].median()
            self.gaps = torch.full_like(self.y, 1e30).put(cells[1:], steps.clamp(1e-3, 1e30))

    @property
    def noisy(self) -> list[int]:
        """The responses whose noise the model states."""
        return self.response[self.valid & (self.known == 0)].unique().tolist()

    def by_specimen(self, values: Tensor, dim: int) -> Tensor:
        """Sums over each specimen's pieces."""
        if len(self.specimen) == self.count:
            return values
        shape = list(values.shape)
        shape[dim] = self.count
        return values.new_zeros(shape).index_add(dim, self.specimen, values)
