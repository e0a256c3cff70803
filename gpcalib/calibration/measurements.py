"""What is measured where, with replicates reduced to their means and sums of squares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpcalib.calibration.model import CalibrationModel
from gpcalib.data.tables import Table, TableLike, align, read_columns, read_per_cell
from gpcalib.emulation.base import Emulator
from gpcalib.emulation.runs import distinct_rows

__all__ = ["Design", "Measurements", "read_measurements", "reduce_measurements", "unknown_offset"]


class Design(NamedTuple):
    """N entries, each the mean of `repeats` measurements of one response at one setting."""

    x: Tensor  # (batch x) n x d, on the unit scale
    response: Tensor
    setting: Tensor
    repeats: Tensor
    known: Tensor  # the standardised variance of the mean, or 0 where the model's noise applies

    @classmethod
    def crossing(cls, x: Tensor, responses: Sequence[int], count: Tensor | None = None) -> "Design":
        """Every response at every setting, response by response."""
        n = x.shape[-2]
        response = torch.tensor(responses, dtype=torch.long, device=x.device).repeat_interleave(n)
        setting = torch.arange(n, device=x.device).repeat(len(responses))
        count = x.new_ones(len(setting)) if count is None else count.to(x)[setting]
        return cls(x, response, setting, count, torch.zeros_like(count))

    def followed_by(self, later: "Design") -> "Design":
        x = torch.cat([self.x.expand(*later.x.shape[:-2], -1, -1), later.x], -2)
        later = later._replace(setting=later.setting + self.x.shape[-2])
        return Design(x, *map(torch.cat, zip(self[1:], later[1:], strict=True)))

    @property
    def responses(self) -> list[int]:
        return self.response.unique().tolist()

    @property
    def noisy(self) -> list[int]:
        """The responses whose noise the model states."""
        return self.response[self.known == 0].unique().tolist()

    def spare(self, responses: int) -> Tensor:
        """The degrees of freedom of each response's sum of squares about its means."""
        extra = (self.repeats - 1) * (self.known == 0)
        return extra.new_zeros(responses).index_add(0, self.response, extra)


class Measurements(NamedTuple):
    """Standardised data for a design; a leading batch holds several data sets."""

    design: Design
    means: Tensor  # ... x N
    squares: Tensor  # ... x m
    offset: Tensor | None = None  # m: what was taken from the means, and belongs to δ


def read_measurements(
    model: CalibrationModel, x: TableLike, y: TableLike, noise_sd: Any = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Settings, responses and known noise sds in the user's units, less the empty rows."""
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
    emulator = model.emulator
    offset = model.discrepancy is not None and model.discrepancy.mean == "constant"
    centre = y.values.to(emulator.scale).nanmedian(0).values if offset else emulator.centre
    sites = (model.priors[name] for name in ("noise_sd", "discrepancy_sd") if name in model.priors)
    allowed = noise_sd.values.to(emulator.scale).nan_to_num() + sum(
        p.spread_of_values.amax(0) for p in sites
    )
    far = (y.values.to(allowed) - centre).abs() > 25 * emulator.scale + 8 * allowed
    remedy = "check its units, or make it NaN if it marks a failed reading"
    y.refuse(far, f"far beyond anything that the model could give; {remedy}")


def unknown_offset(model: CalibrationModel, y: Tensor) -> Tensor | None:
    """Where to centre the wide prior of a constant mean in δ, so that its size cannot matter."""
    if model.discrepancy is None or model.discrepancy.mean != "constant":
        return None
    return ((y.nanmean(0) - model.emulator.centre) / model.emulator.scale).nan_to_num()


def reduce_measurements(
    emulator: Emulator, x: Tensor, y: Tensor, noise_sd: Tensor, offset: Tensor | None = None
) -> Measurements:
    """Sufficient statistics. Measurements with known noise are averaged by their precisions."""
    settings, setting = distinct_rows(emulator.input_space.to_unit(x))
    row, response = y.isfinite().nonzero().mT
    value = ((y - emulator.centre) / emulator.scale)[row, response]
    value = value if offset is None else value - offset[response]
    precision = (emulator.scale / noise_sd)[row, response].square()
    key = (response * len(settings) + setting[row]) * 2 + precision.isfinite()
    keys, entry, count = key.unique(return_inverse=True, return_counts=True)
    weight = precision.nan_to_num(1.0)
    total = value.new_zeros(len(keys)).index_add(0, entry, weight)
    means = torch.zeros_like(total).index_add(0, entry, weight * value) / total
    scatter = (value - means[entry]).square() * precision.isnan()
    squares = torch.zeros_like(emulator.scale).index_add(0, response, scatter)
    cell, known = keys // 2, (keys % 2) / total
    design = Design(settings, cell // len(settings), cell % len(settings), count.double(), known)
    return Measurements(design, means, squares, offset)
