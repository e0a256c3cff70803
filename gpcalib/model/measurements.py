"""The user's measurements, and their reduction to means and sums of squares."""

from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from gpcalib.data.tables import PerName, Table, TableLike, align, read_columns, read_per_cell
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design
from gpcalib.numerics.linalg import LOG_TWO_PI

__all__ = [
    "KnownNoise",
    "Measurements",
    "Readings",
    "Tables",
    "read_measurements",
    "unknown_offset",
]

KnownNoise = TableLike | PerName[float]
Tables = tuple[Tensor, Tensor, Tensor]
"""Settings, responses and known noise sds, in the user's units."""

_FAR_SPREADS, _FAR_SDS = 25, 8  # beyond these a measurement is taken for a slip


class Measurements(NamedTuple):
    """Standardised data for a design; a leading batch holds several data sets."""

    design: Design
    means: Tensor  # ... x N
    squares: Tensor  # ... x m
    offset: Tensor | None = None  # m: what was taken from the means, and belongs to δ

    def rows(self, index: Tensor | tuple[Tensor, None]) -> "Measurements":
        return self._replace(means=self.means[index], squares=self.squares[index])


def read_measurements(
    model: CalibrationModel, x: TableLike, y: TableLike, noise_sd: KnownNoise = None
) -> Tables:
    """Empty rows are left out."""
    emulator = model.emulator
    table = read_columns(y, emulator.responses, "y", subset=True)
    settings = emulator.input_space.read(x, "x", rows=len(table.values))
    align(settings, table)
    measured = table.values.isfinite()
    kept = measured.any(-1)
    if not kept.any():
        raise ValueError("y holds no measurements")
    settings.require_complete(kept)
    noise = read_per_cell(noise_sd, table, y, "noise_sd")
    noise.refuse((noise.values <= 0) & measured, "but it must be positive")
    _refuse_impossible(model, table, noise)
    tables: tuple[Table, ...] = settings, table, noise
    x, y, noise_sd = (t.values.to(emulator.scale)[kept.to(emulator.scale.device)] for t in tables)
    return x, y, noise_sd


def _refuse_impossible(model: CalibrationModel, y: Table, noise_sd: Table) -> None:
    """Values that no θ, discrepancy or noise could give are most likely in other units."""
    if any(term.provides("mean") or term.provides("covariance") for term in model.terms):
        # A user's term may add anything.
        return
    emulator = model.emulator
    offset = model.discrepancy is not None and model.discrepancy.mean == "constant"
    centre = y.values.to(emulator.scale).nanmedian(0).values if offset else emulator.centre
    sites = (site.prior for site in model.sites.values() if site.sd_of)
    allowed = noise_sd.values.to(emulator.scale).nan_to_num() + sum(
        p.reference_draws.amax(0) for p in sites
    )
    far = (y.values.to(allowed) - centre).abs() > _FAR_SPREADS * emulator.scale + _FAR_SDS * allowed
    remedy = "check its units, or make it NaN if it marks a failed reading"
    y.refuse(far, f"far beyond anything that the model could give; {remedy}")


def unknown_offset(model: CalibrationModel, y: Tensor) -> Tensor | None:
    """Where to centre the wide prior of a constant mean in δ, so that its size cannot matter."""
    if model.discrepancy is None or model.discrepancy.mean != "constant":
        return None
    return model.emulator.outputs.to_unit(y.nanmean(0)).nan_to_num()


class Readings:
    """Each measured value, row by row, and the entry of the design to which it belongs.

    Repeats are averaged: by their precisions if their noise is known, and otherwise evenly.
    """

    def __init__(self, model: CalibrationModel, tables: Tables, offset: Tensor | None) -> None:
        (x, y, noise_sd), outputs = tables, model.emulator.outputs
        settings, setting = distinct_rows(model.emulator.input_space.to_unit(x))
        self.row, self.response = y.isfinite().nonzero().mT
        self.values, self.offset, self.responses = y[self.row, self.response], offset, y.shape[-1]
        origin = outputs.centre if offset is None else outputs.from_unit(offset)
        self.origin, self.unit = origin[self.response], outputs.scale[self.response]
        precision = (self.unit / noise_sd[self.row, self.response]).square()
        self.known, self.weight = precision.isfinite(), precision.nan_to_num(1.0)
        key = (self.response * len(settings) + setting[self.row]) * 2 + self.known
        keys, self.entry, count = key.unique(return_inverse=True, return_counts=True)
        self.total = x.new_zeros(len(keys)).index_add(0, self.entry, self.weight)
        response, setting = keys // 2 // len(settings), keys // 2 % len(settings)
        self.design = Design(settings, response, setting, count.double(), keys % 2 / self.total)

    @cached_property
    def data(self) -> Measurements:
        return self.reduce(self.values)[0]

    def standardise(self, values: Tensor) -> Tensor:
        return (values - self.origin) / self.unit

    def average(self, values: Tensor) -> Tensor:
        """From `... x readings` to `... x entries`."""
        sums = values.new_zeros(*values.shape[:-1], len(self.total))
        return sums.index_add(-1, self.entry, self.weight * values) / self.total

    def reduce(self, values: Tensor) -> tuple[Measurements, Tensor]:
        """Sufficient statistics of `... x readings`, and the rest of those values' log density."""
        standardised = self.standardise(values)
        means = self.average(standardised)
        scatter = (standardised - means[..., self.entry]).square() * self.weight
        squares = means.new_zeros(*means.shape[:-1], self.responses)
        squares = squares.index_add(-1, self.response, scatter * ~self.known)
        repeats = (self.known.sum() - (self.design.known > 0).sum()) * values.new_tensor(LOG_TWO_PI)
        rest = self.weight.log().sum() - self.total.log().sum() - repeats
        rest = (rest - (scatter * self.known).sum(-1)) / 2 - self.unit.log().sum()
        return Measurements(self.design, means, squares, self.offset), rest
