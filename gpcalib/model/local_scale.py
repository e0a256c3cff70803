"""How large each response's changes are near a given θ: the unit of every default belief.

It comes from the simulator and the prior, so the range of θ that was simulated cannot matter. It
follows θ, so a prior that spans decades does not swamp the data at its lower end.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from gpcalib.emulation.base import Emulator, Moments, Moves
from gpcalib.kernels.kronecker import take
from gpcalib.model.term import Grid
from gpcalib.numerics.batching import chunk_size, in_chunks
from gpcalib.numerics.random import sobol

__all__ = ["MANY_RESPONSES", "LocalScale", "Sizes"]

MANY_RESPONSES = 24
_NEIGHBOUR = 0.1  # the sine between two responses' changes
_STEP = 1e-3  # of the prior's range
_SETTINGS = 16  # for one input, and twice as many for more
_FEWEST_DRAWS, _DRAWS_PER_COEFFICIENT = 32, 4
_REACH = 0.75  # in ranges from the prior's centre; further out, the sizes stay as they are there
_IGNORED_CHANGE = 2.0  # in the logarithm of a size
_DECADES = 1.5  # the sd along x of a response's logarithm, as when it falls evenly 200-fold
_ROUNDING = 1e-10  # of a response's own size


class Sizes(NamedTuple):
    """Standardised, each `... x k x 1`. With decades, each is taken where η is at its `level`."""

    spread: Tensor  # η's sd along x, together with its change over one prior sd of each parameter
    drift: Tensor  # the root mean square of its change over the whole range of each parameter
    level: (
        Tensor  # its distance from zero: the root mean square, or with decades the geometric mean
    )


class _Survey(NamedTuple):
    coefficients: Tensor  # 3 x terms x m, of each size's logarithm
    usual: Tensor  # 3 x m: those logarithms' medians
    decades: Tensor
    correlation: Tensor


class LocalScale:
    """A parameter's *range* is that of a uniform prior with the same central 95%.

    It is a range of the logarithm where the prior is the more symmetric on that scale.
    """

    def __init__(self, emulator: Emulator, prior_samples: Tensor, free: list[int]) -> None:
        self.emulator, self.samples, self.free = emulator, prior_samples, free
        ends = prior_samples.quantile(prior_samples.new_tensor([0.025, 0.5, 0.975]), dim=0)
        self.logarithmic = (prior_samples.amin(0) > 0) & (_skew(ends.log()) < _skew(ends))
        low, _, high = self.warped(ends)
        self.centre, self.range = (low + high) / 2, (high - low) / 0.95
        space = emulator.input_space
        x = sobol(2 * _SETTINGS if len(space) else 1, len(space), seed=0)
        x = ((torch.arange(_SETTINGS) + 0.5) / _SETTINGS)[:, None] if len(space) == 1 else x
        self._settings = x.to(space.low) * (space.high > space.low)

    def warped(self, theta: Tensor) -> Tensor:
        return torch.where(self.logarithmic, theta.clamp_min(1e-300).log(), theta)

    def reach(self, theta: Tensor) -> Tensor:
        """Each range in the user's units, as it appears near θ."""
        return self.range * torch.where(self.logarithmic, theta, 1.0)

    def slopes(self, grid: Grid) -> Tensor:
        """η's slope times the range, for each uncertain parameter: `... x r x k x n`."""
        return grid.once("slopes", lambda own: self.slopes_by(own, self.free))

    def slopes_by(self, grid: Grid, parameters: list[int]) -> Tensor:
        """The same for these parameters alone."""
        emulator, space, theta = self.emulator, self.emulator.parameter_space, grid.theta
        unit = space.to_unit(theta)
        reach = self.reach(theta) / space.stretch(theta)
        step = _STEP * reach
        if (steps := emulator.steps) is not None:
            own = slice(len(emulator.input_space), None)
            step = torch.where(steps.smooth[own], step, steps.size[own])
        moves, responses = Moves(parameters, step), grid.responses.tolist()
        slopes = emulator.slopes(grid.x, unit.unsqueeze(-2), responses, grid.simulated, moves)
        return slopes * reach[..., parameters, None, None]

    def everywhere(self, grid: Grid) -> Grid:
        """The same responses and θ, at settings that are spread evenly over the inputs' ranges."""
        return grid.once("everywhere", lambda _: self._everywhere(grid.theta, grid.responses))

    def _everywhere(self, theta: Tensor, responses: Tensor) -> Grid:
        emulator, x = self.emulator, self._settings
        unit = emulator.parameter_space.to_unit(theta).unsqueeze(-2)
        mean = emulator.mean(x, unit, responses.tolist())
        return Grid(emulator, x, responses).at(theta, Moments(mean))

    def sizes(self, grid: Grid) -> Sizes:
        return grid.once("sizes", lambda _: self.sizes_at(grid.theta, grid.responses))

    def sizes_at(self, theta: Tensor, responses: Tensor) -> Sizes:
        """A quadratic in θ for each logarithm spares simulating other settings at every θ."""
        coefficients = take(self._survey.coefficients, responses).transpose(0, 1)
        logs = (self._terms(theta) @ coefficients.flatten(1)).unflatten(-1, (3, -1))
        # Small changes are left out, or θ would be judged by which sizes suit the misfit.
        usual = take(self._survey.usual, responses)
        logs = usual + torch.nn.functional.softshrink(logs - usual, _IGNORED_CHANGE)
        return Sizes(*logs.exp().unsqueeze(-1).unbind(-3))

    def from_zero(self, grid: Grid) -> Tensor:
        """η in standardised units, but not centred: `... x k x n`."""
        return grid.simulated + (self.emulator.centre[grid.responses] / grid.scale).unsqueeze(-1)

    @property
    def decades(self) -> Tensor:
        """The sd along x of each response's logarithm, or NaN unless its errors are proportional.

        They are on a log scale, and wherever it is positive and spans decades along x.
        """
        return self._survey.decades

    @property
    def correlation(self) -> Tensor:
        """`m x m`: how alike the responses' changes are, along x and θ."""
        return self._survey.correlation

    @cached_property
    def along_curve(self) -> Tensor | None:
        """`m x m`, if the responses are many points of a few curves: how far apart, from 0 to 1.

        Such responses each have a neighbour that changes in nearly the same way.
        """
        sines = (1 - self.correlation.square()).clamp_min(0).sqrt()
        if len(sines) <= MANY_RESPONSES or sines.kthvalue(2).values.median() > _NEIGHBOUR:
            return None
        return sines / sines.max().clamp_min(1e-6)

    def _terms(self, theta: Tensor) -> Tensor:
        place = (self.warped(theta) - self.centre)[..., self.free] / self.range[self.free]
        place = place.clamp(-_REACH, _REACH)
        return torch.cat([torch.ones_like(place[..., :1]), place, place.square()], -1)

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _survey(self) -> _Survey:
        emulator = self.emulator
        theta, values, slopes = self._simulate()
        is_defined = values.isfinite().flatten(1).all(-1)
        theta, values, slopes = theta[is_defined], values[is_defined], slopes[is_defined]

        logs = values.log()
        decades = logs.std(-1, correction=0).median(0).values
        relative = (values > 0).all(-1).all(0) & ((decades > _DECADES) | emulator.is_log)
        typical = logs.mean(-1, keepdim=True).exp()
        slopes = torch.where(relative[:, None], slopes * (typical / values).unsqueeze(1), slopes)
        curves = torch.where(relative[:, None], logs * typical, values)

        # A uniform prior's sd is its range over √12.
        changes = [curves - curves.mean(-1, keepdim=True), *(slopes / 12**0.5).unbind(1)]
        changes = torch.cat(changes, -1) / values.shape[-1] ** 0.5
        spread, drift = changes.norm(dim=-1), slopes.square().sum(1).mean(-1).sqrt()
        level = (values.square().mean(-1) + drift.square() / 12).sqrt()
        level = torch.where(relative, typical.squeeze(-1), level)
        varies = spread > _ROUNDING * level
        shapes = torch.where(varies.unsqueeze(-1), changes / spread.unsqueeze(-1), 0.0)
        sizes = torch.stack([spread * varies, drift * varies, level])
        logs = _without_zeros(sizes).log()
        fitted, usual = torch.linalg.pinv(self._terms(theta)) @ logs, logs.quantile(0.5, dim=-2)
        return _Survey(fitted, usual, decades.where(relative, torch.nan), _cosines(shapes))

    def _simulate(self) -> tuple[Tensor, Tensor, Tensor]:
        """Draws of θ, with `from_zero` and the `slopes` at evenly spread settings."""
        emulator, x = self.emulator, self._settings
        every = list(range(emulator.num_outputs))

        def some(theta: Tensor) -> tuple[Tensor, Tensor]:
            grid = self._everywhere(theta, torch.tensor(every, device=x.device))
            return self.from_zero(grid), self.slopes(grid)

        wanted = max(_FEWEST_DRAWS, _DRAWS_PER_COEFFICIENT * (1 + 2 * len(self.free)))
        theta = self.samples[: 2 ** (wanted - 1).bit_length()]
        size = chunk_size(len(self.free) * emulator.cost(len(x), every), x.device)
        return theta, *in_chunks(some, size, theta)


def _skew(ends: Tensor) -> Tensor:
    low, middle, high = ends
    return (middle - (low + high) / 2).abs() / (high - low)


def _without_zeros(sizes: Tensor) -> Tensor:
    """Where a response does not respond, as below a threshold, it takes its size from elsewhere."""
    elsewhere = sizes.where(sizes > 0, torch.nan).nanmedian(-2, keepdim=True).values
    return torch.where(sizes > 0, sizes, elsewhere.nan_to_num(1.0))


def _cosines(shapes: Tensor) -> Tensor:
    rows = torch.nn.functional.normalize(shapes.transpose(0, 1).flatten(1), dim=-1)
    return (rows @ rows.mT).clamp(-1, 1).fill_diagonal_(1)
