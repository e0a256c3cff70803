"""The emulator that `fit_emulator` returns for curves."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from gpcalib.emulation.base import Moments, Moves, beside
from gpcalib.emulation.curves.expansion import Expansion, held_out
from gpcalib.emulation.curves.mesh import Mesh
from gpcalib.emulation.gp.fitted import FittedEmulator
from gpcalib.emulation.gp.runs import distinct_rows
from gpcalib.emulation.log_scales import Doubt, Labels, LogScaleEmulator
from gpcalib.emulation.validation import CrossValidation

__all__ = ["CurveEmulator", "Curves"]


class Curves(NamedTuple):
    """The runs' responses, on the scale on which they are fitted."""

    points: Tensor  # count x axes, on the unit scale
    y: Tensor  # runs x m x points, with NaN where a run has no value


class CurveEmulator(LogScaleEmulator):
    """η = a mean curve + Σₖ scoreₖ(x, θ) × componentₖ, interpolated along the grid.

    Its covariance is that of the errors with each run left out, so it holds what the components
    leave out as well. It grows with the scores' own variance, away from the runs.

    Attributes:
        grid: the names of the inputs along the curves.
        scores: a `FittedEmulator` of the components' scores, over the other columns.
    """

    def __init__(
        self,
        labels: Labels,
        curves: Curves,
        scores: FittedEmulator,
        expansion: Expansion,
        stated_log: tuple[str, ...],
    ) -> None:
        every = list(range(len(labels.outputs.names)))
        super().__init__(labels, curves.y.mT, stated_log, [every])
        self.curves, self.scores, self.expansion = curves, scores, expansion
        names, self.mesh = self.input_space.names, Mesh(curves.points)
        self.others = [names.index(name) for name in scores.input_space.names]
        self.axes = [j for j in range(len(names)) if j not in self.others]
        self.grid = tuple(names[j] for j in self.axes)

    def _settings(self, x: Tensor, theta: Tensor) -> tuple[Tensor, Tensor | slice]:
        """The scores' own settings, and the one that goes with each of x's. One may serve all."""
        others, is_shared = x[..., self.others], theta.shape[-2] == 1
        if is_shared and not self.others:
            return others[..., :1, :], slice(None)
        if is_shared and x.dim() == 2 and not x.requires_grad:
            return distinct_rows(others)
        return others, slice(None)

    def _along(self, table: Tensor, x: Tensor, responses: Sequence[int]) -> Tensor:
        """`... x n x k x columns`."""
        return self.mesh.interpolate(table, x[..., self.axes])[..., list(responses), :]

    def _fitted_mean(self, x: Tensor, theta: Tensor, responses: Sequence[int]) -> Tensor:
        own, which = self._settings(x, theta)
        basis = self._along(self.expansion.basis, x, responses)
        scores = self.scores.mean(own, theta, range(self.scores.num_outputs))[..., which]
        return basis[..., 0].mT + torch.einsum("...cn,...nkc->...kn", scores, basis[..., 1:])

    def _fitted_slopes(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], moves: Moves
    ) -> Tensor:
        own, which = self._settings(x, theta)
        basis = self._along(self.expansion.basis, x, responses)
        slopes = self.scores._fitted_slopes(own, theta, range(self.scores.num_outputs), moves)
        return torch.einsum("...rcn,...nkc->...rkn", slopes[..., which], basis[..., 1:])

    def moments(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], *, nugget: bool = True
    ) -> Moments:
        settings = self._settings(x, theta)[0]
        fit = self.scores.fits[self.expansion.reliability.band]
        return self._moments(x, theta, responses, fit.process.predict(settings, theta, [])[1])

    def doubts(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], loss: Callable[[Moments], Tensor]
    ) -> list[Doubt]:
        settings = self._settings(x, theta)[0]
        with torch.enable_grad():
            spatial = x.new_zeros(
                *theta.shape[:-2], len(settings), len(settings), requires_grad=True
            )
            (weight,) = torch.autograd.grad(
                loss(self._moments(x, theta, responses, spatial)), spatial
            )
        return [Doubt(self.scores.fits[self.expansion.reliability.band], settings, weight)]

    def _moments(
        self, x: Tensor, theta: Tensor, responses: Sequence[int], spatial: Tensor
    ) -> Moments:
        """`spatial` is the covariance among the settings of the scores that are least known."""
        mean, stretch = self._linear(self._fitted_mean(x, theta, responses), responses)
        expansion, at, k = self.expansion, x[..., self.axes], len(responses)
        shapes = self._along(expansion.errors, x, responses).transpose(-3, -2).flatten(-3, -2)
        white = self._along(expansion.leftover[..., None], x, responses)[..., 0].clamp_min(0)
        between = self.mesh.error(expansion.basis, at)[..., list(responses), :].square().sum(-1)
        same = _same(at).tile(k, k) & _same(
            torch.arange(k).repeat_interleave(x.shape[-2])[:, None]
        ).to(x.device)
        white, between = (same * each.mT.flatten(-2).unsqueeze(-1) for each in (white, between))
        factor = self._reliability(x, theta, spatial)
        factor = factor if factor.shape[-1] == 1 else factor.tile(k, k)
        dense = torch.addcmul(between, shapes @ shapes.mT + white, factor)
        if stretch is not None:
            dense = dense * stretch.flatten(-2).unsqueeze(-1) * stretch.flatten(-2).unsqueeze(-2)
        return Moments(mean, dense=dense)

    def _reliability(self, x: Tensor, theta: Tensor, spatial: Tensor) -> Tensor:
        """What multiplies the held-out errors' covariance: `... x (n or 1) x (n or 1)`."""
        (band, scale, own), (settings, which) = self.expansion.reliability, self._settings(x, theta)
        process = self.scores.fits[band].process
        factor = scale * spatial
        if not self.scores.recipe.stochastic:
            same = _same(
                settings if theta.shape[-2] == 1 else torch.cat(beside(settings, theta), -1)
            )
            factor = factor + (own + scale * process.nugget) * same
        return factor[..., which, :][..., which]

    def _sizes(self, settings: int) -> tuple[int, range]:
        return settings if self.others else 1, range(self.scores.num_outputs)

    def cost(self, settings: int, responses: Sequence[int]) -> int:
        held = self.scores.cost(*self._sizes(settings)) + (settings * len(responses)) ** 2
        return held + self.mean_cost(settings, responses)

    def mean_cost(self, settings: int, responses: Sequence[int]) -> int:
        return self.scores.mean_cost(*self._sizes(settings)) + settings * len(responses)

    def work(self, settings: int, responses: Sequence[int]) -> float:
        variance = (
            self.scores.work(self._sizes(settings)[0], [0]) + (settings * len(responses)) ** 2
        )
        return variance + self.mean_work(settings, responses)

    def mean_work(self, settings: int, responses: Sequence[int]) -> float:
        return self.scores.mean_work(*self._sizes(settings)) + settings * len(responses)

    def noise_variance(self) -> Tensor:
        band, scale, own = self.expansion.reliability
        share = (
            own + scale * self.scores.fits[band].process.nugget
        ) * self.scores.recipe.stochastic
        return self._in_units(share * self.expansion.variance.mean(0))

    def summary(self) -> pd.DataFrame:
        """Each component's share of the curves' variance, and its score's hyperparameters."""
        table = self.scores.summary().drop(columns=["log", "nugget_sd"]).rename_axis("component")
        variances = self.expansion.basis[..., 1:].square().sum((0, 1))
        table.insert(0, "share", (variances / variances.sum()).tolist())
        return table

    def cross_validate(self) -> CrossValidation:
        """Leave out each run in turn, keeping the basis. There is a row for each point of each."""
        (basis, _, _, reliability), y = self.expansion, self.curves.y
        flat = basis.permute(2, 1, 0).flatten(1)
        errors, factor = held_out(self.scores, flat, y.flatten(1), reliability)
        variance = factor[:, None, None] * self.expansion.variance
        rows = y.mT.flatten(0, 1), errors.view_as(y).mT.flatten(0, 1), variance.flatten(0, 1)
        return self._validation(*rows)

    def subset_output(self, idcs: Sequence[int]) -> "CurveEmulator":
        kept, (*tables, reliability) = self._positions(idcs), self.expansion
        basis, errors, leftover = (table[:, kept] for table in tables)
        return CurveEmulator(
            self.labels._replace(outputs=self.fitted_outputs.select(kept)),
            self.curves._replace(y=self.curves.y[:, kept]),
            self.scores.own_copy(),
            Expansion(basis, errors, leftover, reliability),
            self.stated_log,
        ).to(self.dtype)

    def own_copy(self) -> Self:
        twin = super().own_copy()
        twin.scores = self.scores.own_copy()
        return twin

    def private_copy(self) -> Self:
        twin = self.own_copy()
        twin.scores = self.scores.private_copy()
        return twin

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        self.scores.to(device)
        self.curves = Curves(*(part.to(device) for part in self.curves))
        *tables, reliability = self.expansion
        self.expansion = Expansion._make([*(table.to(device) for table in tables), reliability])
        self.mesh = Mesh(self.curves.points)


def _same(points: Tensor) -> Tensor:
    return (points.unsqueeze(-2) == points.unsqueeze(-3)).all(-1)
