"""Named columns, and the change between the user's units and the package's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from gpcalib.data.categories import Levels, stated_levels
from gpcalib.data.names import Names, locate
from gpcalib.data.tables import Table, TableLike, read_columns

__all__ = ["NOT_POSITIVE", "Outputs", "Space", "frame_of", "name_mask", "read_log"]

# Further outside the range than this share of it is most likely a slip in the units.
_REACH, _STRICT_REACH = 0.5, 0.01


_DIGITS = 13  # of a setting, which survive the way to the unit scale and back
_BELOW_ZERO = 1e-12  # of a log range's lower end: where a prior's draw that is not positive lands

NOT_POSITIVE = "but log puts that column on a log scale, which needs positive values"


def read_log(log: Names, names: Sequence[str]) -> tuple[str, ...]:
    """The argument `log`, as some of the `names` of all the columns."""
    if isinstance(log, bool):
        raise TypeError(f"log must name the columns to put on a log scale, not be {log}")
    return tuple(names[position] for position in locate(log, names, "log", "column"))


def name_mask(names: Sequence[str], some: Sequence[str], like: Tensor) -> Tensor:
    """Which of the `names` are among `some`, on the device of `like`."""
    return like.new_tensor([name in some for name in names], dtype=torch.bool)


def frame_of(values: Tensor, names: Sequence[str], levels: Levels) -> pd.DataFrame:
    """Settings as the user would write them, with each category's labels."""
    frame = pd.DataFrame(values.cpu().numpy(), columns=list(names), copy=True)
    for name, own in levels.items():
        frame[name] = pd.Categorical.from_codes(frame[name].astype(int), own)
    return frame


def _log_where(mask: Tensor, values: Tensor) -> Tensor:
    """The other columns never meet the logarithm, which would spoil their gradients."""
    return torch.where(mask, torch.where(mask, values, 1.0).log(), values)


def _exp_where(mask: Tensor, values: Tensor) -> Tensor:
    return torch.where(mask, torch.where(mask, values, 0.0).exp(), values)


@dataclass(frozen=True)
class Space:
    """The names and simulated ranges of the inputs, or of the parameters.

    Attributes:
        log: the names of those whose unit scale is logarithmic.
        levels: the labels of those that are categories. Level i is the number i, and owns the
            stretch that rounds to it, so points spread evenly favour no level.
        strict: the names of those that cannot be extrapolated.
    """

    names: tuple[str, ...]
    low: Tensor
    high: Tensor
    log: tuple[str, ...] = ()
    levels: Levels = field(default_factory=dict)
    strict: tuple[str, ...] = ()

    @classmethod
    def spanning(cls, table: Table) -> "Space":
        low, high = table.values.amin(0), table.values.amax(0)
        for name, own in table.levels.items():
            column = table.names.index(name)
            low[column], high[column] = -0.5, len(own) - 0.5
        return cls(table.names, low, high, levels=table.levels)

    def joined(self, other: "Space", names: tuple[str, ...]) -> "Space":
        """The columns of both, in the order of `names`."""
        order = [(self.names + other.names).index(name) for name in names]
        low, high = torch.cat([self.bounds, other.bounds], -1)[:, order]
        log = tuple(name for name in names if name in self.log + other.log)
        return Space(names, low, high, log, self.levels | other.levels, self.strict + other.strict)

    def only(self, names: Sequence[str]) -> "Space":
        """Those of its columns that are among the `names`, in its own order."""
        low, high = self.bounds[:, name_mask(self.names, names, self.low)]
        own, log, strict = (
            tuple(n for n in each if n in names) for each in (self.names, self.log, self.strict)
        )
        levels = {name: each for name, each in self.levels.items() if name in names}
        return Space(own, low, high, log, levels, strict)

    @property
    def level_counts(self) -> tuple[int, ...]:
        """For each column, with 0 for a number. It is empty if there are no categories."""
        return tuple(len(self.levels.get(name, ())) for name in self.names if self.levels)

    def _rounded(self, values: Tensor) -> Tensor:
        if not self.levels:
            return values
        nearest = values.round().clamp(self.low + 0.5, self.high - 0.5)
        return nearest.where(name_mask(self.names, list(self.levels), values), values)

    def with_log(self, log: Sequence[str]) -> "Space":
        """On a log scale in those of its columns that `log` names."""
        for name, low in zip(self.names, self.low.tolist(), strict=True):
            if name in log and low <= 0:
                raise ValueError(f"the range of {name!r} starts at {low:g}, {NOT_POSITIVE}")
        return replace(self, log=tuple(name for name in self.names if name in log))

    @classmethod
    def stated(
        cls, ranges: Mapping[str, Any] | None, argument: str, device: torch.device
    ) -> "Space":
        ranges = {} if ranges is None else ranges
        if not isinstance(ranges, Mapping):
            raise TypeError(f"{argument} must map each name to (low, high)")
        bounds, levels = [], {}
        for name, ends in ranges.items():
            if argument == "inputs" and (own := stated_levels(ends, f"inputs[{name!r}]")):
                levels[str(name)], ends = own, (-0.5, len(own) - 0.5)
            try:
                low, high = map(float, ends)
            except (TypeError, ValueError):
                low = high = math.nan
            if not -math.inf < low < high < math.inf:
                raise ValueError(f"{argument}[{name!r}] must be finite (low, high), not {ends!r}")
            bounds.append((low, high))
        table = torch.tensor(bounds, dtype=torch.float64, device=device).reshape(-1, 2)
        return cls(tuple(map(str, ranges)), table[:, 0], table[:, 1], levels=levels)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def bounds(self) -> Tensor:
        """`2 x len(self)`, as BoTorch's optimisers take them."""
        return torch.stack([self.low, self.high])

    @cached_property
    def is_log(self) -> Tensor:
        return name_mask(self.names, self.log, self.low)

    @property
    def _origin(self) -> Tensor:
        return _log_where(self.is_log, self.low) if self.log else self.low

    @property
    def width(self) -> Tensor:
        """Of each range or its logarithm. An input that never varied gets one in its own units."""
        high = _log_where(self.is_log, self.high) if self.log else self.high
        size = torch.where((self.low == 0) | self.is_log, 1.0, self.low.abs())
        return torch.where(self.high > self.low, high - self._origin, size)

    def stretch(self, values: Tensor) -> Tensor:
        """The change in the user's units for each unit of the unit scale, near `values`."""
        return self.width * torch.where(self.is_log, values, 1.0)

    def to(self, device: torch.device) -> "Space":
        return replace(self, low=self.low.to(device), high=self.high.to(device))

    def to_unit(self, values: Tensor) -> Tensor:
        if self.log:
            least = torch.where(self.is_log, _BELOW_ZERO * self.low, -math.inf)
            values = _log_where(self.is_log, values.clamp_min(least))
        return (self._rounded(values) - self._origin) / self.width

    def from_unit(self, unit: Tensor) -> Tensor:
        values = self._rounded(self._origin + unit * self.width)
        return _exp_where(self.is_log, values) if self.log else values

    def as_given(self, unit: Tensor) -> Tensor:
        """`from_unit` without its rounding errors, which would flip a user's `x > threshold`."""
        values = self.from_unit(unit)
        size = torch.where(self.is_log, values.detach(), self.bounds.abs().amax(0))
        places = _DIGITS - size.clamp_min(1e-200).log10().ceil()
        up, down = 10 ** places.clamp_min(0), 10 ** (-places).clamp_min(0)
        rounded = (values.detach() * up / down).round() * down / up
        return rounded + (values - values.detach())

    def read(self, data: TableLike, argument: str, rows: int = 1) -> Table:
        """Settings in the user's units. With no inputs, `None` stands for `rows` settings."""
        if data is None and not self.names:
            return Table(argument, self.low.new_empty(rows, 0), (), None)
        if data is None:
            raise ValueError(f"{argument} is None, but the emulator has inputs {list(self.names)}")
        table = read_columns(data, self.names, argument, levels=self.levels)
        table = table._replace(values=table.values.to(self.low.device))
        remedy = "but that column is on a log scale; leave it out of the emulator's log"
        table.refuse((table.values <= 0) & self.is_log, remedy)
        strict = name_mask(self.names, self.strict, self.low)
        far = (self.to_unit(table.values) - 0.5).abs() > 0.5 + torch.where(
            strict, _STRICT_REACH, _REACH
        )
        if far.any():
            column = far.nonzero()[0, 1]
            low, high = self.bounds[:, column].tolist()
            where = (
                "beyond the curves' grid" if strict[column] else "far outside the simulated range"
            )
            table.refuse(far, f"{where} [{low:g}, {high:g}]")
        return table

    def settings(self, data: TableLike, argument: str = "x") -> Tensor:
        """The non-empty rows of a table of settings, `n x len(self)`, in the user's units."""
        table = self.read(data, argument)
        filled = ~table.values.isnan().all(-1) | (not self.names)
        table.require_complete(filled)
        if not filled.any():
            raise ValueError(f"{argument} has no rows")
        return table.values[filled]


@dataclass(frozen=True)
class Outputs:
    """The responses' names, with the means and spreads that standardise them.

    Attributes:
        log: the names of those whose logarithm is standardised.
    """

    names: tuple[str, ...]
    centre: Tensor
    scale: Tensor
    log: tuple[str, ...] = ()

    @classmethod
    def spanning(cls, names: tuple[str, ...], y: Tensor, log: Sequence[str] = ()) -> "Outputs":
        """NaN is ignored. A constant column is scaled by its own size."""
        y = _log_where(name_mask(names, log, y), y) if log else y
        centre = y.nanmean(0)
        sd = ((y - centre).square().nansum(0) / (y.isfinite().sum(0) - 1)).sqrt()
        size = torch.where(centre == 0, 1.0, centre.abs())
        scale = torch.where(sd > 1e-14 * centre.abs(), sd, size)
        return cls(names, centre, scale, tuple(name for name in names if name in log))

    @cached_property
    def is_log(self) -> Tensor:
        return name_mask(self.names, self.log, self.scale)

    def from_zero(self, names: Sequence[str]) -> "Outputs":
        """With some left uncentred, since centring would round their smallest values away."""
        return replace(self, centre=self.centre * ~name_mask(self.names, names, self.scale))

    def to(self, device: torch.device) -> "Outputs":
        return replace(self, centre=self.centre.to(device), scale=self.scale.to(device))

    def select(self, positions: Sequence[int]) -> "Outputs":
        """Some of them, which may repeat."""
        index = list(positions)
        names = tuple(self.names[j] for j in index)
        log = tuple(name for name in self.log if name in names)
        return Outputs(names, self.centre[index], self.scale[index], log)

    def to_unit(self, values: Tensor) -> Tensor:
        values = _log_where(self.is_log, values) if self.log else values
        return (values - self.centre) / self.scale

    def from_unit(self, unit: Tensor) -> Tensor:
        values = self.centre + self.scale * unit
        return _exp_where(self.is_log, values) if self.log else values

    def stretch(self, values: Tensor) -> Tensor:
        """The change in the user's units for each standardised unit, near `values`."""
        return self.scale * torch.where(self.is_log, values, 1.0)

    def covariance_from_unit(self, covariance: Tensor) -> Tensor:
        return covariance * self.scale[:, None] * self.scale
