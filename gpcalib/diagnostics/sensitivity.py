"""Main effects and Sobol indices of an emulator's mean."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpcalib import plots
from gpcalib.data.display import Tabular
from gpcalib.data.names import check_count, locate
from gpcalib.emulation.base import Emulator
from gpcalib.emulation.curves.emulator import CurveEmulator
from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.progress import progress_bar
from gpcalib.numerics.random import resolve_seed, sobol
from gpcalib.plots.types import Panels

__all__ = ["Profile", "Sensitivity", "sensitivity"]

_LEVELS, _AVERAGED = 21, 256
_PROFILE_LEVELS, _PROFILE_SHARE = 41, 8  # each of a profile's samples is a whole curve


@dataclass(frozen=True, repr=False, eq=False)
class Profile(Tabular):
    """The other `columns`' Sobol indices at `values` of one input: `columns x values x m`."""

    input: str
    values: Tensor
    columns: tuple[str, ...]
    responses: tuple[str, ...]
    first: Tensor
    total: Tensor

    def to_frame(self) -> pd.DataFrame:
        """One row for each response, column and value."""
        levels = [self.responses, self.columns, self.values.tolist()]
        index = pd.MultiIndex.from_product(levels, names=["response", "column", self.input])
        figures = {
            name: getattr(self, name).movedim(-1, 0).flatten().tolist()
            for name in ("first", "total")
        }
        return pd.DataFrame(figures, index)

    def plot(self, axes: "Panels | None" = None) -> np.ndarray:
        """The total indices, one axes for each response."""
        values, total = self.values.cpu().numpy(), self.total.cpu().numpy()
        return plots.indices_along(values, total, self.columns, self.responses, self.input, axes)

    def _caption(self) -> str:
        return f"Sobol indices along {self.input!r}"


@dataclass(frozen=True, repr=False, eq=False)
class Sensitivity(Tabular):
    """Shares of each response's variance. `columns` are the inputs, then the parameters.

    Attributes:
        first, total: each column's Sobol indices, `columns x m`.
        pairs: the second-order indices, `columns x columns x m`.
        with_inputs: for each parameter, all the effects that involve both it and some input,
            `r x m`. These bend the simulator's curves, which helps tell θ from the discrepancy.
        interaction: all the effects that involve both x and θ, `m`.
        main_effects: the mean response at 21 even levels of each column, `columns x 21 x m`.
        along: the indices along one input, if one was named or the emulator is of curves.
    """

    columns: tuple[str, ...]
    responses: tuple[str, ...]
    first: Tensor
    total: Tensor
    pairs: Tensor
    with_inputs: Tensor
    interaction: Tensor
    main_effects: Tensor
    along: Profile | None = None

    def to_frame(self) -> pd.DataFrame:
        """One row for each response and column."""
        inputs = len(self.columns) - len(self.with_inputs)
        padded = torch.nn.functional.pad(self.with_inputs, (0, 0, inputs, 0), value=torch.nan)
        figures = {"first": self.first, "total": self.total, "with_inputs": padded}
        index = pd.MultiIndex.from_product(
            [self.responses, self.columns], names=["response", "column"]
        )
        return pd.DataFrame({name: t.mT.flatten().tolist() for name, t in figures.items()}, index)

    def plot(self, axes: "Panels | None" = None) -> np.ndarray:
        """The main effects, one axes for each response."""
        return plots.main_effects(
            self.main_effects.cpu().numpy(), self.columns, self.responses, axes
        )

    def _shown(self) -> pd.DataFrame:
        return self.to_frame().round(3)

    def _caption(self) -> str:
        return "Sobol indices"


@torch.no_grad()
def sensitivity(
    emulator: Emulator,
    *,
    samples: int = 8192,
    along: str | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
) -> Sensitivity:
    """Split each response's variance, with every column uniform over its simulated range.

    Uses Saltelli's and Jansen's pick-freeze estimators on `samples` Sobol points.

    Args:
        along: an input at whose values to give the other columns' indices too, from an eighth of
            the samples. For curves it is the grid's first by default.
    """
    if not isinstance(emulator, Emulator):
        raise TypeError("emulator must come from fit_emulator or as_emulator")
    emulator.check_unchanged()
    d, size = len(emulator.input_space), emulator.bounds.shape[-1]
    samples = check_count(samples, "samples", _AVERAGED, 2**27 // (size * emulator.num_outputs))
    varies = emulator.bounds[1] > emulator.bounds[0]
    one, other = sobol(samples, 2 * size, resolve_seed(seed)).to(emulator.scale).split(size, -1)
    responses = range(emulator.num_outputs)
    step = chunk_size(emulator.cost(1, responses), one.device)
    if along is None and isinstance(emulator, CurveEmulator):
        along = emulator.grid[0]
    few = samples // _PROFILE_SHARE
    profile = (
        None
        if along is None
        else _profile(emulator, along, one[:few] * varies, other[:few] * varies)
    )
    single = torch.eye(size, dtype=torch.bool, device=one.device)
    inputs = single[:d].any(0)

    def evaluate(points: Tensor) -> Tensor:
        bar.update()
        x, theta = (points * varies).split([d, size - d], -1)
        return in_chunks(lambda x, theta: emulator.mean(x, theta, responses).mT, step, x, theta)

    def swapped(masks: Tensor) -> Tensor:
        """At `one`, with each mask's columns taken from `other`."""
        return torch.stack([evaluate(torch.where(mask, other, one)) for mask in masks])

    with progress_bar("Sensitivity", 4 * size - d + 4, progress) as bar:
        a, b, by_inputs, by_parameters = swapped(
            torch.stack([inputs & False, inputs | True, inputs, ~inputs])
        )
        each, all_but, with_inputs = swapped(single), swapped(~single), swapped(single[d:] | inputs)
        levels = torch.linspace(0, 1, _LEVELS).to(one)[:, None, None]
        grids = (torch.where(mask, levels, one[:_AVERAGED]).flatten(0, 1) for mask in single)
        curves = torch.stack([evaluate(grid).unflatten(0, (_LEVELS, -1)).mean(1) for grid in grids])

    variance = torch.cat([a, b]).var(0).clamp_min(1e-20)
    # Products of changes, not of values, make an absent effect exactly zero.
    change, back = each - a, b - all_but
    first = (change * back).mean(1) / 2 / variance
    total = (change.square() + back.square()).mean(1) / 4 / variance
    closed = torch.einsum("inm,jnm->ijm", each - a.mean(0), all_but - a.mean(0)) / samples
    closed = (closed + closed.transpose(0, 1)) / 2 - ((a - a.mean(0)) * (b - a.mean(0))).mean(0)
    pairs = closed / variance - first - first[:, None]
    return Sensitivity(
        emulator.input_space.names + emulator.parameter_space.names,
        emulator.responses,
        first.clamp(0, 1),
        total.clamp(0, 1),
        torch.minimum(pairs, torch.minimum(total, total[:, None])).clamp_min(0)
        * ~single[..., None],
        (a - by_inputs - each[d:] + with_inputs).square().mean(1) / 4 / variance,
        (a - by_inputs - by_parameters + b).square().mean(0) / 4 / variance,
        emulator.outputs.from_unit(curves),
        profile,
    )


def _profile(emulator: Emulator, along: str, one: Tensor, other: Tensor) -> Profile:
    space, responses = emulator.input_space, range(emulator.num_outputs)
    (column,) = locate(along, space.names, "along", "input")
    levels = torch.linspace(0, 1, _PROFILE_LEVELS).to(one)[:, None]
    is_along = torch.arange(len(space), device=one.device) == column

    def curves(points: Tensor) -> Tensor:
        x, theta = points.unsqueeze(-2).tensor_split([len(space)], -1)
        x = levels if len(space) == 1 else torch.where(is_along, levels, x)
        return emulator.mean(x, theta, responses).mT

    step = chunk_size(emulator.cost(_PROFILE_LEVELS, responses), one.device)
    masks = torch.eye(one.shape[-1], dtype=torch.bool, device=one.device)
    others = [j for j in range(len(masks)) if j != column]
    a, b = (in_chunks(curves, step, points) for points in (one, other))
    change = torch.stack([in_chunks(curves, step, other.where(masks[j], one)) for j in others]) - a
    variance = torch.cat([a, b]).var(0).clamp_min(1e-20)
    first = ((b - b.mean(0)) * change).mean(1) / variance
    total = change.square().mean(1) / 2 / variance
    names = space.names + emulator.parameter_space.names
    values = space.from_unit(levels.expand(-1, len(space)))[:, column]
    columns = tuple(names[j] for j in others)
    return Profile(
        names[column], values, columns, emulator.responses, first.clamp(0, 1), total.clamp(0, 1)
    )
