"""Named columns, and the change between the user's units and the package's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpcalib.data.tables import Table, TableLike, read_columns

__all__ = ["Outputs", "Space"]

# Further outside the range than this share of it is most likely a slip in the units.
_REACH = 0.5


@dataclass(frozen=True)
class Space:
    """The names and simulated ranges of the inputs, or of the parameters."""

    names: tuple[str, ...]
    low: Tensor
    high: Tensor

    @classmethod
    def spanning(cls, names: tuple[str, ...], values: Tensor) -> "Space":
        return cls(names, values.amin(0), values.amax(0))

    @classmethod
    def stated(
        cls, ranges: Mapping[str, tuple[float, float]] | None, argument: str, device: torch.device
    ) -> "Space":
        ranges = {} if ranges is None else ranges
        if not isinstance(ranges, Mapping):
            raise TypeError(f"{argument} must map each name to (low, high)")
        bounds = []
        for name, ends in ranges.items():
            try:
                low, high = map(float, ends)
            except (TypeError, ValueError):
                low = high = math.nan
            if not -math.inf < low < high < math.inf:
                raise ValueError(f"{argument}[{name!r}] must be finite (low, high), not {ends!r}")
            bounds.append((low, high))
        table = torch.tensor(bounds, dtype=torch.float64, device=device).reshape(-1, 2)
        return cls(tuple(map(str, ranges)), table[:, 0], table[:, 1])

    def __len__(self) -> int:
        return len(self.names)

    @property
    def bounds(self) -> Tensor:
        """`2 x len(self)`, as BoTorch's optimisers take them."""
        return torch.stack([self.low, self.high])

    @property
    def width(self) -> Tensor:
        """An input that never varied gets a width in its own units."""
        size = torch.where(self.low == 0, 1.0, self.low.abs())
        return torch.where(self.high > self.low, self.high - self.low, size)

    def to(self, device: torch.device) -> "Space":
        return Space(self.names, self.low.to(device), self.high.to(device))

    def to_unit(self, values: Tensor) -> Tensor:
        return (values - self.low) / self.width

    def from_unit(self, unit: Tensor) -> Tensor:
        return self.low + unit * self.width

    def read(self, data: TableLike, argument: str, rows: int = 1) -> Table:
        """Settings in the user's units. With no inputs, `None` stands for `rows` settings."""
        if data is None and not self.names:
            return Table(argument, self.low.new_empty(rows, 0), (), None)
        if data is None:
            raise ValueError(f"{argument} is None, but the emulator has inputs {list(self.names)}")
        table = read_columns(data, self.names, argument)
        table = table._replace(values=table.values.to(self.low.device))
        far = (self.to_unit(table.values) - 0.5).abs() > 0.5 + _REACH
        if far.any():
            low, high = self.bounds[:, far.nonzero()[0, 1]].tolist()
            table.refuse(far, f"far outside the simulated range [{low:g}, {high:g}]")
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
    """The responses' names, with the means and spreads that standardise them."""

    names: tuple[str, ...]
    centre: Tensor
    scale: Tensor

    @classmethod
    def spanning(cls, names: tuple[str, ...], y: Tensor) -> "Outputs":
        """NaN is ignored. A constant column is scaled by its own size."""
        centre = y.nanmean(0)
        sd = ((y - centre).square().nansum(0) / (y.isfinite().sum(0) - 1)).sqrt()
        size = torch.where(centre == 0, 1.0, centre.abs())
        return cls(names, centre, torch.where(sd > 1e-14 * centre.abs(), sd, size))

    def to(self, device: torch.device) -> "Outputs":
        return Outputs(self.names, self.centre.to(device), self.scale.to(device))

    def select(self, positions: Sequence[int]) -> "Outputs":
        """Some of them, which may repeat."""
        index = list(positions)
        return Outputs(tuple(self.names[j] for j in index), self.centre[index], self.scale[index])

    def to_unit(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale

    def from_unit(self, unit: Tensor) -> Tensor:
        return self.centre + self.scale * unit

    def covariance_from_unit(self, covariance: Tensor) -> Tensor:
        return covariance * self.scale[:, None] * self.scale
