"""The user's measurements, and their reduction to means and sums of squares."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.data.columns import NOT_POSITIVE, name_mask
from gpcalib.data.long_tables import spread_out
from gpcalib.data.tables import (
    PerName,
    Table,
    TableLike,
    align,
    is_named,
    own_columns,
    read_columns,
    read_per_cell,
)
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.model.calibration_model import CalibrationModel
from gpcalib.model.design import Design
from gpcalib.model.known_noise import NoiseCovariance, read_noise_covariance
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

_FAR_SPREADS, _FAR_SDS = 25, 8  # beyond these a measurement is taken for a slip
_UNSTATED = 4  # spreads: about the largest sd that a default expects


class Tables(NamedTuple):
    """The measurements in the user's units. NaN is an empty cell."""

    x: Tensor
    y: Tensor
    noise_sd: Tensor
    noise_covariance: Tensor | None = None  # among y's values, row by row; 0 where it is unknown


class Measurements(NamedTuple):
    """Standardised data for a design; a leading batch holds several data sets."""

    design: Design
    means: Tensor  # ... x N
    squares: Tensor  # ... x N: of the repeats about their mean
    offset: Tensor | None = None  # m: what was taken from the means, and belongs to δ

    def rows(self, index: Tensor | tuple[Tensor, None]) -> "Measurements":
        return self._replace(means=self.means[index], squares=self.squares[index])


def read_measurements(
    model: CalibrationModel,
    x: TableLike,
    y: TableLike,
    noise_sd: KnownNoise = None,
    noise_covariance: NoiseCovariance = None,
) -> tuple[Tables, Table]:
    """Without the empty rows, and then `y` with them."""
    emulator = model.emulator
    if y is None and not is_named(x):
        raise ValueError(
            "y is missing; it may be left out only if x's columns name the responses too"
        )
    y, noise_sd = spread_out(x if y is None else y, emulator.responses, noise_sd)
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
    logged = name_mask(table.names, emulator.stated_log, measured)
    table.refuse((table.values <= 0) & logged, NOT_POSITIVE)
    covariance, sd = None, noise.values.nan_to_num()
    if noise_covariance is not None:
        columns = own_columns(y, table)
        covariance = read_noise_covariance(
            noise_covariance, table.names, columns, measured, table.labels
        ).to(emulator.scale)
        own = torch.zeros_like(sd).masked_scatter(measured, covariance.diagonal().sqrt().to(sd))
        noise.refuse((own > 0) & (sd > 0), "but noise_covariance covers it too; give only one")
        sd = sd + own
    _refuse_impossible(model, table, sd)
    tables: tuple[Table, ...] = settings, table, noise
    x, y, noise_sd = (t.values.to(emulator.scale)[kept.to(emulator.scale.device)] for t in tables)
    return Tables(x, y, noise_sd, covariance), table


def _refuse_impossible(model: CalibrationModel, y: Table, noise_sd: Tensor) -> None:
    """Values that no θ, discrepancy or noise could give are most likely in other units."""
    emulator = model.emulator
    offset = model.discrepancy is not None and model.discrepancy.mean == "constant"
    centre = y.values.to(emulator.scale).nanmedian(0).values if offset else emulator.centre
    terms = [term for term in (model.delta, model.noise) if term is not None]
    allowed = noise_sd.to(emulator.scale) + sum(
        term.sd.reference_draws.amax(0) + _UNSTATED * emulator.scale * term.unstated
        for term in terms
    )
    far = (y.values.to(allowed) - centre).abs() > _FAR_SPREADS * emulator.scale + _FAR_SDS * allowed
    remedy = "check its units, or make it NaN if it marks a failed reading"
    y.refuse(far & ~model.added_to, f"far beyond anything that the model could give; {remedy}")


def unknown_offset(model: CalibrationModel, y: Tensor) -> Tensor | None:
    """Where to centre the wide prior of a constant mean in δ, so that its size cannot matter."""
    if model.discrepancy is None or model.discrepancy.mean != "constant":
        return None
    if model.discrepancy.scale is not None:  # the offset is then no longer the same everywhere
        return None
    return model.emulator.outputs.to_unit(y.nanmean(0)).nan_to_num()


class Readings:
    """Each measured value, row by row, and the entry of the design to which it belongs.

    Repeats are averaged: by their precisions if their noise is known, and otherwise evenly. Those
    with a known covariance stay apart.
    """

    def __init__(self, model: CalibrationModel, tables: Tables, offset: Tensor | None) -> None:
        (x, y, noise_sd, covariance), outputs = tables, model.emulator.outputs
        settings, setting = distinct_rows(model.emulator.input_space.to_unit(x))
        self.row, self.response = y.isfinite().nonzero().mT
        self.values, self.offset = y[self.row, self.response], offset
        origin = outputs.centre if offset is None else outputs.from_unit(offset)
        self.origin, self.unit = origin[self.response], outputs.scale[self.response]
        variance = noise_sd[self.row, self.response].square()
        apart = torch.zeros_like(self.row)
        if covariance is not None:
            covered = covariance.diagonal() > 0
            variance = covariance.diagonal().where(covered, variance)
            apart = covered.cumsum(0) * covered
        precision = self.unit.square() / variance
        self.known, self.weight = precision.isfinite(), precision.nan_to_num(1.0)
        key = torch.stack([self.response, setting[self.row], self.known.long(), apart], -1)
        keys, self.entry, count = key.unique(dim=0, return_inverse=True, return_counts=True)
        self.total = x.new_zeros(len(keys)).index_add(0, self.entry, self.weight)
        response, setting, known, _ = keys.mT.contiguous()
        self.design = Design(
            settings, response, setting, count.double(), known / self.total, count.double() - 1
        )
        if covariance is not None:
            standardised = covariance / self.unit[:, None] / self.unit
            self.design = self.design.with_covariance(self.average(self.average(standardised).mT))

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
        squares = torch.zeros_like(means).index_add(-1, self.entry, scatter * ~self.known)
        repeats = (self.known.sum() - (self.design.known > 0).sum()) * values.new_tensor(LOG_TWO_PI)
        rest = self.weight.log().sum() - self.total.log().sum() - repeats
        rest = (rest - (scatter * self.known).sum(-1)) / 2 - self.unit.log().sum()
        return Measurements(self.design, means, squares, self.offset), rest
